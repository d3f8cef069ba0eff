"""Many variants of an intervention, measured in batched passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sized
from itertools import product
from math import prod
from numbers import Number
from typing import TYPE_CHECKING, Any

from jaxtyping import Float
from torch import Tensor

from lmc_interp.counting import Rate
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.intervention import Intervention, flatten
from lmc_interp.engine.measuring import MetricLike, as_grid, measure, named_metrics
from lmc_interp.engine.metrics import correct
from lmc_interp.engine.resolve import feature_sizes, layers_with, places_of, steps_with
from lmc_interp.engine.run import Sites
from lmc_interp.engine.variant import Variant
from lmc_interp.sites import ALL, All, Site

if TYPE_CHECKING:
    import xarray as xr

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
    view = view_of(model)
    checked = view.task.queries(queries)
    if not isinstance(varied, Intervention) and not callable(varied):
        flatten(varied)
        raise TypeError("Sweep one intervention, or a function of the axes that returns several.")
    if reserved := over.keys() & {"query", "metric"}:
        raise ValueError(f"{reserved.pop()!r} names an axis of the result; choose another name.")
    axes = {name: _axis(view, checked, varied, name, values) for name, values in over.items()}
    shape = [len(labels) for labels, _ in axes.values()]
    if prod(shape) * len(checked) > MOST_SWEEP_VALUES:
        raise ValueError(
            f"{prod(shape):,} cells x {len(checked):,} queries is more than the "
            f"{MOST_SWEEP_VALUES:,} values that a grid may hold. Sweep in parts."
        )
    make = varied.at if isinstance(varied, Intervention) else varied
    common = Variant.bind(view, fixed)
    variants = (
        Variant.bind(view, make(**dict(zip(axes, values, strict=True))), common)
        for values in product(*(values for _, values in axes.values()))
    )
    metrics = named_metrics(metric)
    values = measure(view, checked, variants, prod(shape), list(metrics.values()), record)
    labels = {name: labels for name, (labels, _) in axes.items()}
    return as_grid(values.unflatten(1, shape or [1]), labels, checked, metric)


def score(
    model: Model, queries: QueriesLike, *interventions: Intervention, metric: MetricLike
) -> Float[Tensor, " query"]:
    """One metric on one run, on the CPU. Unlike `run`, it keeps no logits."""
    view = view_of(model)
    variant = Variant.bind(view, interventions)
    return measure(view, view.task.queries(queries), [variant], 1, [metric])[0, 0]


def score_in_parts(
    model: Model, queries: QueriesLike, *interventions: Intervention, metric: MetricLike
) -> Float[Tensor, " query"]:
    """`score` for a batch that the user did not make, which is cut up even under their hooks."""
    with own_batches():
        return score(model, queries, *interventions, metric=metric)


def accuracy(model: Model, queries: QueriesLike, *interventions: Intervention) -> Rate:
    """How many queries get the graph's answer, under these interventions."""
    return Rate.of(score(model, queries, *interventions, metric=correct()).numpy())


def _axis(
    view: View, queries: Queries, varied: Any, name: str, given: Axis
) -> tuple[list[Any], list[Any]]:
    """The labels and the values of one axis."""
    if given is ALL:
        given = _every(view, queries, varied, name)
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


def _every(view: View, queries: Queries, varied: Any, axis: str) -> Iterable[Any]:
    if (
        isinstance(varied, Intervention)
        and (own := varied.every(view.description, axis)) is not None
    ):
        return own
    site = getattr(varied, "site", None) or Site("resid")
    if axis == "step":
        return steps_with(view.description, site.component)
    if axis == "layer":
        return layers_with(view.description, site.component)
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
    sizes = feature_sizes(view.description, places_of(view.description, site)[0].point)
    if axis in usual and axis not in sizes:
        places_of(view.description, site.at(**{axis: 0}))  # It says which axes the site has.
    if axis not in sizes:
        raise ValueError(f"ALL has no meaning for {axis!r}; list its values.")
    return range(sizes[axis])
