"""The logit lens: what the model would answer from the residual at each layer and position."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.lens import lens_places, lens_readings
from lmc_interp.engine.measuring import Measuring, MetricLike, as_grid, named_metrics
from lmc_interp.engine.metrics import flips_to, probability
from lmc_interp.engine.planner import execute
from lmc_interp.engine.result import Result
from lmc_interp.engine.variant import Variant
from lmc_interp.sites import Site

if TYPE_CHECKING:
    import xarray as xr


def logit_lens(
    model: Model,
    queries: QueriesLike,
    *interventions: Intervention,
    metric: MetricLike | Mapping[str, MetricLike] | None = None,
) -> xr.DataArray:
    """Read the residual that leaves each layer through the final layer norm and the unembedding.

    Args:
        model: The model.
        queries: Queries of one length.
        interventions: Any to act meanwhile.
        metric: As for `sweep`, but a function of your own may get a part of the queries at a
            time. By default the probability of the graph's answer, or without one of the model's.

    Returns:
        A grid (layer, pos, query) with a "step" coordinate.
    """
    view = view_of(model)
    checked = view.task.queries(queries)
    if not checked.is_token.all():
        raise ValueError("The lens needs queries of one length, so that positions line up.")
    metric = probability(None if view.task.knows_answers else checked) if metric is None else metric
    metrics = list(named_metrics(metric).values())
    values = read_layers(view, checked, Site("resid"), metrics, *interventions)
    labels = {"layer": range(values.shape[1]), "pos": range(values.shape[2])}
    return with_steps(as_grid(values, labels, checked, metric), view)


def hop_steps(model: Model, queries: QueriesLike) -> pd.DataFrame:
    """When each hop of 2-hop queries is done: the first layer at which the lens reads its result.

    The first hop's result is the bridge, at the first relation's position; the second's is the
    answer, at the last. A hop that is never read has a missing layer and step.
    """
    view = view_of(model)
    checked = view.task.queries(queries)
    bridges = checked.bridges
    table = pd.DataFrame({"query": checked.text})
    hops = {"first_hop": (1, flips_to(bridges)), "second_hop": (-1, flips_to(checked))}
    for hop, (pos, metric) in hops.items():
        reads = read_layers(view, checked, Site("resid", pos=pos), [metric])[0, :, 0]
        layers = pd.Series(first_true(reads, otherwise=-1).numpy(), dtype="Int64")
        table[f"{hop}_layer"] = layers.where(layers >= 0)
        table[f"{hop}_step"] = table[f"{hop}_layer"] // view.description.layers_per_step
    return table


@torch.no_grad()
def read_layers(
    view: View,
    queries: Queries,
    site: Site,
    metrics: list[MetricLike],
    *interventions: Intervention,
) -> Float[Tensor, "metric layer pos query"]:
    """The metrics of the lens's logits at each layer and position of a residual site."""
    places, take = lens_places(view, site), Measuring(view, queries, metrics)
    variant = Variant.bind(view, interventions)
    parts = []
    for piece in execute(view, queries, [variant], 1, places, needs_logits=False):
        rows, recorded = piece.rows, torch.cat([piece.recorded[place] for place in places])
        readings = [
            take(Result(view.task, rows.queries, logits), rows.index)
            for logits in lens_readings(view, site, rows, recorded)
        ]
        parts.append(torch.stack(readings, dim=1).unflatten(1, (len(places), -1)))
    return torch.cat(parts, dim=-1)


def first_true(reads: Float[Tensor, "layer query"], otherwise: int) -> Int[Tensor, " query"]:
    """For each query, the index of the first nonzero reading."""
    found, index = reads.max(dim=0)
    return index.where(found > 0, otherwise)


def with_steps(grid: xr.DataArray, view: View) -> xr.DataArray:
    """A grid over layers, with each layer's step as a further coordinate."""
    return grid.assign_coords(step=grid["layer"] // view.description.layers_per_step)
