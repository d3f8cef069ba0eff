"""A pass in which each variant resumes at the first layer and position that it can change.

It needs nothing of a model but its own `forward`. The baseline runs once and keeps what each layer
gives. A query that a variant cannot change takes the baseline's answer. Any other is run again,
but the layers before the change hand back what they gave, and the later ones' matrices skip the
positions before it, whose keys and values are the baseline's. Whatever the model does between its
layers still runs, so a loop that injects its input resumes rightly too.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.descriptions.attaching import first_of, with_first
from lmc_interp.descriptions.calling import running_layers
from lmc_interp.descriptions.description import Point
from lmc_interp.descriptions.view import View
from lmc_interp.engine.call_pass import (
    answer_logits,
    columns_of,
    offsets_of,
    recorders,
    run_call,
    scored_tokens,
)
from lmc_interp.engine.hooks import Recorded, Work, acting, work_of
from lmc_interp.engine.passes import Outcome, Pass, Shortcuts
from lmc_interp.engine.variant import Variant
from lmc_interp.modules import all_modules, module_at


@dataclass(frozen=True, eq=False)
class _Baseline:
    """The run under the common interventions alone.

    Attributes:
        outputs: What each layer gave.
        projected: What its attention's projections gave, by layer and path.
    """

    outcome: Outcome
    outputs: list[Any]
    projected: dict[tuple[int, str], Tensor]


def run_resumed(job: Pass, shortcuts: Shortcuts) -> Outcome:
    """The variants that leave the baseline at the same layer share a call."""
    layers = [_first_layer(job.view, variant) for variant in job.variants]
    kept = {} if job.kept is None else job.kept
    if "baseline" not in kept:
        kept["baseline"] = _run_baseline(job, shortcuts, min(layers))
    baseline, recorded = kept["baseline"].outcome
    count, never = len(job.variants), job.rows.all_width
    logits = None if baseline is None else baseline.repeat(count, 1, 1)
    recorded = {place: values.repeat_interleave(count, dim=0) for place, values in recorded.items()}
    positions = torch.stack([_first_positions(job, variant) for variant in job.variants])
    scored_row, _ = job.rows.is_scored.nonzero(as_tuple=True)
    for start in set(layers):
        starts_here = torch.tensor(layers, device=positions.device) == start
        first = positions.where(starts_here[:, None], never)
        if (runs := first < never).any():
            changed = _run_from(job, shortcuts, start, first, kept["baseline"], recorded)
            if logits is not None and changed is not None:
                logits[runs[:, scored_row]] = changed
    return logits, recorded


@torch.no_grad()
def _run_baseline(job: Pass, shortcuts: Shortcuts, start: int) -> _Baseline:
    """Nothing resumes before the layer `start`."""
    description, outputs, projected = job.view.description, [], {}

    def project(key: tuple[int, str], forward: Callable[..., Any], x: Tensor) -> Tensor:
        projected[key] = forward(x)
        return projected[key].clone()  # The model may write to it.

    def keep(layer: int, run: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            for path in description.layers[layer].projections if layer >= start else ():
                stack.enter_context(job.twin.wrapping(path, partial(project, (layer, path))))
            outputs.append(run())
        return outputs[-1]

    with running_layers(job.twin, description, keep):
        outcome = run_call(replace(job, variants=[job.common]), shortcuts)
    return _Baseline(outcome, outputs, projected)


def _first_layer(view: View, variant: Variant) -> int:
    """The first layer whose body has to run."""

    def needed_for(point: Point) -> int:
        if point.layer is None:
            return 0
        body = view.description.layers[point.layer].body
        is_after_it = point.kind == "hook_resid_post" and not _is_inside(view, point, body)
        return point.layer + is_after_it

    return min((needed_for(action.place.point) for action in variant.actions), default=0)


def _first_positions(job: Pass, variant: Variant) -> Int[Tensor, " row"]:
    """Each row's first position that the variant can change; its width if there is none."""
    rows = job.rows
    if job.view.description.is_causal:
        return variant.first_reached(rows)
    return torch.full_like(rows.index, 0 if variant.actions else rows.all_width)


