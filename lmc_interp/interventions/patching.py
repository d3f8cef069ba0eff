"""Patching: replacing the activation at a site."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens import ActivationCache

from lmc_interp.data.queries import Pairs, Queries, QueriesLike
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.action import Action, Firing, Targets
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.metrics import answer_tokens
from lmc_interp.engine.place import Activations, Place, lookup
from lmc_interp.engine.resolve import places_of
from lmc_interp.engine.rows import Rows
from lmc_interp.errors import require_one_each
from lmc_interp.interventions.directions import output_directions
from lmc_interp.interventions.sources import Mean, Noise, Table, from_cache, from_mean, from_tensor
from lmc_interp.sites import Site, as_site

Source = QueriesLike | ActivationCache | Mapping[str, Tensor] | Mean | Noise | float


def patch(
    site: Site | str, source: Source, *, hold: Float[Tensor, "*query n d_model"] | None = None
) -> Patch:
    """Replace the activation at a site.

    Args:
        site: Where.
        source: What goes there. Donor queries (`Queries`, strings or token ids), one for each
            recipient; a cache from `run_with_cache`; a number; a float tensor shaped like
            `result[site]` or like one token's features; `mean(queries)`; or `noise(std)`.
        hold: Directions whose span keeps the recipient's own value (Eq. 7), for all queries or
            for each. With `answer_directions` this is HOLDANS.
    """
    if isinstance(source, Pairs):
        raise TypeError("The source of a patch is `pairs.donor`, not the pairs.")
    source = source.clone() if isinstance(source, Tensor) else source
    return Patch(as_site(site), source, None if hold is None else _orthonormal(hold))


def ablate(site: Site | str) -> Patch:
    """Set a site to zero."""
    return patch(site, 0.0)


def answer_directions(model: Model, pairs: Pairs) -> Float[Tensor, "pair 2 d_model"]:
    """The raw output embeddings of each recipient's and donor's answer, for `patch(..., hold=)`.

    Without a graph, the answers are the model's own.
    """
    view = view_of(model)
    sides = [view.task.queries(side) for side in (pairs.recipient, pairs.donor)]
    answers = [answer_tokens(view, side, side) for side in sides]
    return torch.stack(
        [output_directions(view, *each) for each in zip(sides, answers, strict=True)], dim=1
    )


@dataclass(frozen=True, eq=False)
class Patch(Intervention):
    """Made by `patch`. A sweep can go over the site's fields and over "source"."""

    site: Site
    source: Source
    basis: Float[Tensor, "#query n d_model"] | None = field(default=None, repr=False)

    settings = ("source",)

    def __repr__(self) -> str:
        source = self.source
        if isinstance(source, Tensor | ActivationCache | Mapping | list):
            source = f"<{type(source).__name__}>"
        return f"patch({self.site}, {source}{'' if self.basis is None else ', hold=...'})"

    def actions(self, view: View) -> list[Action]:
        places, source, basis = places_of(view.description, self.site), self.source, self.basis
        if basis is not None and places[0].axes != {"d_model": basis.shape[-1]}:
            raise ValueError(
                f"`hold` needs a site whose vectors lie in the residual stream, with the "
                f"directions' {basis.shape[-1]} dimensions; {self.site} has {places[0].axes}."
            )
        if isinstance(source, Noise | Mean) and places[0].point.name.endswith("expert_ids"):
            raise ValueError("Expert ids take neither noise nor a mean; patch 'router' instead.")
        if isinstance(source, Noise):
            return [AddNoise(place, basis, source) for place in places]
        if isinstance(source, Mean):
            tables = [from_mean(view, source, place) for place in places]
        elif isinstance(source, ActivationCache | Mapping):
            tables = [from_cache(view, source, place) for place in places]
        elif isinstance(source, int | float | np.number) or (
            isinstance(source, Tensor) and _is_values(source, places)
        ):
            values = (
                source if isinstance(source, Tensor) else torch.tensor(source, dtype=torch.float64)
            )
            _check_expert_ids(values, places[0], view.description.n_experts)
            tables = from_tensor(values, places)
        else:
            # One object for all variants of a sweep, so that the donors run once per pass.
            _, donors = view.memo.get(id(source)) or (source, view.task.queries(source))
            view.memo[id(source)] = source, donors
            return [Donate(place, basis, donors) for place in places]
        return [Fill(place, basis, table) for place, table in zip(places, tables, strict=True)]


