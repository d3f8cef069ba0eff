"""One call of a model's own `forward`, in which each row computes only what it can have changed.

A token is *live* from its row's first layer on, if it stands at or after that row's first position.
Layers in which no token is live hand back what they gave in the baseline. In the others, the
matrices run on the live tokens alone. The rest keep the baseline's keys and values, and leave the
layer as they did in the baseline. Whatever the model does between its layers still runs, so a loop
that injects its input resumes rightly too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.descriptions.attaching import Hook, first_of, with_first
from lmc_interp.descriptions.calling import running_layers
from lmc_interp.descriptions.description import Point
from lmc_interp.descriptions.view import View
from lmc_interp.devices import sent
from lmc_interp.engine.call_pass import (
    answers_of_call,
    columns_of,
    is_scored,
    offsets_of,
    recorders,
)
from lmc_interp.engine.hooks import Offsets, Recorded, Work, acting, shared_work, work_of
from lmc_interp.engine.passes import Outcome, Pass, Shortcuts
from lmc_interp.engine.place import Place
from lmc_interp.engine.tokenwise import Wrappers, is_inside, on_some_tokens, run_wrapped


@dataclass(frozen=True, eq=False)
class Baseline:
    """The run under the common interventions alone.

    Attributes:
        outputs: What each layer gave.
        projected: What its attention's projections gave, by layer and path.
    """

    outcome: Outcome
    outputs: list[Any]
    projected: dict[tuple[int, str], Tensor]


@dataclass(frozen=True, eq=False)
class Reruns:
    """Rows of a pass under some of its variants, and where each leaves the baseline.

    Attributes:
        projecting: Its first layer or, if that is changed only after attention's projections, the
            next.
    """

    variant: Int[Tensor, " rerun"]
    row: Int[Tensor, " rerun"]
    layer: Int[Tensor, " rerun"]
    projecting: Int[Tensor, " rerun"]
    position: Int[Tensor, " rerun"]

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, index: Int[Tensor, " chosen"]) -> Reruns:
        return Reruns(*(column[index] for column in vars(self).values()))


def run_again(
    job: Pass, shortcuts: Shortcuts, baseline: Baseline, reruns: Reruns, recorded: Recorded
) -> Tensor | None:
    """The answers at the reruns' scored tokens. It amends the recordings of their variants."""
    view, start = job.view, int(reruns.layer.min())
    places = [place for place in job.record if not _precedes(view, place.point, start)]
    if not places and not job.needs_logits:
        return None
    numbers, which = reruns.variant.unique(return_inverse=True)
    batch_rows = torch.full((len(numbers), len(job.rows)), -1)
    batch_rows[which, reruns.row] = torch.arange(len(reruns))
    offsets, fresh = offsets_of(job, batch_rows.clamp(min=0)), Recorded()
    work = _work(job, reruns, numbers, offsets, batch_rows >= 0)
    work = [item for item in work if not _precedes(view, item[0].place.point, start)]
    hooks = [hook for hook in acting(work, job.donated) if not _precedes(view, hook.point, start)]
    hooks += recorders(job, places, offsets, fresh, shortcuts)
    with running_layers(job.twin, view.description, _Layers(job, baseline, reruns, places, hooks)):
        answers = answers_of_call(job, reruns.row, hooks, shortcuts)
    for place, values in fresh.items():
        is_new = place.positions(job.rows)[reruns.row] >= reruns.position[:, None]
        if place.point.layer is not None and _is_in_a_body(view, place.point):
            is_new &= reruns.layer[:, None] <= place.point.layer
        rerun, column = is_new.nonzero(as_tuple=True)
        variant, own, row, column = (
            sent(index, values.device)
            for index in (reruns.variant[rerun], which[rerun], reruns.row[rerun], column)
        )
        recorded[place][variant, row, column] = values[own, row, column]
    return answers


