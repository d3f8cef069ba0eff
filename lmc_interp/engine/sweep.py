"""Many variants of an intervention, measured in batched passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from itertools import product
from math import prod
from numbers import Number
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from lmc_interp.backends.base import Backend, Model
from lmc_interp.backends.choice import backend_of
from lmc_interp.backends.resolve import feature_sizes, layers_with, steps_with
from lmc_interp.counting import Rate
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.engine.intervention import Cell, Intervention, flatten
from lmc_interp.engine.metrics import Metric, correct
from lmc_interp.engine.planner import budget_in_numbers, execute, own_batches
from lmc_interp.engine.result import Result
from lmc_interp.engine.run import Sites, all_places, places_by_site, whole_results
from lmc_interp.sites import ALL, All, Site

if TYPE_CHECKING:
    import xarray as xr

MetricLike = Metric | Callable[[Result], Shaped[Tensor, " query"]]
Axis = All | Iterable[Any] | Mapping[Any, Any]

MOST_SWEEP_VALUES = 2**30
MOST_AXIS_VALUES = 2**22


def sweep(
    model: Model,
    queries: QueriesLike,
    varied: Intervention | Callable[..., Any],
    *fixed: Intervention,
    over: Mapping[str, Axis],
    metric: MetricLike | Mapping[str, MetricLike] | None = None,
    record: Sites = (),
) -> xr.DataArray:
    """Measure every combination of the axes on every query.

    Args:
        model: Left as it was, whatever happens.
        queries: As for `run`.
        varied: An intervention, whose own axes are swept; or a function that takes the axes as
            keywords and returns an intervention, a list of them, or None.
        fixed: Further interventions, which act in every cell, before the varied one.
        over: For each axis its values: `ALL`, a list, or a dict from labels to values.
        metric: A built-in metric (`correct()` by default), or a function from a cell's `Result`
            to one number per query. A dict of them adds a leading "metric" axis.
        record: Sites that a metric of your own reads from its `Result`.

    Returns:
        The grid, with the axes of `over` and then "query".
    """
    backend = backend_of(model)
    checked = backend.queries(queries)
    if not isinstance(varied, Intervention) and not callable(varied):
        flatten(varied)
        raise TypeError("Sweep one intervention, or a function of the axes that returns several.")
    if reserved := over.keys() & {"query", "metric"}:
        raise ValueError(f"{reserved.pop()!r} names an axis of the result; choose another name.")
    axes = {name: _axis(backend, checked, varied, name, values) for name, values in over.items()}
    shape = [len(labels) for labels, _ in axes.values()]
    if prod(shape) * len(checked) > MOST_SWEEP_VALUES:
        raise ValueError(
            f"{prod(shape):,} cells x {len(checked):,} queries is more than the "
            f"{MOST_SWEEP_VALUES:,} values that a grid may hold. Sweep in parts."
        )
    make = varied.at if isinstance(varied, Intervention) else varied
    common = Cell.bind(backend, fixed)
    cells = (
        Cell.bind(backend, make(**dict(zip(axes, values, strict=True))), common)
        for values in product(*(values for _, values in axes.values()))
    )
    metrics = named_metrics(metric)
    values = measure(backend, checked, cells, prod(shape), list(metrics.values()), record)
    labels = {name: labels for name, (labels, _) in axes.items()}
    return as_grid(values.unflatten(1, shape or [1]), labels, checked, metric)


def score(
    model: Model, queries: QueriesLike, *interventions: Intervention, metric: MetricLike
) -> Float[Tensor, " query"]:
    """One metric on one run, on the CPU. Unlike `run`, it keeps no logits."""
    backend = backend_of(model)
    cell = Cell.bind(backend, interventions)
    return measure(backend, backend.queries(queries), [cell], 1, [metric])[0, 0]


def score_own(
    model: Model, queries: QueriesLike, *interventions: Intervention, metric: MetricLike
) -> Float[Tensor, " query"]:
    """`score` for a batch that the user did not make, which is cut up even under their hooks."""
    with own_batches():
        return score(model, queries, *interventions, metric=metric)


def accuracy(model: Model, queries: QueriesLike, *interventions: Intervention) -> Rate:
    """How many queries get the graph's answer, under these interventions."""
    return Rate.of(score(model, queries, *interventions, metric=correct()).numpy())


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
    values: Float[Tensor, "metric *cells query"],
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
    backend: Backend,
    queries: Queries,
    cells: Iterable[Cell],
    n_cells: int,
    metrics: Sequence[MetricLike],
    record: Sites = (),
) -> Float[Tensor, "metric cell query"]:
    """Every metric of every cell and query."""
    sites = places_by_site(backend, record)
    places = all_places(sites)
    take = Measuring(backend, queries, metrics)
    values = torch.empty(len(metrics), n_cells, len(queries), dtype=torch.float64)
    if all(isinstance(metric, Metric) for metric in metrics):
        for piece in execute(backend, queries, cells, n_cells, []):
            assert piece.logits is not None
            count, rows = len(piece.logits), piece.rows
            repeated = queries.like(rows.queries.tokens.repeat(count, 1))
            taken = take(
                Result(repeated, piece.logits.flatten(end_dim=1)), rows.index.repeat(count)
            )
            values[:, piece.cells, rows.index.cpu()] = taken.unflatten(1, (count, -1))
        return values
    # A user's function may rely on seeing all its queries at once, so few cells can wait for it.
    most = max(1, budget_in_numbers(backend) // (len(queries) * backend.d_vocab))
    pieces = execute(backend, queries, cells, n_cells, places, most_cells=most)
    for cell, result in enumerate(whole_results(queries, pieces, sites)):
        values[:, cell] = take(result, slice(None))
    return values


class Measuring:
    """Metrics that have looked up their answers for a set of queries."""

    def __init__(self, backend: Backend, queries: Queries, metrics: Sequence[MetricLike]) -> None:
        self.metrics = metrics
        self.tokens = [m.tokens(backend, queries) if isinstance(m, Metric) else [] for m in metrics]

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


def _axis(
    backend: Backend, queries: Queries, varied: Any, name: str, given: Axis
) -> tuple[list[Any], list[Any]]:
    """The labels and the values of one axis."""
    if given is ALL:
        given = _every(backend, queries, varied, name)
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"Axis {name!r} needs ALL, a list or a dict, not {given!r}.")
    if isinstance(given, Sized) and len(given) > MOST_AXIS_VALUES:
        raise ValueError(
            f"Axis {name!r} has more than {MOST_AXIS_VALUES:,} values. Sweep in parts."
        )
    if isinstance(given, Mapping):
        labels, values = list(given), list(given.values())
    else:
        labels = values = given.tolist() if hasattr(given, "tolist") else list(given)
    if not values:
        raise ValueError(f"Axis {name!r} has no values.")
    if all(isinstance(label, Number) for label in labels):
        return labels, values
    return [str(label) for label in labels], values


def _every(backend: Backend, queries: Queries, varied: Any, axis: str) -> Iterable[Any]:
    if isinstance(varied, Intervention) and (own := varied.every(axis)) is not None:
        return own
    site = getattr(varied, "site", None) or Site("resid")
    if axis == "step":
        return steps_with(backend, site.component)
    if axis == "layer":
        return layers_with(backend, site.component)
    if axis == "pos":
        if not queries.is_token.all():
            raise ValueError(
                "Queries of different lengths have no common ALL positions; list them."
            )
        return range(queries.tokens.shape[1])
    # A function of the axes has no site of its own to say which hook point is meant.
    usual = {"head": "head", "neuron": "neuron", "expert": "router"}
    if axis in usual and not hasattr(varied, "site"):
        site = Site(usual[axis])
    sizes = feature_sizes(backend.config, dict(backend.places(site)[0].axes))
    if axis in usual and axis not in sizes:
        backend.places(site.at(**{axis: 0}))
    if axis not in sizes:
        raise ValueError(f"ALL has no meaning for {axis!r}; list its values.")
    return range(sizes[axis])
