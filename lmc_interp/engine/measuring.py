"""Taking metrics of variants, and naming the axes of what that gives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.engine.budget import budget_in_numbers
from lmc_interp.engine.metrics import Metric, correct
from lmc_interp.engine.planner import execute
from lmc_interp.engine.result import Result
from lmc_interp.engine.run import Sites, all_places, places_by_site, whole_results
from lmc_interp.engine.variant import Variant

if TYPE_CHECKING:
    import xarray as xr

MetricLike = Metric | Callable[[Result], Shaped[Tensor, " query"]]


def named_metrics(metric: MetricLike | Mapping[str, MetricLike] | None) -> dict[str, MetricLike]:
    """The metrics that a `metric` argument stands for."""
    if isinstance(metric, Mapping):
        return dict(metric)
    metric = correct() if metric is None else metric
    if not isinstance(metric, Metric) and not callable(metric):
        raise TypeError(f"A metric is like `correct()` or a function of a Result, not {metric!r}.")
    return {
        metric.name if isinstance(metric, Metric) else getattr(metric, "__name__", "metric"): metric
    }


def as_grid(
    values: Float[Tensor, "metric *variants query"],
    labels: Mapping[str, Sequence[Any]],
    queries: Queries,
    metric: MetricLike | Mapping[str, MetricLike] | None,
) -> xr.DataArray:
    """Measurements with their axes named."""
    import xarray as xr  # Slow to import.

    names = list(named_metrics(metric))
    coords = {"metric": names, **labels, "query": queries.text}
    shaped = values.reshape([len(axis) for axis in coords.values()]).numpy()
    grid = xr.DataArray(shaped, coords=coords, dims=list(coords))
    return grid if isinstance(metric, Mapping) else grid.isel(metric=0, drop=True).rename(names[0])


def measure(
    view: View,
    queries: Queries,
    variants: Iterable[Variant],
    n_variants: int,
    metrics: Sequence[MetricLike],
    record: Sites = (),
) -> Float[Tensor, "metric variant query"]:
    """Every metric of every variant and query."""
    sites = places_by_site(view, record)
    places = all_places(sites)
    take = Measuring(view, queries, metrics)
    values = torch.empty(len(metrics), n_variants, len(queries), dtype=torch.float64)
    if all(isinstance(metric, Metric) for metric in metrics):
        for piece in execute(view, queries, variants, n_variants, []):
            assert piece.logits is not None
            count, rows = len(piece.logits), piece.rows
            repeated = queries.like(rows.queries.tokens.repeat(count, 1))
            taken = take(
                Result(view.task, repeated, piece.logits.flatten(end_dim=1)),
                rows.index.repeat(count),
            )
            values[:, piece.variants, rows.index.cpu()] = taken.unflatten(1, (count, -1))
        return values
    # A user's function may rely on seeing all its queries at once, so few variants can wait for it.
    most = max(1, budget_in_numbers(view) // (len(queries) * view.description.d_vocab))
    pieces = execute(view, queries, variants, n_variants, places, most_variants=most)
    for variant, result in enumerate(whole_results(view, queries, pieces, sites)):
        values[:, variant] = take(result, slice(None))
    return values


class Measuring:
    """Metrics that have looked up their answers for a set of queries."""

    def __init__(self, view: View, queries: Queries, metrics: Sequence[MetricLike]) -> None:
        self.metrics = metrics
        self.tokens = [m.tokens(view, queries) if isinstance(m, Metric) else [] for m in metrics]

    def __call__(self, result: Result, rows: Tensor | slice) -> Float[Tensor, "metric row"]:
        """The metrics of a result that holds these rows of the queries."""
        taken = []
        for metric, tokens in zip(self.metrics, self.tokens, strict=True):
            function = metric.measure if isinstance(metric, Metric) else metric
            given = zip(getattr(metric, "answers", ()), tokens, strict=True)
            answers = (result.likeliest(ids[rows]) if a is None else ids[rows] for a, ids in given)
            returned = function(result, *answers)
            if isinstance(returned, Metric):
                raise TypeError(f"Call the metric to make it: {function.__name__}(...).")
            values = torch.as_tensor(returned)
            if values.shape != (len(result.queries),):
                raise ValueError(
                    f"A metric must give one number per query, shape [{len(result.queries)}], "
                    f"not {list(values.shape)}. Average afterwards, with grid.mean('query')."
                )
            taken.append(values.detach().to("cpu", torch.float64))
        return torch.stack(taken)