def _work(
    job: Pass,
    reruns: Reruns,
    numbers: Int[Tensor, " variant"],
    offsets: Offsets,
    is_rerun: Bool[Tensor, "variant row"],
) -> Work:
    rows, in_batch = job.rows, torch.arange(len(reruns))
    work = shared_work(job.common.actions, rows, reruns.row, offsets_of(job, in_batch, reruns.row))
    for number, own, among in zip(numbers.tolist(), offsets, is_rerun, strict=True):
        actions = job.variants[number].actions
        work += work_of(actions, rows, own, among[:, None].expand(-1, rows.all_width))
    return work


class _Layers:
    """Runs each layer of the call on its live tokens."""

    def __init__(
        self,
        job: Pass,
        baseline: Baseline,
        reruns: Reruns,
        recorded: Sequence[Place],
        hooks: Sequence[Hook],
    ) -> None:
        self.job, self.baseline, self.reruns = job, baseline, reruns
        self.recorded = [place.point for place in recorded]
        self.hooked = [hook.point for hook in hooks]
        positions = columns_of(job).argsort(dim=1)[reruns.row]
        self.is_late = positions >= reruns.position[:, None]
        self.is_late &= positions < job.rows.all_lengths[reruns.row, None]

    def __call__(self, layer: int, run: Callable[[], Any]) -> Any:
        job, description = self.job, self.job.view.description
        if layer < self.reruns.layer.min():
            return with_first(self.baseline.outputs[layer], self._as_in_the_baseline(layer))
        needed = self.is_late & (self.reruns.layer[:, None] <= layer)
        if layer == description.n_layers - 1 and not self.recorded and not description.has_coda:
            needed &= is_scored(job, self.reruns.row)  # What leaves it goes only to the logits.
        output = run_wrapped(job, layer, run, self._wrappers(layer, needed), self.hooked)
        earlier = self._as_in_the_baseline(layer)
        merged = first_of(output).where(sent(needed[..., None], earlier.device), earlier)
        return with_first(output, merged)

    def _wrappers(self, layer: int, needed: Bool[Tensor, "rerun pos"]) -> Wrappers:
        """A sublayer whose output will be overwritten, as on a path, need not be computed."""
        parts, nothing = self.job.view.description.layers[layer], torch.zeros_like(needed)
        live = self.is_late & (self.reruns.projecting[:, None] <= layer)
        is_recorded = any(p.layer == layer and p.kind != "hook_resid_post" for p in self.recorded)
        overwritten = [
            action.place.point
            for action in self.job.common.actions
            if action.overwrites and action.place.point.layer == layer and not is_recorded
        ]
        unread = {point.module for point in overwritten if point.kind == "hook_mlp_out"}
        if any(point.kind in ("hook_attn_out", "attn.hook_z") for point in overwritten):
            live = nothing
        wrappers: dict[str, Callable[..., Any]] = {
            path: partial(on_some_tokens, nothing if path in unread else needed, None)
            for path in parts.tokenwise
        }
        for path in parts.projections:
            projected = self.baseline.projected.get((layer, path))  # A pass may stop before it.
            if projected is not None and projected.shape[:2] == (len(self.job.rows), live.shape[1]):
                wrappers[path] = partial(on_some_tokens, live, self._for_each_rerun(projected))
        return wrappers

    def _as_in_the_baseline(self, layer: int) -> Tensor:
        return self._for_each_rerun(first_of(self.baseline.outputs[layer]))

    def _for_each_rerun(self, by_row: Tensor) -> Tensor:
        return by_row.index_select(0, sent(self.reruns.row, by_row.device))


def _is_in_a_body(view: View, point: Point) -> bool:
    layers = view.description.layers
    return point.layer is not None and is_inside(view, point, layers[point.layer].body)


def _precedes(view: View, point: Point, start: int) -> bool:
    """Whether a call that starts at this layer never reaches the point."""
    return point.layer is not None and point.layer < start and _is_in_a_body(view, point)
