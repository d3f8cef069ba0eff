"""The logit lens: what the model would answer from the residual at each layer and position."""

from collections.abc import Mapping
from itertools import chain

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor
lazy import xarray as xr

from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.data.spans import FIRST_HOP
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.answers import usual_answers
from lmc_interp.engine.grids import as_grid, every_position
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.lens import lens_digests, lens_places, lens_readings
from lmc_interp.engine.measuring import Measuring, MetricLike, named_metrics
from lmc_interp.engine.metrics import correct, flips_to, probability
from lmc_interp.engine.planner import Piece, execute
from lmc_interp.engine.result import Result
from lmc_interp.engine.variant import Variant
from lmc_interp.sites import Site


def logit_lens(
    model: Model,
    queries: QueriesLike,
    *interventions: Intervention,
    metric: MetricLike | Mapping[str, MetricLike] | None = None,
) -> xr.DataArray:
    """Read the residual that leaves each layer through the final layer norm and the unembedding.

    Args:
        model: The model.
        queries: As for `run`. If lengths differ, positions count from the end, and a query is NaN
            at those that it lacks.
        interventions: Any to act meanwhile.
        metric: As for `sweep`, but a function of your own may get a part of the queries at a
            time. By default the probability of the true answer or, without one, of the model's.
            Of an answer with several tokens, the lens reads the first.

    Returns:
        A grid (layer, pos, query) with a "step" coordinate.
    """
    view = view_of(model)
    checked = view.task.queries(queries)
    metric = probability(usual_answers(checked)) if metric is None else metric
    metrics = list(named_metrics(metric).values())
    [values] = read_lenses(
        view, checked, [Lens(view, checked, Site("resid"), metrics)], *interventions
    )
    labels = {"layer": range(values.shape[1]), "pos": list(every_position(checked))}
    return with_steps(as_grid(values, labels, checked, metric, of_positions=True), view)


def hop_steps(model: Model, queries: QueriesLike) -> pd.DataFrame:
    """Find when each hop of 2-hop queries is done: the first layer whose lens reads its result.

    The first hop's result is the bridge, at that hop's last token; the second's is the answer, at
    the query's last. A hop that is never read has a missing layer and step. In text, the queries
    are `Chain` objects, and the lens reads a result's first token.

    Returns:
        A row for each query, with the layer and step of each hop.
    """
    view = view_of(model)
    checked = view.task.queries(queries)
    bridges = view.task.bridges(checked)
    table = pd.DataFrame({"query": checked.text})
    lenses = [
        Lens(view, checked, Site("resid", pos=FIRST_HOP[-1]), [flips_to(bridges)]),
        Lens(view, checked, Site("resid", pos=-1), [correct()]),
    ]
    for hop, values in zip(
        ("first_hop", "second_hop"), read_lenses(view, checked, lenses), strict=True
    ):
        reads = values[0, :, 0]
        layers = pd.Series(first_true(reads, otherwise=-1).numpy(), dtype="Int64")
        table[f"{hop}_layer"] = layers.where(layers >= 0)
        table[f"{hop}_step"] = table[f"{hop}_layer"] // view.description.layers_per_step
    return table


class Lens:
    """Some metrics of the lens's logits, at each layer and position of a residual site.

    Attributes:
        places: What a pass must record for it.
    """

    def __init__(self, view: View, queries: Queries, site: Site, metrics: list[MetricLike]) -> None:
        self.view, self.site, self.places = view, site, lens_places(view, site)
        self._take = Measuring(view, queries, metrics, feeds=False)

    @torch.no_grad()
    def of(self, piece: Piece) -> Float[Tensor, "metric layer pos row"]:
        """The metrics of a piece's rows."""
        view, take, rows = self.view, self._take, piece.rows
        recorded = torch.cat([piece.recorded[place] for place in self.places])
        if take.digest is not None:
            digested = lens_digests(view, self.site, rows, recorded, take.digest)
            values = take.of_digested(digested, rows.index.repeat(len(digested) // len(rows)))
        else:
            readings = chain.from_iterable(lens_readings(view, self.site, rows, recorded))
            results = (Result(view.task, rows.queries, logits) for logits in readings)
            values = torch.cat([take(result, rows.index) for result in results], dim=1)
        return values.view(len(take.metrics), len(self.places), -1, len(rows))


def read_lenses(
    view: View, queries: Queries, lenses: list[Lens], *interventions: Intervention
) -> list[Float[Tensor, "metric layer pos query"]]:
    """What each lens reads, all from one run."""
    places = [place for lens in lenses for place in lens.places]
    variant = Variant.bind(view, interventions)
    pieces = execute(view, queries, [variant], 1, places, needs_logits=False)
    parts = [[lens.of(piece) for lens in lenses] for piece in pieces]
    return [torch.cat(own, dim=-1) for own in zip(*parts, strict=True)]


def first_true(reads: Float[Tensor, "layer query"], otherwise: int) -> Int[Tensor, " query"]:
    """For each query, the index of the first nonzero reading."""
    found, index = reads.max(dim=0)
    return index.where(found > 0, otherwise)


def with_steps(grid: xr.DataArray, view: View) -> xr.DataArray:
    """A grid over layers, with each layer's step as a further coordinate."""
    return grid.assign_coords(step=grid["layer"] // view.description.layers_per_step)
