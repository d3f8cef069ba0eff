"""Many variants of an intervention, measured in batched passes."""

from collections.abc import Mapping
from typing import overload

from jaxtyping import Float
from torch import Tensor
lazy import xarray as xr

from lmc_interp.counting import Rate
from lmc_interp.data.queries import QueriesLike
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.grids import Axes, Axis, Varied, as_grid, lists_positions
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.measuring import MetricLike, measure, named_metrics
from lmc_interp.engine.run import Sites
from lmc_interp.engine.variant import Variant


def sweep(
    model: Model,
    queries: QueriesLike,
    varied: Varied,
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
        The grid, with the axes of `over` and then "query". For queries of different lengths,
        `ALL` positions count from the end, and a query is NaN at those that it lacks.
    """
    view = view_of(model)
    checked = view.task.queries(queries)
    axes, common = Axes.of(view, checked, varied, over), Variant.bind(view, fixed)
    variants = (Variant.bind(view, each, common) for each in axes.interventions(varied))
    values = measure(view, checked, variants, len(axes), [*named_metrics(metric).values()], record)
    return as_grid(values, axes.labels, checked, metric, of_positions=lists_positions(over, axes))


@overload
def score(
    model: Model,
    queries: QueriesLike,
    *interventions: Intervention,
    metric: MetricLike | None = None,
) -> Float[Tensor, " query"]: ...
@overload
def score(
    model: Model,
    queries: QueriesLike,
    *interventions: Intervention,
    metric: Mapping[str, MetricLike],
) -> dict[str, Float[Tensor, " query"]]: ...
def score(
    model: Model,
    queries: QueriesLike,
    *interventions: Intervention,
    metric: MetricLike | Mapping[str, MetricLike] | None = None,
) -> Float[Tensor, " query"] | dict[str, Float[Tensor, " query"]]:
    """Measure each query under some interventions. Unlike `run`, it keeps no logits.

    Args:
        model: Left as it was, whatever happens.
        queries: As for `run`.
        interventions: They act together, as in `run`.
        metric: As for `sweep`; by default `correct()`.

    Returns:
        One number per query, on the CPU. A dict of metrics gives a dict of those.
    """
    view, metrics = view_of(model), named_metrics(metric)
    variant = Variant.bind(view, interventions)
    values = measure(view, view.task.queries(queries), [variant], 1, list(metrics.values()))[:, 0]
    return dict(zip(metrics, values, strict=True)) if isinstance(metric, Mapping) else values[0]


def score_in_parts(
    model: Model, queries: QueriesLike, *interventions: Intervention, metric: MetricLike
) -> Float[Tensor, " query"]:
    """`score` for a batch that the user did not make, which is cut up even under their hooks."""
    with own_batches():
        return score(model, queries, *interventions, metric=metric)


def accuracy(model: Model, queries: QueriesLike, *interventions: Intervention) -> Rate:
    """Count the queries that get their true answer, under these interventions.

    Returns:
        A `Rate`.
    """
    return Rate.of(score(model, queries, *interventions).numpy())
