"""The paper's causal tests of where facts and bridges are, each with its controls."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
lazy import xarray as xr

from lmc_interp.data.queries import Pairs, QueriesLike
from lmc_interp.data.spans import FIRST_HOP
from lmc_interp.data.words import quoted
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.answers import usual_answers
from lmc_interp.engine.metrics import changes_from, correct, flips_to
from lmc_interp.engine.resolve import steps_with
from lmc_interp.engine.run import record
from lmc_interp.engine.sweep import score, sweep
from lmc_interp.interventions.experts import suppress
from lmc_interp.interventions.patching import Patch, ablate, answer_directions, patch
from lmc_interp.localization.routing import steps_by_matrix
from lmc_interp.sites import ALL, Site, per_query


def expert_knockout(
    model: Model, queries: QueriesLike, *, reroute: bool = False, seed: int = 0
) -> xr.DataArray:
    """Test whether queries are still answered without their dominant expert (Table 19).

    The expert that dominates the answer position at the first read is suppressed at that read,
    and at every read. The controls suppress at every read the runner-up, which is in use too, or
    a random other expert, which mostly is not; or they zero a random attention head. Where
    reads have experts of their own, as a mixture's layers do, each has its own dominant one.

    Returns:
        A yes-or-no grid (condition, query), for `rates`.
    """
    view = view_of(model)
    checked, description = view.task.queries(queries), view.description
    reads = steps_by_matrix(view)
    if description.n_experts < 2:
        raise ValueError("The controls need another expert, and this memory has only one.")
    [logits] = record(view, checked, Site("router", step=[steps[0] for steps in reads], pos=-1))
    dominant, runner_up = logits.cpu().argsort(dim=2, descending=True, stable=True).mT.unbind(1)[:2]
    generator = torch.Generator().manual_seed(seed)
    shift, layer, head = (
        torch.randint(size, (len(checked),), generator=generator)
        for size in (description.n_experts - 1, description.n_layers, description.n_heads)
    )

    def at_every_read(experts: Int[Tensor, "query matrix"]) -> list[Patch]:
        own = zip(experts.T, reads, strict=True)
        return [suppress(per_query(each), step=steps, reroute=reroute) for each, steps in own]

    conditions = {
        "none": None,
        "first read": suppress(per_query(dominant[:, 0]), step=reads[0][0], reroute=reroute),
        "every read": at_every_read(dominant),
        "runner-up": at_every_read(runner_up),
        "wrong expert": at_every_read((dominant + 1 + shift[:, None]) % description.n_experts),
        "random site": ablate(Site("head", layer=per_query(layer), head=per_query(head))),
    }
    metric = replace(flips_to(usual_answers(checked)), name="correct")
    over = {"condition": conditions}
    return sweep(view, checked, lambda condition: condition, over=over, metric=metric)


def interchange(model: Model, pairs: Pairs, component: str = "resid") -> xr.DataArray:
    """Swap in the donor's answer-position residual after each step, FULL and HOLDANS (D.1).

    With the component "resid_pre_memory" it is swapped just before the step's memory read.

    Returns:
        A yes-or-no grid (metric, mode, step, query), for `rates`. The metrics are "flipped" to
        the donor's answer and "changed" at all. Pairs that the model gets wrong anyway are NaN.
    """
    view, site = view_of(model), Site(component, pos=-1)
    modes = {
        "FULL": patch(site, pairs.donor),
        "HOLDANS": patch(site, pairs.donor, hold=answer_directions(view, pairs)),
    }
    return _swap(view, pairs, "mode", modes, steps_with(view.description, component))


def bridge_substitution(model: Model, pairs: Pairs) -> xr.DataArray:
    """Swap in the donor's bridge at each step, in both readings of the paper (§2.4, Table 21).

    The "bridge token" reading replaces the residual at the first hop's last token. The "memory
    input" reading replaces what the memory reads at the answer position, if the model has a memory.
    In text, both sides are `Chain` objects, and each pair asks for the same second relation.

    Returns:
        A grid (metric, reading, step, query), as from `interchange`.
    """
    view = view_of(model)
    sides = (view.task.second_facts(view.task.queries(s)) for s in (pairs.recipient, pairs.donor))
    for own, donated in zip(*sides, strict=True):
        if own.relation != donated.relation:
            raise ValueError(
                f"A donor's bridge leads to the donor's answer only if both ask the same of it, "
                f"and these ask {quoted(own.relation)} and {quoted(donated.relation)}."
            )
    readings = {"bridge token": patch(Site("resid", pos=FIRST_HOP[-1]), pairs.donor)}
    if not view.description.has_memory:
        return _swap(view, pairs, "reading", readings, ALL)
    readings["memory input"] = patch(Site("memory_in", pos=-1), pairs.donor)
    return _swap(view, pairs, "reading", readings, steps_with(view.description, "memory"))


def _swap(
    view: View, pairs: Pairs, axis: str, swaps: Mapping[str, Patch], steps: Any
) -> xr.DataArray:
    grid = sweep(
        view,
        pairs.recipient,
        lambda step, **chosen: chosen[axis].at(step=step),
        over={axis: swaps, "step": steps},
        metric={"flipped": flips_to(pairs.donor), "changed": changes_from(pairs.recipient)},
    )
    sides = [view.task.queries(side) for side in (pairs.recipient, pairs.donor)]
    if not all(side.have_answers for side in sides):  # The answers are the model's own.
        return grid
    right = torch.stack([score(view, side, metric=correct()) for side in sides]).all(dim=0)
    grid[..., ~right.numpy()] = float("nan")
    return grid
