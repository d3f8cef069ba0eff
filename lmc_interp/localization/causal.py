"""The paper's causal tests of where facts and bridges are, each with its controls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from lmc_interp.data.queries import Pairs, QueriesLike
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.measuring import MetricLike
from lmc_interp.engine.metrics import changes_from, correct, flips_to, probability
from lmc_interp.engine.resolve import steps_with
from lmc_interp.engine.run import record
from lmc_interp.engine.sweep import score, sweep
from lmc_interp.interventions.experts import suppress
from lmc_interp.interventions.patching import Patch, ablate, answer_directions, patch
from lmc_interp.interventions.sources import noise
from lmc_interp.localization.lens import with_steps
from lmc_interp.sites import ALL, Site, as_site, per_query

if TYPE_CHECKING:
    import xarray as xr

NOISE_IN_EMBEDDING_STDS = 3


def causal_trace(
    model: Model,
    queries: QueriesLike,
    site: Site | str = "resid",
    *,
    subject: str | Sequence[str] | None = None,
    corrupt: Intervention | None = None,
    metric: MetricLike | None = None,
    seed: int = 0,
) -> xr.DataArray:
    """Corrupt the queries, then restore one layer and position at a time (Meng et al., 2022).

    Args:
        model: The model.
        queries: Queries of one length.
        site: What to restore, such as "resid", "mlp", "attn" or "memory".
        subject: For text, the subject of every prompt or of each, at the same positions in all.
        corrupt: By default, noise of three standard deviations of the embeddings on the subject,
            or on a graph query's entity.
        metric: By default the probability of the graph's answer, or without one of the model's.
        seed: Seeds the default noise.

    Returns:
        A grid (layer, pos, query). Its coordinates "clean" and "corrupted" hold each query's
        metric with no intervention and with the corruption alone.
    """
    view = view_of(model)
    checked = view.task.queries(queries)
    if corrupt is None:
        std = NOISE_IN_EMBEDDING_STDS * _embedding_std(view)
        corrupt = patch(
            Site("embed", pos=view.task.subject_positions(checked, subject)), noise(std, seed)
        )
    metric = probability(None if view.task.knows_answers else checked) if metric is None else metric
    restore = patch(as_site(site), checked)
    grid = sweep(view, checked, restore, corrupt, over={"layer": ALL, "pos": ALL}, metric=metric)
    return with_steps(grid, view).assign_coords(
        clean=("query", score(view, checked, metric=metric).numpy()),
        corrupted=("query", score(view, checked, corrupt, metric=metric).numpy()),
    )


def _embedding_std(view: View) -> float:
    """That of the embeddings as the site "embed" has them."""
    name, scale = view.description.embedding, view.description.embedding_scale
    if name is None or view.weight(name).is_meta:
        raise ValueError(
            "This model's embeddings cannot be read. Give the intervention to `corrupt` it."
        )
    return scale * float(view.weight(name).float().std())


def expert_knockout(
    model: Model, queries: QueriesLike, *, reroute: bool = False, seed: int = 0
) -> xr.DataArray:
    """Whether queries are still answered without their dominant expert (Table 19).

    The expert that dominates the answer position at the first read is suppressed at that read,
    and at every read. The controls suppress at every read the runner-up, which is in use too, or
    a random other expert, which mostly is not; or they zero a random attention head.

    Returns:
        A yes-or-no grid (condition, query), for `rates`.
    """
    view = view_of(model)
    checked, description = view.task.queries(queries), view.description
    first = steps_with(view.description, "memory")[0]
    if description.n_experts < 2:
        raise ValueError("The controls need another expert, and this memory has only one.")
    [logits] = record(view, checked, Site("router", step=first, pos=-1))
    dominant, runner_up = logits.cpu().argsort(dim=1, descending=True, stable=True).T[:2]
    generator = torch.Generator().manual_seed(seed)
    shift, layer, head = (
        torch.randint(size, (len(checked),), generator=generator)
        for size in (description.n_experts - 1, description.n_layers, description.n_heads)
    )
    wrong = (dominant + 1 + shift) % description.n_experts
    conditions = {
        "none": None,
        "first read": suppress(per_query(dominant), step=first, reroute=reroute),
        "every read": suppress(per_query(dominant), reroute=reroute),
        "runner-up": suppress(per_query(runner_up), reroute=reroute),
        "wrong expert": suppress(per_query(wrong), reroute=reroute),
        "random site": ablate(Site("head", layer=per_query(layer), head=per_query(head))),
    }
    return sweep(view, checked, lambda condition: condition, over={"condition": conditions})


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

    The "bridge token" reading replaces the residual at the first relation. The "memory input"
    reading replaces what the memory reads at the answer position, if the model has a memory.

    Returns:
        A grid (metric, reading, step, query), as from `interchange`.
    """
    view = view_of(model)
    view.task.graph.queries(pairs.recipient)
    readings = {"bridge token": patch(Site("resid", pos=1), pairs.donor)}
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
    if not view.task.knows_answers:  # The answers are the model's own.
        return grid
    sides = (pairs.recipient, pairs.donor)
    right = torch.stack([score(view, side, metric=correct()) for side in sides]).all(dim=0)
    grid[..., ~right.numpy()] = float("nan")
    return grid