def _run_from(
    job: Pass,
    shortcuts: Shortcuts,
    start: int,
    first: Int[Tensor, "variant row"],
    baseline: _Baseline,
    recorded: Recorded,
) -> Tensor | None:
    """The logits of each variant and row that has a first position. It amends their recordings."""
    view, rows, layers = job.view, job.rows, job.view.description.layers
    runs, outputs = first < rows.all_width, baseline.outputs
    variants, chosen = runs.nonzero(as_tuple=True)
    numbers = variants.unique()
    offsets = offsets_of(job, (runs.flatten().cumsum(0).view_as(runs) - 1).clamp(min=0))

    def is_skipped(point: Point) -> bool:
        layer = point.layer
        return layer is not None and layer < start and _is_inside(view, point, layers[layer].body)

    places = [place for place in job.record if not is_skipped(place.point)]
    if not places and not job.needs_logits:
        return None
    work: Work = []
    for n in numbers.tolist():
        actions = (a for a in job.variants[n].all_actions if not is_skipped(a.place.point))
        work += work_of(actions, rows, offsets[n], runs[n, :, None].expand(-1, rows.all_width))
    fresh: Recorded = {}
    hooks = [hook for hook in acting(work, job.donated) if not is_skipped(hook.point)]
    hooks += recorders(job, places, offsets[numbers], fresh, shortcuts)
    columns = columns_of(job)
    position_in_column = columns.argsort(dim=1)[chosen]
    live = position_in_column >= first[variants, chosen, None]
    live &= position_in_column < rows.all_lengths[chosen, None]
    in_last_layer = live
    if not places and not view.description.has_coda:  # What leaves it goes only to the logits.
        in_last_layer = torch.zeros_like(live)
        in_last_layer[scored_tokens(job, chosen)] = True
        in_last_layer &= live

    def run_layer(layer: int, run: Callable[[], Any]) -> Any:
        if layer < start:
            return with_first(outputs[layer], first_of(outputs[layer])[chosen])
        needed = in_last_layer if layer == len(layers) - 1 else live
        wrappers = {
            path: partial(_on_some_tokens, needed, None) for path in layers[layer].tokenwise
        }
        for path in layers[layer].projections:
            projected = baseline.projected.get((layer, path))  # A pass may stop before it.
            if projected is not None and projected.shape[:2] == columns.shape:
                wrappers[path] = partial(_on_some_tokens, live, projected[chosen])
        hooked = [hook.point for hook in hooks if hook.point.layer == layer]
        with ExitStack() as stack:
            for path, wrapper in wrappers.items():
                if not any(_is_inside(view, point, path) for point in hooked):
                    stack.enter_context(job.twin.wrapping(path, wrapper))
            output = run()
        # At the positions that were skipped, the layer gives what it gave in the baseline.
        earlier = first_of(outputs[layer])[chosen]
        merged = first_of(output).where(needed[..., None].to(earlier.device), earlier)
        return with_first(output, merged)

    with running_layers(job.twin, view.description, run_layer):
        logits = answer_logits(job, chosen, hooks, shortcuts)
    for place, values in fresh.items():
        is_new = place.positions(rows) >= first[numbers, :, None]
        is_new = is_new.view(*is_new.shape, *[1] * len(place.axes)).to(values.device)
        recorded[place][numbers] = values.where(is_new, recorded[place][numbers])
    return logits


def _is_inside(view: View, point: Point, path: str) -> bool:
    """Whether a point is reached only if the `forward` of the module at a path runs."""
    key = ("modules within", path)
    if key not in view.memo:
        view.memo[key] = set(all_modules(module_at(view.root, path))[1:])
    return module_at(view.root, point.module) in view.memo[key]


def _on_some_tokens(
    wanted: Bool[Tensor, "row pos"],
    elsewhere: Tensor | None,
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A module's output at the wanted tokens. At the others it is `elsewhere`, or zero."""
    if len(args) != 1 or kwargs or args[0].shape[:-1] != wanted.shape or wanted.all():
        return forward(*args, **kwargs)  # Some MLPs are handed the residual too.
    tokens = wanted.flatten().nonzero()[:, 0].to(args[0].device)
    output = forward(args[0].flatten(end_dim=1).index_select(0, tokens)[None])
    computed = first_of(output)[0]
    if elsewhere is None:
        elsewhere = computed.new_zeros(*wanted.shape, computed.shape[-1])
    whole = elsewhere.flatten(end_dim=1).index_copy_(0, tokens, computed)
    return with_first(output, whole.view(elsewhere.shape))
