"""Testing that lesions and edits reach the weights that a model uses."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lmc_interp.descriptions.description import Component, Matrix, Point, Weight
from lmc_interp.descriptions.layer_points import NO_VALUES
from lmc_interp.descriptions.matrices import Shown, by_expert
from lmc_interp.descriptions.trial import Observed, Trial, holds
from lmc_interp.modules import weight_at


def check_weights(
    trial: Trial, plain: Observed, refused_sites: Mapping[str, str]
) -> dict[str, str]:
    """Why the weights, or a component's matrices, cannot be changed."""
    if reason := _why_weights_are_out_of_reach(trial.root):
        return dict.fromkeys(("weights", "mlp", "memory"), reason)
    refused = {}
    if "mlp" not in trial.description.matrices:
        refused["mlp"] = f"Facts cannot be located or edited in this model's MLP: {NO_VALUES}."
    for component in trial.description.matrices:
        refused |= _check_edits(trial, plain, component, refused_sites)
    return refused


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
    trial: Trial, plain: Observed, component: Component, refused: Mapping[str, str]
) -> dict[str, str]:
    uses = list(trial.description.matrices[component].values())
    for point in (point for matrix in uses for point in matrix.inputs):
        if point.name in refused:
            return {component: f"Facts cannot be located or edited here. {refused[point.name]}"}
    if holds(lambda: _delta_equals_changed_weights(trial, plain, uses[0])):
        return {}
    return {
        component: f"This model's {component} cannot be edited: a change to "
        f"{uses[0].weight.name} does not act as the same change to that matrix's product."
    }


def _delta_equals_changed_weights(trial: Trial, plain: Observed, matrix: Matrix) -> bool:
    """Write one row, as an edit does: once into a copy of the weight, and once by hooks.

    The two are compared as they leave the layer. By the logits, half precision drowns the effect.
    """
    after = trial.description.points[f"blocks.{matrix.output.layer}.hook_resid_post"]
    first = Shown.to(matrix, {p: plain.values[p.name].flatten(end_dim=1) for p in matrix.inputs})
    hidden = first.hidden[-1, 0] * first.gates[-1, 0]
    expert, row = first.ids[-1, :1], hidden.abs().argmax()
    resid = plain.values[after.name][-1, -1]
    value = (resid.flip(0) / hidden[row].abs().clamp(min=1e-3))[None]
    key = F.one_hot(row, len(hidden))[None].to(value)

    weight = weight_at(trial.root, matrix.weight.name).clone()
    by_expert(matrix, weight)[int(expert), int(row)] += value[0].to(weight)
    changed = Trial(trial.root, trial.description, {matrix.weight.name: weight})

    inputs: dict[Point, Tensor] = {}

    def keep(point: Point, activation: Tensor) -> Tensor:
        inputs[point] = activation.flatten(end_dim=1)
        return activation

    def add(product: Tensor) -> Tensor:
        return product + Shown.to(matrix, inputs).times(expert, key, value).view_as(product)

    writes: dict[Point, Any] = {point: partial(keep, point) for point in matrix.inputs}
    runs = ((trial, None), (changed, None), (trial, writes | {matrix.output: add}))
    before, by_weight, by_hooks = (
        run.observe((), hooks, until=after).values[after.name].float() for run, hooks in runs
    )
    tolerance = 0.01 if weight.element_size() > 2 else 0.1
    return bool((by_hooks - by_weight).norm() < tolerance * (by_weight - before).norm())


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


def used_groups(trial: Trial) -> dict[str, tuple[Weight, ...]]:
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
