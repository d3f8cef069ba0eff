"""Checking a description against its model, once, on a few tokens.

This is what makes a family that nobody has tested safe: whatever fails is refused with the reason.
"""

from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lmc_interp.descriptions.calling import read_out
from lmc_interp.descriptions.description import Component, Description, Matrix
from lmc_interp.descriptions.layer_points import NO_VALUES
from lmc_interp.descriptions.matrices import Shown, by_expert
from lmc_interp.descriptions.site_checks import check_sites
from lmc_interp.descriptions.trial import Observed, Trial, agree, holds
from lmc_interp.modules import weight_at


def checked(root: nn.Module, description: Description) -> Description:
    """The description without what the model does not bear out."""
    trial = Trial(root, description)
    plain, refused = check_sites(trial, description.points)
    # Not `plain.logits`: attention rounds differently while its pattern is watched.
    logits = trial.logits()
    if not logits.isfinite().all():
        raise ValueError("This model's logits are not finite on ordinary tokens.")
    has_coda = not holds(lambda: _lens_gives_the_logits(trial, plain, whole_queries=False))
    if has_coda and not holds(lambda: _lens_gives_the_logits(trial, plain, whole_queries=True)):
        refused["lens"] = (
            "The logit lens cannot be used on this model: its logits depend on more than the "
            "residual that leaves its last layer."
        )
    if reason := _why_weights_are_out_of_reach(root):
        refused |= dict.fromkeys(("weights", "mlp", "memory"), reason)
    elif "mlp" not in description.matrices:
        refused["mlp"] = f"Facts cannot be located or edited in this model: {NO_VALUES}."
    for component in description.matrices:
        if component not in refused:
            refused |= _check_edits(trial, plain, component, refused)
    return replace(
        description,
        points={name: p for name, p in description.points.items() if name not in refused},
        groups=_used_groups(trial),
        embedding_scale=_embedding_scale(trial, plain),
        padding=_harmless_padding(trial),
        is_causal=_is_causal(trial, logits),
        has_coda=has_coda,
        mixes_rows=not agree(trial.logits(trial.tokens[1:]), logits[1:]),
        refused={**description.refused, **refused},
    )


def _lens_gives_the_logits(trial: Trial, plain: Observed, *, whole_queries: bool) -> bool:
    assert plain.logits is not None
    resid = plain.values[f"blocks.{trial.description.n_layers - 1}.hook_resid_post"]
    if whole_queries:
        read = read_out(trial.twin, trial.description, resid, trial.tokens)
    else:
        read = read_out(trial.twin, trial.description, resid.reshape(-1, 1, resid.shape[-1]))
    return agree(read.view(plain.logits.shape), plain.logits)


def _why_weights_are_out_of_reach(root: nn.Module) -> str | None:
    is_quantized = any(getattr(model, "is_quantized", False) for model in (root, *root.children()))
    for parameter in root.parameters():
        if parameter.is_meta:
            return "Lesions and edits need all weights in memory, and some of these are offloaded."
        is_quantized |= not parameter.is_floating_point() or parameter.element_size() == 1
    if is_quantized:
        return "Lesions and edits need the weights as they are, and these are quantized."
    return None


def _check_edits(
    trial: Trial, plain: Observed, component: Component, refused: dict[str, str]
) -> dict[str, str]:
    uses = list(trial.description.matrices[component].values())
    for point in (point for matrix in uses for point in matrix.inputs):
        if point.name in refused:
            return {component: f"Facts cannot be located or edited here. {refused[point.name]}"}
    first_matrix = [matrix for matrix in uses if matrix.weight == uses[0].weight]
    if holds(lambda: _delta_equals_changed_weights(trial, plain, first_matrix)):
        return {}
    return {
        component: f"This model's {component} cannot be edited: a change to "
        f"{uses[0].weight.name} does not act as the same change to that matrix's product."
    }


