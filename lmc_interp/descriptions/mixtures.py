"""A Hugging Face mixture of experts, described as a memory that lies within the MLP.

Such a layer has a router module and an experts module, and neither has anything inside to hook.
In the router we watch the torch functions, so each family's own normalisation follows whatever is
written to the logits or the ids. The experts' hidden units exist only within a fused kernel, so
while somebody hooks those we compute the experts ourselves, from their own weights.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lmc_interp.descriptions.description import Matrix, Point, Weight
from lmc_interp.descriptions.matrices import per_expert
from lmc_interp.descriptions.softmax import Changes
from lmc_interp.descriptions.tracing import Called


@dataclass(frozen=True)
class Mixture:
    """One layer's experts: their points, their value matrix, and what each lesion covers."""

    points: Mapping[str, Point]
    matrix: Matrix
    lesioned: Sequence[tuple[str, str]]
    n_experts: int
    widest: int


def find_mixture(
    number: int, layer: Called, within: Sequence[Called], during: tuple[str, int] | None
) -> Mixture | None:
    """None unless the layer has experts in transformers' usual layout, and a router beside them."""
    experts = next((call for call in within if _has_usual_experts(call.module)), None)
    if experts is None:
        return None
    block = experts.path.rpartition(".")[0]
    n_experts, d_model, d_expert = experts.module.get_parameter("down_proj").shape
    siblings = (call for call in within if call.path.rpartition(".")[0] == block)
    router: Any = next((call for call in siblings if _routes(call.module, n_experts)), None)
    if router is None or block == layer.path:
        return None
    resid, slots = {"d_model": d_model}, {"slot": router.module.top_k}

    def point(name: str, path: str, axes: Mapping[str, int], side: Any, **options: Any) -> Point:
        return Point(f"blocks.{number}.memory.{name}", path, axes, number, side, during, **options)

    ids = point("hook_expert_ids", router.path, slots, "ids")
    gates = point("hook_expert_weights", experts.path, slots, "gates")
    hidden = point("hook_hidden", experts.path, slots | {"neuron": d_expert}, "hidden")
    product = point("values", experts.path, resid, "output")
    matrix = Matrix(Weight(f"{experts.path}.down_proj", True), product, hidden, ids, gates)
    scale = getattr(layer.module, "residual_multiplier", 1.0)
    points = [
        point("hook_in", block, resid, "input"),
        point("hook_router_logits", router.path, {"expert": n_experts}, "logits"),
        *matrix.inputs,
        *matrix.summands(n_experts, scale),
        point("hook_out", experts.path, resid, "output", scale=scale),
    ]
    lesioned = [("router", router.path), ("experts", experts.path)]
    widest = slots["slot"] * (3 * d_model + 4 * d_expert)
    return Mixture({p.name: p for p in points}, matrix, lesioned, n_experts, widest)


def with_router_hooked(
    changes: Changes, _: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Call a router, with these changes to its "logits" and to the "ids" that it picks."""
    with _HookedRouter(changes):
        return forward(*args, **kwargs)


def with_experts_hooked(
    changes: Changes,
    experts: Any,
    forward: Callable[..., Any],
    x: Float[Tensor, "token d_model"],
    ids: Int[Tensor, "token slot"],
    gates: Float[Tensor, "token slot"],
) -> Float[Tensor, "token d_model"]:
    """Call the experts, with these changes to their "gates" and their "hidden" units."""
    gates = _changed(gates, changes, "gates")
    if "hidden" not in changes:
        return forward(x, ids, gates)
    in_slots = x[:, None].expand(-1, ids.shape[1], -1)
    hidden = experts._apply_gate(per_expert(in_slots, ids, experts.gate_up_proj.mT))
    outputs = per_expert(_changed(hidden, changes, "hidden"), ids, experts.down_proj.mT)
    return (outputs * gates[..., None]).sum(dim=1).to(x.dtype)


class _HookedRouter(TorchFunctionMode):
    def __init__(self, changes: Changes) -> None:
        super().__init__()
        self.changes = changes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.linear:
            return _changed(result, self.changes, "logits")
        if func in (torch.topk, Tensor.topk) and "ids" in self.changes:
            ids = _changed(result.indices, self.changes, "ids")
            return type(result)((args[0].gather(-1, ids), ids))
        return result


def _changed(x: Tensor, changes: Changes, side: str) -> Tensor:
    return reduce(lambda x, change: change(x), changes.get(side, ()), x)


def _has_usual_experts(module: Any) -> bool:
    is_unusual = getattr(module, "is_transposed", True) or getattr(module, "has_bias", True)
    return not is_unusual and {"gate_up_proj", "down_proj"} <= module._parameters.keys()


def _routes(module: Any, n_experts: int) -> bool:
    return hasattr(module, "top_k") and any(len(p) == n_experts for p in module.parameters())