@dataclass(frozen=True, eq=False)
class Replace(Action):
    """New values, less any part of the change that lies in the span of `basis`."""

    basis: Float[Tensor, "#query n d_model"] | None

    def new_values(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        raise NotImplementedError

    def change(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        new = self.new_values(old, targets, firing).to(old)
        if self.basis is None:
            return new
        basis = lookup(self.basis, targets.query).to(old)
        held = einsum(old - new, basis, "token d, token n d -> token n")
        return new + einsum(held, basis, "token n, token n d -> token d")

    def check(self, queries: Queries) -> None:
        if self.basis is not None and len(self.basis) > 1:
            require_one_each(len(self.basis), "sets of directions to hold", len(queries))

    def alike(self, rows: Rows) -> Int[Tensor, " row"] | None:
        per_query = self.basis is not None and len(self.basis) > 1
        return rows.index if per_query else None


@dataclass(frozen=True, eq=False)
class Donate(Replace):
    """Each query gets what its donor has at the same place."""

    source: Queries

    @property
    def donors(self) -> Queries:
        return self.source

    def new_values(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        assert firing.donated is not None
        return firing.donated[targets.row, targets.column]

    def check(self, queries: Queries) -> None:
        super().check(queries)
        require_one_each(len(self.source), "donors", len(queries))
        self.place.check(self.source, int(self.source.lengths.min()))
        _check_lengths(self.place, self.source, queries)

    def alike(self, rows: Rows) -> Int[Tensor, " row"]:
        return rows.index

    def idle(self, rows: Rows) -> Bool[Tensor, "row column"] | None:
        if self.source not in rows.memo:
            rows.memo[self.source] = _common_prefix(rows, Rows.of(self.source, rows.index))
        return self.place.positions(rows) < rows.memo[self.source][:, None]


@dataclass(frozen=True, eq=False)
class Fill(Replace):
    """Values that are known beforehand."""

    table: Table

    def new_values(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        values = self.table.values.to(old.device)
        chosen = values[targets.query % len(values), targets.column % values.shape[1]]
        if self.place.point.name.endswith("router_logits"):  # A softmax over infinities is NaN.
            return chosen.to(old).nan_to_num(nan=torch.nan)
        return chosen

    def check(self, queries: Queries) -> None:
        super().check(queries)
        table, width = self.table, queries.tokens.shape[1]
        if table.is_per_query:
            require_one_each(len(table.values), "sets of values", len(queries))
        if table.origin is not None:
            _check_lengths(self.place, table.origin, queries)
        elif table.width is not None and (queries.lengths != table.width).any():
            raise ValueError(
                f"The cache does not say where its padding is, so the queries must all have its "
                f"{table.width} tokens. Give the donors themselves as the source."
            )
        elif self.place.site.pos is None and table.values.shape[1] not in (1, width):
            raise ValueError(f"The values have {table.values.shape[1]} positions, not {width}.")

    @property
    def needs_positions(self) -> bool:
        return self.place.site.pos is not None or self.table.values.shape[1] > 1

    def alike(self, rows: Rows) -> Int[Tensor, " row"] | None:
        return rows.index if self.table.is_per_query else super().alike(rows)


@dataclass(frozen=True, eq=False)
class AddNoise(Replace):
    """Noise that depends only on the seed, the hook point, the query and the position."""

    noise: Noise

    def new_values(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        rows = targets.rows
        queries, lengths = rows.by_position.tolist(), rows.lengths.tolist()
        positions = targets.position(self.place).tolist()
        drawn, generator = torch.empty(old.shape), torch.Generator()
        for values, row, position in zip(drawn, targets.row.tolist(), positions, strict=True):
            key = (self.noise.seed, self.place.point.name, position, queries[row][: lengths[row]])
            values.normal_(generator=generator.manual_seed(zlib.crc32(repr(key).encode())))
        return old + self.noise.std * drawn.to(old)

    def alike(self, rows: Rows) -> Int[Tensor, " row"]:
        return rows.index


def _common_prefix(rows: Rows, donors: Rows) -> Int[Tensor, " row"]:
    """How many first tokens a query and its donor share; 0 unless their positions line up."""
    if donors.width != rows.width:
        return torch.zeros_like(rows.index)
    shared = (donors.by_position == rows.by_position).cumprod(dim=1).sum(dim=1)
    return shared.where(donors.lengths == rows.lengths, 0)


def _is_values(source: Tensor, places: list[Place]) -> bool:
    """An integer tensor is donors' tokens, except where the activations are integers too."""
    return (
        source.is_floating_point()
        or source.ndim == 0
        or places[0].point.name.endswith("expert_ids")
    )


def _check_expert_ids(values: Tensor, place: Place, n_experts: int) -> None:
    if (
        place.point.name.endswith("expert_ids")
        and not torch.isin(values, torch.arange(n_experts).to(values)).all()
    ):
        raise ValueError(f"Expert ids must be whole numbers from 0 to {n_experts - 1}.")


def _check_lengths(place: Place, origin: Queries, queries: Queries) -> None:
    if (place.site.pos is None or "key" in place.axes) and (
        origin.lengths != queries.lengths
    ).any():
        raise ValueError(
            f"The source's queries differ in length from the recipients, so their positions do "
            f"not line up at {place.site}. Give the site a `pos`, or use equal lengths."
        )


def _orthonormal(directions: Float[Tensor, "*query n d"]) -> Float[Tensor, "#query n d"]:
    """A basis of each query's span, with zero rows where directions depend on each other."""
    if not isinstance(directions, Tensor) or not 1 <= directions.ndim <= 3:
        raise ValueError("`hold` takes a tensor: [d_model], [n, d_model] or [query, n, d_model].")
    stacked = directions.detach().double()[(None,) * (3 - directions.ndim)]
    _, sizes, basis = torch.linalg.svd(stacked, full_matrices=False)
    return basis * (sizes > 1e-5 * sizes[:, :1])[..., None]