def _delta_equals_changed_weights(trial: Trial, plain: Observed, uses: list[Matrix]) -> bool:
    """Write one row, as an edit does: once into a copy of the weight, and once by hooks."""
    matrix = uses[0]
    first = Shown.to(matrix, {p: plain.values[p.name].flatten(end_dim=1) for p in matrix.inputs})
    hidden = first.hidden[-1, 0] * first.gates[-1, 0]
    expert, row = first.ids[-1, :1], hidden.abs().argmax()
    resid = plain.values[f"blocks.{matrix.output.layer}.hook_resid_post"][-1, -1]
    value = (resid.flip(0) / hidden[row].abs().clamp(min=1e-3))[None]
    key = F.one_hot(row, len(hidden))[None].to(value)

    weight = weight_at(trial.root, matrix.weight.name).clone()
    by_expert(matrix, weight)[expert, row] += value.to(weight)
    by_weight = Trial(trial.root, trial.description, {matrix.weight.name: weight}).logits()

    inputs: dict[Any, Tensor] = {}
    writes: dict[Any, Any] = {}
    for use in uses:
        for point in use.inputs:
            writes[point] = lambda x, point=point: inputs.update({point: x.flatten(end_dim=1)})
        writes[use.output] = lambda x, use=use: (
            x + Shown.to(use, inputs).times(expert, key, value).view(x.shape).to(x)
        )
    by_hooks = trial.observe((), writes).logits
    assert by_hooks is not None
    effect, error = ((by_weight - other).float().norm() for other in (trial.logits(), by_hooks))
    return bool(error < (0.05 if weight.element_size() > 2 else 0.3) * effect)


class _Uses(TorchFunctionMode):
    """Notes the tensors that go into any computation."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            for given in (*args, *(kwargs or {}).values()):
                listed = given if isinstance(given, list | tuple) else [given]
                self.parameters.update(id(x) for x in listed if isinstance(x, nn.Parameter))
        return result


def _used_groups(trial: Trial) -> dict[str, Any]:
    """The lesions' groups without matrices that a bridge has split and no longer uses."""
    with _Uses() as uses:
        trial.logits()

    def is_used(name: str) -> bool:
        # An expert that these few tokens do not reach is in use all the same.
        return (
            id(weight_at(trial.root, name)) in uses.parameters
            or "expert" in name
            or ".memory." in name
        )

    groups = trial.description.groups.items()
    return {group: tuple(w for w in weights if is_used(w.name)) for group, weights in groups}


def _embedding_scale(trial: Trial, plain: Observed) -> float:
    """Gemma's embedding module multiplies its table by the root of the width."""
    if trial.description.embedding is None or "hook_embed" not in plain.values:
        return 1.0
    table = weight_at(trial.root, trial.description.embedding)
    if table.is_meta:
        return float("nan")
    return float(plain.values["hook_embed"].float().norm() / table[trial.tokens].float().norm())


def _harmless_padding(trial: Trial) -> Literal["left", "right"] | None:
    short = trial.tokens[:1, 2:]

    def is_harmless(side: str) -> bool:
        tokens, is_token = trial.tokens.clone(), torch.ones_like(trial.tokens, dtype=torch.bool)
        own = slice(2, None) if side == "left" else slice(None, -2)
        tokens[0], is_token[0] = 0, False
        tokens[0, own], is_token[0, own] = short, True
        return agree(trial.logits(tokens, is_token)[:1, own], alone)

    alone = trial.logits(short)
    if trial.description.padding == "left" and holds(lambda: is_harmless("left")):
        return "left"
    return "right" if holds(lambda: is_harmless("right")) else None


def _is_causal(trial: Trial, logits: Tensor) -> bool:
    """Both runs have one shape, so earlier positions have next to no rounding to differ by."""
    tokens = trial.tokens.clone()
    tokens[:, -1] = tokens[:, 0]
    change = (trial.logits(tokens) - logits).float()
    tolerance = 1e-4 if logits.element_size() > 2 else 0.05
    return bool(change[:, :-1].norm() <= tolerance * change[:, -1].norm())
