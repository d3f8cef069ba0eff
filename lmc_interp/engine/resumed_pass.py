"""A pass in which each variant resumes at the first layer and position that it can change.

It needs nothing of a model but its own `forward`. The baseline runs once and keeps what each layer
gives. A query that a variant cannot change takes the baseline's answer. Any other is a *rerun*:
one row of a further call, which `resumed_call.py` makes skip all that precedes the change.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from lmc_interp.descriptions.calling import running_layers
from lmc_interp.descriptions.description import Point
from lmc_interp.descriptions.view import View
from lmc_interp.devices import sent
from lmc_interp.engine.call_pass import run_call
from lmc_interp.engine.passes import Outcome, Pass, Shortcuts
from lmc_interp.engine.resumed_call import Baseline, Reruns, run_again
from lmc_interp.engine.tokenwise import is_inside
from lmc_interp.engine.variant import Variant

# On fewer tokens, matrix products wait for their weights.
ENOUGH_TOKENS = 256
_AFTER_PROJECTIONS = (
    *("attn.hook_pattern", "attn.hook_z", "hook_attn_out", "hook_resid_mid"),
    *("mlp.", "hook_mlp_out", "memory.", "hook_resid_post"),
)


def run_resumed(job: Pass, shortcuts: Shortcuts) -> Outcome:
    """The baseline, and then the reruns in as many calls as they need."""
    rows, count = job.rows, len(job.variants)
    layers = torch.tensor([_first_layer(job.view, variant) for variant in job.variants])
    positions = torch.stack([_first_positions(job, variant) for variant in job.variants])
    kept = {} if job.kept is None else job.kept
    if "baseline" not in kept:
        kept["baseline"] = _run_baseline(job, shortcuts, int(layers.min()))
    unchanged, recorded = kept["baseline"].outcome
    answers = None if unchanged is None else unchanged.repeat(count, 1, 1)
    recorded = {place: values.repeat_interleave(count, dim=0) for place, values in recorded.items()}
    variant, row = (positions < rows.all_width).nonzero(as_tuple=True)
    projects = torch.tensor([_first_projecting_layer(each) for each in job.variants])
    reruns = Reruns(variant, row, layers[variant], projects[variant], positions[variant, row])
    for some in _calls(job, reruns):
        changed = run_again(job, shortcuts, kept["baseline"], some, recorded)
        if answers is not None and changed is not None:
            rerun, entry = rows.scored_in(some.row)
            where = some.variant[rerun] * answers.shape[1] + entry
            answers.flatten(end_dim=1).index_copy_(0, sent(where, answers.device), changed)
        job.advance(len(some))
    return answers, recorded


def _calls(job: Pass, reruns: Reruns) -> Iterator[Reruns]:
    """Reruns that start at one layer share calls. If they are few, those of the next join them."""
    most = job.most_rows or len(reruns)
    n_tokens = job.rows.all_lengths[reruns.row] - reruns.position
    groups: list[Int[Tensor, " rerun"]] = []
    for layer in reruns.layer.unique().tolist():
        [own] = (reruns.layer == layer).nonzero(as_tuple=True)
        is_small = groups and n_tokens[groups[-1]].sum() < ENOUGH_TOKENS
        if is_small and len(groups[-1]) + len(own) <= most:
            own = torch.cat([groups.pop(), own])
        groups.append(own)
    for group in groups:
        yield from (reruns[part] for part in group.tensor_split(ceil(len(group) / most)))


@torch.no_grad()
def _run_baseline(job: Pass, shortcuts: Shortcuts, start: int) -> Baseline:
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
    return Baseline(outcome, outputs, projected)


def _first_layer(view: View, variant: Variant) -> int:
    """The first layer whose body has to run."""

    def needed_for(point: Point) -> int:
        if point.layer is None:
            return 0
        body = view.description.layers[point.layer].body
        is_after_it = point.kind == "hook_resid_post" and not is_inside(view, point, body)
        return point.layer + is_after_it

    return min((needed_for(action.place.point) for action in variant.actions), default=0)


def _first_projecting_layer(variant: Variant) -> int:
    """The first layer whose queries, keys and values it can change."""
    points = (action.place.point for action in variant.actions)
    return min(((p.layer or 0) + p.kind.startswith(_AFTER_PROJECTIONS) for p in points), default=0)


def _first_positions(job: Pass, variant: Variant) -> Int[Tensor, " row"]:
    """Each row's first position that the variant can change; its width if there is none."""
    rows = job.rows
    if job.view.description.is_causal:
        return variant.first_reached(rows)
    return torch.full_like(rows.index, 0 if variant.actions else rows.all_width)
