"""Patching: replacing the activation at a site, or adding to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import isfinite
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import ActivationCache

from lmc_interp.data.queries import Pairs, QueriesLike
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.action import Action
from lmc_interp.engine.answers import answers_to
from lmc_interp.engine.donation import Donation
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.place import Place
from lmc_interp.engine.resolve import places_of
from lmc_interp.engine.variant import PLAIN
from lmc_interp.interventions.directions import output_directions
from lmc_interp.interventions.noising import AddNoise, Noise
from lmc_interp.interventions.reading import Read, donor_queries
from lmc_interp.interventions.replacing import Basis, Donate, Fill, FillRouter, Replace
from lmc_interp.interventions.sources import Mean, Table, from_cache, from_mean, from_tensor
from lmc_interp.sites import AXES, FEATURE_AXES, Site, as_site

Source = QueriesLike | ActivationCache | Mapping[str, Tensor] | Read | Mean | Noise | float


def patch(
    site: Site | str, source: Source, *, hold: Float[Tensor, "*query n d_model"] | None = None
) -> Patch:
    """Replace the activation at a site.

    Args:
        site: Where.
        source: What goes there. Donor queries, one for each recipient; `read` of another site;
            a cache from `run_with_cache`; a number; a float tensor shaped like `result[site]` or
            like one token's features; `mean(queries)`; or `noise(std)`.
        hold: Directions whose span keeps the recipient's own value (Eq. 7), for all queries or
            for each. With `answer_directions` this is HOLDANS.

    Returns:
        An intervention.
    """
    if isinstance(source, Pairs):
        raise TypeError("The source of a patch is `pairs.donor`, not the pairs.")
    source = source.clone() if isinstance(source, Tensor) else source
    return Patch(as_site(site), source, None if hold is None else _orthonormal(hold))


def ablate(site: Site | str) -> Patch:
    """Set a site to zero.

    Returns:
        An intervention.
    """
    return patch(site, 0.0)


def add(site: Site | str, vector: Tensor | Read | Mean | float, scale: float = 1.0) -> Add:
    """Steer: add `scale` times a vector to the activation at a site.

    Args:
        site: Where. Without `pos` it is added to every token, generated ones too.
        vector: A tensor shaped like one token's features or like `result[site]`; or what `read`
            or `mean` gives.
        scale: A sweep can go over it.

    Returns:
        An intervention.
    """
    if isinstance(vector, Tensor | np.ndarray):
        vector = torch.as_tensor(vector)
        vector = vector.clone() if vector.is_floating_point() else vector.cpu().double()
    elif not isinstance(vector, Read | Mean | int | float):
        raise TypeError(f"`add` takes a tensor, a `read` or a `mean`, not {type(vector).__name__}.")
    return Add(as_site(site), vector, scale=scale)


def answer_directions(model: Model, pairs: Pairs) -> Float[Tensor, "pair 2 d_model"]:
    """Keep a patch from simply copying the answer, through `patch(..., hold=)`.

    Of a long answer it is the first token's. Queries that have no true answers get the model's.

    Returns:
        The raw output embeddings of each recipient's and donor's answer, as [pair, 2, d_model].
    """
    view = view_of(model)
    sides = [view.task.queries(side) for side in (pairs.recipient, pairs.donor)]
    directions = [output_directions(view, s, answers_to(view, s, s).first_tokens) for s in sides]
    return torch.stack(directions, dim=1)


@dataclass(frozen=True, eq=False)
class Patch(Intervention):
    """Made by `patch`. A sweep can go over the site's fields and over "source".

    With noise it can also go over "std" and "seed", and with a `read` over the fields of that
    site, as "source_layer" and so on.
    """

    site: Site
    source: Source
    basis: Float[Tensor, "#query n d_model"] | None = field(default=None, repr=False)

    settings: ClassVar[tuple[str, ...]] = ("source",)

    def __repr__(self) -> str:
        return f"patch({self.site}, {self._shown}{'' if self.basis is None else ', hold=...'})"

    @property
    def axes(self) -> tuple[str, ...]:
        return (*super().axes, *self._axes_of_source)

    @property
    def is_elementwise(self) -> bool:
        source = self.source
        if isinstance(source, Read):
            return self.basis is None and not source.site.indices.keys() & set(FEATURE_AXES)
        has_features = isinstance(source, Tensor) and source.is_floating_point() and source.ndim
        return self.basis is None and not has_features

    def at(self, **values: Any) -> Intervention:
        source: Any = self.source
        own = {name: values.pop(name) for name in self._axes_of_source if name in values}
        if own and isinstance(source, Read):
            indices = {name.removeprefix("source_"): value for name, value in own.items()}
            values["source"] = replace(source, site=source.site.at(**indices))
        elif own:
            values["source"] = replace(source, **own)
        return super().at(**values)

    def site_of_axis(self, axis: str) -> tuple[Site, str] | None:
        if isinstance(self.source, Read) and axis in self._axes_of_source:
            return self.source.site, axis.removeprefix("source_")
        return super().site_of_axis(axis)

    def actions(self, view: View) -> list[Action]:
        return list(self._replacements(view))

    def _replacements(self, view: View) -> Sequence[Replace]:
        places, source, basis = places_of(view.description, self.site), self.source, self.basis
        if basis is not None and places[0].axes != {"d_model": basis.shape[-1]}:
            raise ValueError(
                f"`hold` needs a site whose vectors lie in the residual stream, with the "
                f"directions' {basis.shape[-1]} dimensions; {self.site} has {places[0].axes}."
            )
        if isinstance(source, Noise | Mean) and _holds_ids(places[0]):
            raise ValueError("Expert ids take neither noise nor a mean; patch 'router' instead.")
        if isinstance(source, Noise):
            return [AddNoise.of(place, basis, source) for place in places]
        if (tables := self._tables(view, places)) is not None:
            return [_fill(view, p, basis, table) for p, table in zip(places, tables, strict=True)]
        if isinstance(source, Read):
            donations = source.donations(view, self.site, places)
        else:
            donors = donor_queries(view, source)
            donations = [Donation(view, donors, PLAIN, (place,)) for place in places]
        return [Donate(p, basis, each) for p, each in zip(places, donations, strict=True)]

    def _tables(self, view: View, places: list[Place]) -> list[Table] | None:
        """The values for each place, if they are known without running donors."""
        source = self.source
        if isinstance(source, Mean):
            return [from_mean(view, source, place) for place in places]
        is_cache = isinstance(source, Mapping) and not {"input_ids", "role"} & set(source)
        if is_cache or isinstance(source, ActivationCache):
            return [from_cache(view, source, place) for place in places]  # type: ignore[arg-type]
        if isinstance(source, int | float | np.number):
            source = torch.tensor(source, dtype=torch.float64)
        # An integer tensor is donors' tokens, except where the activations are integers too.
        if isinstance(source, Tensor) and (
            source.is_floating_point() or source.ndim == 0 or _holds_ids(places[0])
        ):
            _check_expert_ids(source, places[0], view.description.n_experts)
            return from_tensor(source, places)
        return None

    @property
    def _axes_of_source(self) -> tuple[str, ...]:
        if isinstance(self.source, Read):
            return tuple(f"source_{axis}" for axis in AXES)
        return ("std", "seed") if isinstance(self.source, Noise) else ()

    @property
    def _shown(self) -> str:
        is_long = isinstance(self.source, Tensor | ActivationCache | Mapping | list)
        return f"<{type(self.source).__name__}>" if is_long else str(self.source)


@dataclass(frozen=True, eq=False, repr=False)
class Add(Patch):
    """Made by `add`. A sweep can go over "scale" too."""

    scale: float = 1.0

    settings = ("source", "scale")

    def __post_init__(self) -> None:
        if not isinstance(self.scale, Real) or not isfinite(self.scale):
            raise ValueError(f"scale must be a finite number, not {self.scale!r}.")

    def __repr__(self) -> str:
        return f"add({self.site}, {self._shown}, scale={self.scale})"

    def actions(self, view: View) -> list[Action]:
        if _holds_ids(places_of(view.description, self.site)[0]):
            raise ValueError("Nothing can be added to expert ids; add to 'router' instead.")
        return [replace(action, added=self.scale) for action in self._replacements(view)]


def _fill(view: View, place: Place, basis: Basis, table: Table) -> Fill:
    fill, name = Fill.of(place, basis, table), place.point.name
    if not name.endswith("router_logits"):
        return fill
    ids = view.description.points.get(name.replace("router_logits", "expert_ids"))
    top_k = view.description.n_experts if ids is None else ids.axes["slot"]
    return FillRouter(fill.place, basis, table, top_k)


def _holds_ids(place: Place) -> bool:
    return place.point.name.endswith("expert_ids")


def _check_expert_ids(values: Tensor, place: Place, n_experts: int) -> None:
    if _holds_ids(place) and not torch.isin(values, torch.arange(n_experts).to(values)).all():
        raise ValueError(f"Expert ids must be whole numbers from 0 to {n_experts - 1}.")


def _orthonormal(directions: Float[Tensor, "*query n d"]) -> Float[Tensor, "#query n d"]:
    """A basis of each query's span, with zero rows where directions depend on each other."""
    if not isinstance(directions, Tensor) or not 1 <= directions.ndim <= 3:
        raise ValueError("`hold` takes a tensor: [d_model], [n, d_model] or [query, n, d_model].")
    stacked = directions.detach().cpu().double()[(None,) * (3 - directions.ndim)]
    _, sizes, basis = torch.linalg.svd(stacked, full_matrices=False)
    return basis * (sizes > 1e-5 * sizes[:, :1])[..., None]
