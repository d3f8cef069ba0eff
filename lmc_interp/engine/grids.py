"""The axes of a sweep, and the labelled grid that it gives."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import product
from math import prod
from numbers import Integral, Number
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
lazy import xarray as xr

from lmc_interp.data.queries import Queries
from lmc_interp.data.spans import QUERY
from lmc_interp.descriptions.view import View
from lmc_interp.engine.intervention import Intervention, flatten
from lmc_interp.engine.measuring import MetricLike, named_metrics
from lmc_interp.engine.resolve import feature_sizes, layers_with, places_of, steps_with
from lmc_interp.sites import ALL, All, Site

Axis = All | Iterable[Any] | Mapping[Any, Any]
Varied = Intervention | Callable[..., Any]

MOST_SWEEP_VALUES = 2**30
MOST_AXIS_VALUES = 2**22
# The site that an axis belongs to, when a function of the axes has none of its own.
_USUAL_SITES = {"head": "head", "neuron": "neuron", "expert": "router"}


@dataclass(frozen=True)
class Axes:
    """What a sweep goes over: each axis's labels, and its values."""

    labels: dict[str, list[Any]]
    values: dict[str, list[Any]]

    @classmethod
    def of(cls, view: View, queries: Queries, varied: Varied, over: Mapping[str, Axis]) -> Axes:
        """With `ALL` spelled out. A grid that is too large is an error."""
        if not isinstance(varied, Intervention) and not callable(varied):
            flatten(varied)
            raise TypeError(
                "Sweep one intervention, or a function of the axes that returns several."
            )
        if reserved := over.keys() & {"query", "metric"}:
            raise ValueError(
                f"{reserved.pop()!r} names an axis of the result; choose another name."
            )
        axes = cls({}, {})
        for name, given in over.items():
            listed = _every(view, queries, varied, name) if given is ALL else given
            axes.labels[name], axes.values[name] = _labelled(name, listed)
        if len(axes) * len(queries) > MOST_SWEEP_VALUES:
            raise ValueError(
                f"{len(axes):,} cells x {len(queries):,} queries is more than the "
                f"{MOST_SWEEP_VALUES:,} values that a grid may hold. Sweep in parts."
            )
        return axes

    def __len__(self) -> int:
        return prod(map(len, self.values.values()))

    def interventions(self, varied: Varied) -> Iterator[Any]:
        """What acts in each combination of the axes, with the last axis changing fastest."""
        make = varied.at if isinstance(varied, Intervention) else varied
        for values in product(*self.values.values()):
            yield make(**dict(zip(self.values, values, strict=True)))


def every_position(queries: Queries) -> Sequence[int] | dict[int, Any]:
    """Positions from the start or, if lengths differ, from the end, as far as each query goes."""
    width = queries.tokens.shape[1]
    if queries.shortest == width:
        return range(width)
    return {pos: QUERY[pos : pos + 1 or None] for pos in range(-width, 0)}


def as_grid(
    values: Float[Tensor, "metric *variants query"],
    labels: Mapping[str, Sequence[Any]],
    queries: Queries,
    metric: MetricLike | Mapping[str, MetricLike] | None,
    *,
    of_positions: bool = False,
) -> xr.DataArray:
    """Measurements with their axes named.

    Args:
        of_positions: Whether the labels of "pos" are positions. A query is then NaN at those that
            it lacks, and text gets its tokens as a coordinate.
    """
    names = list(named_metrics(metric))
    coords = {"metric": names, **labels, "query": queries.text}
    shaped = values.reshape([len(axis) for axis in coords.values()]).numpy()
    grid = xr.DataArray(shaped, coords=coords, dims=list(coords))
    if of_positions:
        grid = _with_tokens(grid, queries, list(labels["pos"]))
    return grid if isinstance(metric, Mapping) else grid.isel(metric=0, drop=True).rename(names[0])


def lists_positions(over: Mapping[str, Axis], axes: Axes) -> bool:
    """Whether a sweep has an axis "pos" whose labels are positions."""
    if "pos" not in over or (over["pos"] is not ALL and axes.labels["pos"] != axes.values["pos"]):
        return False
    return all(isinstance(label, Integral) for label in axes.labels["pos"])


def _with_tokens(grid: xr.DataArray, queries: Queries, positions: list[int]) -> xr.DataArray:
    pos, lengths = torch.tensor(positions)[:, None], queries.lengths
    exists = (pos < lengths) & (pos >= -lengths)
    if not exists.all():
        grid = grid.where(xr.Variable(("pos", "query"), exists.numpy()))
    if queries.tokenizer is None:
        return grid
    columns = (pos % lengths) + queries.tokens.shape[1] - lengths
    distinct, which = queries.tokens.T.gather(0, columns).unique(return_inverse=True)
    names = np.array(queries.like(distinct[:, None]).text, dtype=object)[which.numpy()]
    return grid.assign_coords(token=(("pos", "query"), np.where(exists.numpy(), names, "")))


def _labelled(name: str, given: Any) -> tuple[list[Any], list[Any]]:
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


def _every(view: View, queries: Queries, varied: Varied, axis: str) -> Iterable[Any]:
    description, site, index = view.description, Site(_USUAL_SITES.get(axis, "resid")), axis
    if isinstance(varied, Intervention):
        if (own := varied.every(description, axis)) is not None:
            return own
        site, index = varied.site_of_axis(axis) or (site, axis)
    if index == "step":
        return steps_with(description, site.component)
    if index == "layer":
        return layers_with(description, site.component)
    if axis == "pos":
        return every_position(queries)
    sizes = feature_sizes(description, places_of(description, site)[0].point)
    if index in _USUAL_SITES and index not in sizes:
        places_of(description, site.at(**{index: 0}))  # It says which axes the site has.
    if index not in sizes:
        raise ValueError(f"ALL has no meaning for {axis!r}; list its values.")
    return range(sizes[index])
