"""Testing that each point of a description is what its name says. Each check gives its refusals."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from lmc_interp.descriptions.attaching import WrongShape
from lmc_interp.descriptions.calling import misfired
from lmc_interp.descriptions.description import Point
from lmc_interp.descriptions.trial import Observed, Trial, agree, holds

Points = Mapping[str, Point]
Refusals = dict[str, str]

ADDED_PARTS = ("hook_attn_out", "hook_mlp_out", "memory.hook_out")


def check_sites(trial: Trial, points: Points) -> tuple[Observed, Refusals]:
    """A plain run's activations, and why each point that fails cannot be a site."""
    real = {name: point for name, point in points.items() if point.summands_of is None}
    plain, refused = _shapes_and_counts(trial, real)
    for check in (_writes_take_effect, _parts_add_up, _middle_is_the_residual):
        refused |= check(trial, {n: p for n, p in real.items() if n not in refused}, plain)
    return plain, refused | _experts_add_up(trial, points, refused)


def _shapes_and_counts(trial: Trial, points: Points) -> tuple[Observed, Refusals]:
    """Each point is reached once, and has its axes."""
    refused: Refusals = {}
    while True:
        left = [point for name, point in points.items() if name not in refused]
        try:
            plain = trial.observe(left, with_streams=True)
        except WrongShape as error:
            refused |= {point.name: str(error) for point in left if point.kind == error.point.kind}
        else:
            counts = {point.name: plain.fired[point.name] for point in left}
            return plain, refused | {n: misfired(n, c) for n, c in counts.items() if c != 1}


def _writes_take_effect(trial: Trial, points: Points, plain: Observed) -> Refusals:
    """What is written at a point reaches the next layer. NaN does, even through zero weights."""

    def takes_effect(point: Point) -> bool:
        own = plain.values[point.name]
        if not own.is_floating_point() and not own.any():
            return True  # No other index is known to be valid.
        until = None if point.layer is None else _resid_pre(points, point.layer + 1)

        def later(write: Callable[[Tensor], Tensor]) -> Tensor:
            seen = trial.observe((), {point: write}, until=until)
            reached = seen.logits if until is None else seen.values[until.name]
            assert reached is not None
            return reached

        spoiled = later(_spoiled)
        return bool(spoiled.isnan().any()) or not spoiled.equal(later(torch.clone))

    return {
        point.name: f"{point.name} is no site in this model: what is written there is not used."
        for same_kind in _by_kind(points.values()).values()
        if not holds(partial(takes_effect, same_kind[0]))
        for point in same_kind
    }


def _parts_add_up(trial: Trial, points: Points, plain: Observed) -> Refusals:
    """What attention, the MLP and the memory give is what the residual gains."""
    refused = {}
    for layer in range(trial.description.n_layers):
        kinds = ADDED_PARTS[:2] if trial.description.memory_is_in_mlp else ADDED_PARTS
        names = [name for kind in kinds if (name := f"blocks.{layer}.{kind}") in points]
        parts, states = [plain.values[name] for name in names], _states(plain, layer)
        if any(_is_sum(later, earlier, *parts) for earlier, later in product(states, repeat=2)):
            continue
        # A model that normalises after each addition adds its parts one at a time.
        for name, part in zip(names, parts, strict=True):
            if not any(_is_sum(later, base, part) for base, later in product(states, repeat=2)):
                refused[name] = f"{name} is not what this model adds to its residual."
    return refused


def _middle_is_the_residual(trial: Trial, points: Points, plain: Observed) -> Refusals:
    """After a write between attention and the MLP, the MLP adds to what was written."""
    middles = _by_kind(points.values()).get("hook_resid_mid", [])
    if not middles:
        return {}
    middle, layer = middles[0], middles[0].layer or 0
    if mlp := points.get(f"blocks.{layer}.hook_mlp_out"):
        written = plain.values[middle.name].roll(1, dims=-1)
        record = [p for p in points.values() if p.layer == layer and "hook_resid" in p.name]
        until = _resid_pre(points, layer + 1)
        seen = trial.observe(
            [mlp, *record], {middle: lambda _: written.clone()}, until=until, with_streams=True
        )
        if any(_is_sum(later, written, seen.values[mlp.name]) for later in _states(seen, layer)):
            return {}
    reason = "is not the residual between attention and the MLP in this model."
    return {point.name: f"{point.name} {reason}" for point in middles}


def _experts_add_up(trial: Trial, points: Points, refused: Refusals) -> Refusals:
    """The experts, worked out one by one, give the memory's output, and the MLP passes that on."""
    by_kind, description = _by_kind(points.values()), trial.description
    if not (outputs := by_kind.get("memory.hook_out")):
        return {}
    output, layer = outputs[0], outputs[0].layer or 0
    own = {point.kind: point for point in points.values() if point.layer == layer}

    def seen(*kinds: str, writes: Any = None) -> list[Tensor]:
        wanted = [own[kind] for kind in kinds]
        values = trial.observe(wanted, writes, until=_resid_pre(points, layer + 1)).values
        return [values[point.name] for point in wanted]

    def hidden_units_give_it() -> bool:
        return agree(seen(output.kind, "memory.hook_hidden")[0], seen(output.kind)[0])

    def summands_give_it() -> bool:
        return agree(seen("memory.hook_expert_out")[0].sum(dim=2), seen(output.kind)[0])

    def mlp_passes_it_on() -> bool:
        memory, mlp = seen(output.kind, "hook_mlp_out")
        return agree(seen("hook_mlp_out", writes={output: torch.zeros_like})[0] + memory, mlp)

    checks = {"memory.hook_expert_out": summands_give_it}
    if description.memory_is_in_mlp:
        checks |= {"memory.hook_hidden": hidden_units_give_it, output.kind: mlp_passes_it_on}
    return {
        point.name: f"{point.name} is no site in this model: its experts do not add up that way."
        for kind, check in checks.items()
        if kind in own and own[kind].name not in refused and not holds(check)
        for point in by_kind[kind]
    }


def _by_kind(points: Iterable[Point]) -> dict[str, list[Point]]:
    by_kind: dict[str, list[Point]] = {}
    for point in points:
        by_kind.setdefault(point.kind, []).append(point)
    return by_kind


def _resid_pre(points: Points, layer: int) -> Point | None:
    return points.get(f"blocks.{layer}.hook_resid_pre")


def _spoiled(activation: Tensor) -> Tensor:
    return torch.full_like(activation, torch.nan if activation.is_floating_point() else 0)


def _states(seen: Observed, layer: int) -> list[Tensor]:
    named = [x for name, x in seen.values.items() if name.startswith(f"blocks.{layer}.hook_resid")]
    return named + seen.streams.get(layer, [])


def _is_sum(total: Tensor, *terms: Tensor) -> bool:
    """Whether it is their sum, up to the rounding of the additions alone."""
    rounding = max(torch.finfo(x.dtype).eps for x in (total, *terms, torch.empty(0)))
    size = sum(term.float().norm() for term in terms)
    return bool((total.float() - sum(term.float() for term in terms)).norm() <= 2 * rounding * size)
