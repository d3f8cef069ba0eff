"""A sweep's grid, estimated from gradients.

Each cell's change is put behind a gate: the activation becomes old + gate × (new − old). At 0 the
run is the baseline and at 1 it is the cell's, so the cell's effect is the integral of the metric's
slope over the gate. One step takes the slope at 0, which a single backward pass gives for all cells
at once. More steps take it at points between 0 and 1.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor
lazy import xarray as xr

from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.descriptions.description import Point
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.action import Action, Firing, Targets
from lmc_interp.engine.donation import Donation
from lmc_interp.engine.gradients import Leaves, backpropagated, require_real_numbers
from lmc_interp.engine.grids import Axes, Axis, Varied, as_grid, lists_positions
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.measuring import Measuring, MetricLike, measure, single_metric
from lmc_interp.engine.place import Activations
from lmc_interp.engine.resolve import places_of
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.variant import Variant
from lmc_interp.errors import require_count
from lmc_interp.sites import FEATURE_AXES

# Cells that differ only in these lie side by side in one activation, and open their gates together.
_WITHIN_A_LAYER = ("pos", *FEATURE_AXES)


def attribute(
    model: Model,
    queries: QueriesLike,
    varied: Varied,
    *fixed: Intervention,
    over: Mapping[str, Axis],
    metric: MetricLike,
    steps: int = 4,
) -> xr.DataArray:
    """Estimate what `sweep` would measure, from gradients.

    Args:
        model: Left as it was, its parameters' gradients included.
        queries: As for `run`.
        varied: As for `sweep`. It must change activations, as a patch or an edit does.
        fixed: Further interventions, which act in every cell.
        over: As for `sweep`.
        metric: One that has a gradient, such as `logit_diff` or `log_probability`.
        steps: 1 takes one gradient, at the unchanged run, for the whole grid. More integrate the
            gradient on the way to the changed run, and take that many passes for each layer.

    Returns:
        The grid. Its coordinate "baseline" has each query's metric without the varied change.
    """
    require_count("steps", steps)
    view = view_of(model)
    checked, metric = view.task.queries(queries), single_metric(metric)
    axes, common = Axes.of(view, checked, varied, over), Variant.bind(view, fixed)
    units = _axis_of_units(view, varied, axes)
    outer = Axes({}, {name: values for name, values in axes.values.items() if name != units})
    if units is not None:
        varied = varied.at(**{units: axes.values[units]})  # type: ignore[union-attr]
    n_units = 1 if units is None else len(axes.values[units])
    effects = torch.zeros(len(outer), len(checked), n_units, dtype=torch.float64)
    take, baseline = Measuring(view, checked, [metric]), torch.empty_like(effects[0, :, 0])
    for cells in _groups(view, varied, outer, together=steps == 1):
        for step in range(steps):
            opening, leaves = 0.0 if steps == 1 else (step + 0.5) / steps, Leaves()
            gated = [
                _Gated(action.place, action, cell, units, opening, leaves)
                for cell, actions in cells.items()
                for action in actions
            ]
            variant = Variant(common.interventions, common.actions + gated, common.weight_changes)
            for action, targets, slope in backpropagated(view, take, variant, leaves, baseline):
                assert isinstance(action, _Gated)
                by_unit = slope.cpu().to(effects).view(len(slope), -1) / steps
                effects[action.cell].index_add_(0, targets.query, by_unit)
    if not effects.isfinite().all():
        raise ValueError("The gradients are not finite, as under an infinite logit. Use `sweep`.")
    if steps > 1:  # Otherwise the gates were shut.
        baseline = measure(view, checked, [common], 1, [metric])[0, 0]
    values = (effects.mT + baseline).view(*map(len, outer.values.values()), n_units, len(checked))
    values = values if units is None else values.movedim(-2, list(axes.values).index(units))
    grid = as_grid(values, axes.labels, checked, metric, of_positions=lists_positions(over, axes))
    return grid.assign_coords(baseline=("query", baseline.numpy()))


def _axis_of_units(view: View, varied: Varied, axes: Axes) -> str | None:
    """An axis of heads, neurons or experts whose cells one action can serve, each with its gate."""
    if not isinstance(varied, Intervention) or not varied.is_elementwise:
        return None
    if (
        axes.values.keys() - {"step", "layer", *_WITHIN_A_LAYER}
        or varied.site_of_axis("pos") is None
    ):
        return None
    site, _ = varied.site_of_axis("pos")  # type: ignore[misc]
    point = places_of(view.description, site)[0].point
    for name in axes.values.keys() & point.axes.keys():
        values = axes.values[name]
        are_plain = all(isinstance(value, Integral) and int(value) >= 0 for value in values)
        if name in FEATURE_AXES and are_plain and len(set(values)) == len(values):
            return name
    return None


def _groups(
    view: View, varied: Varied, axes: Axes, *, together: bool
) -> Iterator[dict[int, list[Action]]]:
    """The actions of the cells, by their number, in groups whose gates open together."""
    groups: dict[tuple[int, ...], dict[int, list[Action]]] = {}
    indices = product(*(range(len(values)) for values in axes.values.values()))
    for cell, (index, given) in enumerate(zip(indices, axes.interventions(varied), strict=True)):
        own = zip(axes.values, index, strict=True)
        key = () if together else tuple(i for name, i in own if name not in _WITHIN_A_LAYER)
        groups.setdefault(key, {})[cell] = _actions_of(view, given)
    yield from groups.values()


def _actions_of(view: View, given: Any) -> list[Action]:
    variant = Variant.bind(view, given)
    if variant.weight_changes or any(each.sees_the_others for each in variant.interventions):
        raise ValueError(
            "A path, or a change of whole weights, cannot be estimated from gradients. Use `sweep`."
        )
    for action in variant.actions:
        require_real_numbers(action.place)
    return variant.actions


@dataclass(frozen=True, eq=False)
class _Gated(Action):
    """Another action, let through by some share.

    Attributes:
        units: The axis along which each entry has a gate of its own, if any.
    """

    inner: Action
    cell: int
    units: str | None
    opening: float
    leaves: Leaves

    def change(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        own = (
            n if axis == self.units else 1
            for axis, n in zip(self.place.axes, old.shape[1:], strict=True)
        )
        gates = old.new_full((len(old), *own), self.opening).requires_grad_()
        self.leaves.append((self, targets, gates))
        return old + gates * (self.inner.change(old, targets, firing).to(old) - old)

    def check(self, queries: Queries) -> None:
        self.inner.check(queries)

    @property
    def needs_whole_batch(self) -> bool:
        return self.inner.needs_whole_batch

    @property
    def reads(self) -> tuple[Point, ...]:
        return self.inner.reads

    @property
    def donation(self) -> Donation | None:
        return self.inner.donation

    def idle(self, rows: Rows) -> Bool[Tensor, "row column"] | None:
        return self.inner.idle(rows)

    def only_through(self, rows: Rows) -> Int[Tensor, "row n"] | None:
        return self.inner.only_through(rows)
