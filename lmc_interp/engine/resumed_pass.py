"""A pass in which each variant resumes at the first layer and position that it can change.

It needs nothing of a model but its own `forward`. The baseline runs once and keeps what each layer
gives. A query that a variant cannot change takes the baseline's answer. Any other is run again,
but the layers before the change hand back what they gave, and the later MLPs and output projections
skip the positions before it. Whatever the model does between its layers still runs, so a loop that
injects its input resumes rightly too.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.descriptions.attaching import first_of, with_first
from lmc_interp.descriptions.calling import running_layers
from lmc_interp.descriptions.description import Point
from lmc_interp.descriptions.view import View
from lmc_interp.engine.call_pass import answer_logits, columns_of, run_call
from lmc_interp.engine.hooks import acting, targets_of
from lmc_interp.engine.passes import Outcome, Pass, Shortcuts
from lmc_interp.engine.variant import Variant
from lmc_interp.modules import all_modules, module_at


def run_resumed(job: Pass, shortcuts: Shortcuts) -> Outcome:
    """The variants that leave the baseline at the same layer share a call. Nothing is recorded."""
    outputs: list[Any] = []

    def keep(layer: int, run: Callable[[], Any]) -> Any:
        outputs.append(run())
        return outputs[-1]

    with running_layers(job.twin, job.view.description, keep):
        alone = Pass(job.view, job.twin, job.rows, [job.common], [], job.donated)
        baseline, _ = run_call(alone, shortcuts)
    assert baseline is not None
    logits, never = baseline.repeat(len(job.variants), 1, 1), job.rows.width
    layers = [_first_layer(job.view, variant) for variant in job.variants]
    positions = torch.stack([_first_positions(job, variant) for variant in job.variants])
    for start in set(layers):
        starts_here = torch.tensor(layers, device=positions.device) == start
        first = positions.where(starts_here[:, None], never)
        if (runs := first < never).any():
            logits[runs] = _run_from(job, shortcuts, start, first, outputs)
    return logits, {}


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
    """Each query's first position that the variant can change; the width if there is none."""
    rows, is_causal = job.rows, job.view.description.is_causal
    first = torch.full_like(rows.index, rows.width)
    for action in variant.actions:
        positions = action.place.positions(rows)
        # Where one action is idle, another of the variant is counted at its own, earlier position.
        idle = action.idle(rows) if variant.is_undisturbed and is_causal else None
        reached = positions >= 0 if idle is None else (positions >= 0) & ~idle
        first = first.minimum(positions.where(reached, rows.width).amin(dim=1))
    return first if is_causal else first.where(first == rows.width, 0)


def _run_from(
    job: Pass,
    shortcuts: Shortcuts,
    start: int,
    first: Int[Tensor, "variant row"],
    outputs: list[Any],
) -> Tensor:
    """The answer logits of each variant and row that has a first position."""
    view, rows, layers = job.view, job.rows, job.view.description.layers
    runs, columns = first < rows.width, columns_of(job)
    variants, chosen = runs.nonzero(as_tuple=True)
    offsets = (runs.flatten().cumsum(0).view_as(runs)[..., None] - 1) * rows.width + columns

    def is_skipped(point: Point) -> bool:
        layer = point.layer
        return layer is not None and layer < start and _is_inside(view, point, layers[layer].body)

    work = [
        (action, targets_of(rows, action.place.positions(rows), offsets[n], among))
        for n in variants.unique().tolist()
        for among in [runs[n, :, None].expand(-1, rows.width)]
        for action in job.variants[n].all_actions
        if not is_skipped(action.place.point)
    ]
    hooks = [hook for hook in acting(work, job.donated) if not is_skipped(hook.point)]
    position_in_column = columns.argsort(dim=1)[chosen]
    live = position_in_column >= first[variants, chosen, None]
    live &= position_in_column < rows.lengths[chosen, None]
    skips_positions = not live.all()

    def run_layer(layer: int, run: Callable[[], Any]) -> Any:
        if layer < start:
            return with_first(outputs[layer], first_of(outputs[layer])[chosen])
        if not skips_positions:
            return run()
        hooked = [hook.point for hook in hooks if hook.point.layer == layer]
        with ExitStack() as stack:
            for path in layers[layer].tokenwise:
                if not any(_is_inside(view, point, path) for point in hooked):
                    stack.enter_context(job.twin.wrapping(path, partial(_on_live_tokens, live)))
            output = run()
        # At the positions that were skipped, the layer gives what it gave in the baseline.
        earlier = first_of(outputs[layer])[chosen]
        return with_first(
            output, first_of(output).where(live[..., None].to(earlier.device), earlier)
        )

    with running_layers(job.twin, view.description, run_layer):
        logits = answer_logits(job, chosen, hooks, shortcuts)
    assert logits is not None
    return logits


def _is_inside(view: View, point: Point, path: str) -> bool:
    """Whether a point is reached only if the `forward` of the module at a path runs."""
    key = ("modules within", path)
    if key not in view.memo:
        view.memo[key] = set(all_modules(module_at(view.root, path))[1:])
    return module_at(view.root, point.module) in view.memo[key]


def _on_live_tokens(
    live: Bool[Tensor, "row pos"], forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    if len(args) != 1 or kwargs or args[0].shape[:-1] != live.shape:
        return forward(*args, **kwargs)  # Some MLPs are handed the residual too.
    x, live = args[0], live.to(args[0].device)
    output = forward(x[live][None])
    computed = first_of(output)[0]
    return with_first(
        output, computed.new_zeros(*live.shape, computed.shape[-1]).index_put_((live,), computed)
    )
