"""Gradients of a metric with respect to activations."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import overload

import torch
from torch import Tensor

from lmc_interp.data.queries import QueriesLike
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.action import Action, Firing, Targets
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.measuring import Measuring, MetricLike, single_metric
from lmc_interp.engine.place import Activations, Place
from lmc_interp.engine.result import assemble
from lmc_interp.engine.run import Sites, all_places, places_by_site
from lmc_interp.engine.variant import Variant
from lmc_interp.sites import Site, as_site

# Each tensor that an action has put into the running pass for the sake of its gradient.
Leaves = list[tuple[Action, Targets, Tensor]]


@overload
def gradients(
    model: Model,
    queries: QueriesLike,
    sites: Site | str,
    *changes: Intervention,
    metric: MetricLike,
) -> Tensor: ...
@overload
def gradients(
    model: Model,
    queries: QueriesLike,
    sites: list[Site] | list[str] | list[Site | str],
    *changes: Intervention,
    metric: MetricLike,
) -> list[Tensor]: ...
def gradients(
    model: Model, queries: QueriesLike, sites: Sites, *changes: Intervention, metric: MetricLike
) -> Tensor | list[Tensor]:
    """Record how each query's metric changes with the activations at a site, or at several.

    Args:
        model: Left as it was, its parameters' gradients included.
        queries: As for `run`.
        sites: They are taken after the interventions have acted, as a recording is.
        changes: Any interventions to act meanwhile.
        metric: One that has a gradient, such as `logit_diff` or `log_probability`.

    Returns:
        A tensor shaped like the site's recording, or a list of them for a list of sites.
    """
    view = view_of(model)
    checked, by_site = view.task.queries(queries), places_by_site(view, sites)
    leaves: Leaves = []
    taps = [Tap(place, leaves) for place in all_places(by_site)]
    acting, width = Variant.bind(view, changes), checked.tokens.shape[1]
    variant = Variant(acting.interventions, acting.actions + taps, acting.weight_changes)
    take, totals = Measuring(view, checked, [single_metric(metric)]), {}
    for place in all_places(by_site):
        place.check(checked)
        require_real_numbers(place)
        shape = [size or width for size in place.feature_shape]
        n_columns = max(1, int(place.n_positions(checked).max()))
        totals[place] = torch.zeros(
            1, len(checked), n_columns, *shape, dtype=view.dtype, device=view.device
        )
    for action, targets, gradient in backpropagated(view, take, variant, leaves):
        place, total = action.place, totals[action.place][0]
        columns = targets.column + total.shape[1] - place.positions(targets.rows).shape[1]
        total = total[..., -gradient.shape[-1] :]  # A pass may have fewer keys.
        total.index_put_((targets.query, columns), gradient.to(total), accumulate=True)
    found = {site: assemble(places, totals)[0] for site, places in by_site.items()}
    return (
        found[as_site(sites)]
        if isinstance(sites, Site | str)
        else [found[as_site(s)] for s in sites]
    )


def backpropagated(
    view: View, take: Measuring, variant: Variant, leaves: Leaves, values: Tensor | None = None
) -> Iterator[tuple[Action, Targets, Tensor]]:
    """Run a variant, and give each leaf of its actions as the gradient of the one metric.

    Args:
        values: Is filled with each query's metric.
    """
    pieces = take.pieces(
        [variant], 1, gradients=True, keeps_queries_together=not take.goes_by_parts
    )
    while True:
        with torch.inference_mode(False), torch.enable_grad():
            if (piece := next(pieces, None)) is None:
                return
            [[measured]], found = take.of_piece(piece), leaves.copy()
            total = measured.sum()
            leaves.clear()
            if found and not total.requires_grad:
                raise ValueError(
                    "This metric has no gradient. Use `logit_diff`, `log_probability` or "
                    "`probability`, or a smooth function of `result.answer_logits`."
                )
            tensors = [leaf for _, _, leaf in found]
            slopes = torch.autograd.grad(total, tensors, materialize_grads=True) if found else ()
        if values is not None:
            values[piece.rows.index] = measured.detach()
        for (action, targets, _), slope in zip(found, slopes, strict=True):
            yield action, targets, slope


def require_real_numbers(place: Place) -> None:
    """Refuse a place that holds indices."""
    if place.point.name.endswith("expert_ids"):
        raise ValueError("Expert ids have no gradient. Use 'router', 'expert' or 'expert_weights'.")


@dataclass(frozen=True, eq=False)
class Tap(Action):
    """Adds zeros, whose gradient is that of the activation."""

    leaves: Leaves

    def change(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        zeros = torch.zeros_like(old, requires_grad=True)
        self.leaves.append((self, targets, zeros))
        return old + zeros
