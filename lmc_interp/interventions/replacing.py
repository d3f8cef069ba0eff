"""The actions of a patch: new values from donors, or from a table."""

from dataclasses import dataclass, field

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.data.search import first_where
from lmc_interp.data.spans import Span
from lmc_interp.data.words import quoted
from lmc_interp.devices import sent_like
from lmc_interp.engine.action import Action, Firing, Targets
from lmc_interp.engine.donation import Donation
from lmc_interp.engine.place import Activations, Place, lookup
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.variant import PLAIN
from lmc_interp.errors import require_one_each
from lmc_interp.interventions.sources import Table
from lmc_interp.sites import is_single

Basis = Float[Tensor, "#query n d_model"] | None


@dataclass(frozen=True, eq=False)
class Replace(Action):
    """New values, less any part of the change that lies in the span of `basis`.

    Attributes:
        added: If set, the values are multiplied by this and added to the old ones.
    """

    basis: Basis
    added: float | None = field(default=None, kw_only=True)

    def new_values(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        raise NotImplementedError

    def change(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        new = sent_like(self.new_values(old, targets, firing), old)
        if self.added is not None:
            return old + self.added * new
        if self.basis is None:
            return new
        basis = sent_like(lookup(self.basis, targets.query), old)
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
    """Each query gets what another run of it, or of its donor, has."""

    source: Donation

    @property
    def donation(self) -> Donation:
        return self.source

    def new_values(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        assert firing.donated is not None
        return targets.pick(self.place, firing.donated, targets.row)

    def check(self, queries: Queries) -> None:
        super().check(queries)
        donors = self.source.queries
        if donors is not None:
            require_one_each(len(donors), "donors", len(queries))
        self.source.check(queries)
        if donors is not None:
            _check_positions(self.place, queries, self.source.places[0], donors)

    def alike(self, rows: Rows) -> Int[Tensor, " row"]:
        return rows.index

    def idle(self, rows: Rows) -> Bool[Tensor, "row column"] | None:
        source, positions = self.source, self.place.positions(rows)
        is_plain = source.variant is PLAIN and source.places == (self.place,)
        if source.queries is None or self.added is not None or not is_plain:
            return None
        if source.queries not in rows.memo:
            donors = Rows.of(source.queries, rows.index)
            rows.memo[source.queries] = donors, _common_prefix(rows, donors)
        donors, shared = rows.memo[source.queries]
        idle = positions < shared[:, None]
        is_by_name = isinstance(self.place.site.pos, Span)
        return idle & (self.place.positions(donors) == positions) if is_by_name else idle


@dataclass(frozen=True, eq=False)
class Fill(Replace):
    """Values that are known beforehand."""

    table: Table

    @classmethod
    def of(cls, place: Place, basis: Basis, table: Table) -> Fill:
        """Values that are the same at every position serve for an answer's tokens too."""
        by_key = "key" in place.axes and table.values.shape[-1] > 1
        by_position = table.values.shape[1] > 1 or table.origin is not None or table.width
        return cls(place if by_key or by_position else place.with_answers, basis, table)

    def new_values(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        values = self.table.values
        chosen = targets.pick(self.place, values, targets.query % len(values))
        return chosen[..., -old.shape[-1] :] if "key" in self.place.axes else chosen

    def check(self, queries: Queries) -> None:
        super().check(queries)
        table, n_columns = self.table, self.table.values.shape[1]
        if table.is_per_query:
            require_one_each(len(table.values), "sets of values", len(queries))
        if table.origin is not None:
            _check_positions(self.place, queries, self.place, table.origin)
        elif table.width is not None and (queries.lengths != table.width).any():
            raise ValueError(
                f"The cache does not say where its padding is, so the queries must all have its "
                f"{table.width} tokens. Give the donors themselves as the source."
            )
        elif n_columns > 1 and n_columns != (most := int(self.place.n_positions(queries).max())):
            raise ValueError(f"The values have {n_columns} positions, not {most}.")

    @property
    def needs_positions(self) -> bool:
        return self.place.site.pos is not None or self.table.values.shape[1] > 1

    def alike(self, rows: Rows) -> Int[Tensor, " row"] | None:
        return rows.index if self.table.is_per_query else super().alike(rows)


def _common_prefix(rows: Rows, donors: Rows) -> Int[Tensor, " row"]:
    """How many first tokens a query and its donor share; 0 unless their positions line up."""
    width = min(rows.width, donors.width)
    same = donors.by_position[:, :width] == rows.by_position[:, :width]
    return same.cumprod(dim=1).sum(dim=1).where(donors.lengths == rows.lengths, 0)


def _check_positions(place: Place, queries: Queries, source: Place, donors: Queries) -> None:
    """A source has as many positions as the site, or is a single one, which goes to all."""
    differs = None
    if "key" in place.axes:
        differs = donors.lengths != queries.lengths
    is_fixed = isinstance(place.site.pos, tuple) and source.site.pos is place.site.pos
    if not is_single(source.site.pos) and not is_fixed:
        in_number = source.n_positions(donors) != place.n_positions(queries)
        differs = in_number if differs is None else differs | in_number
    if differs is not None and (row := first_where(differs)) is not None:
        raise ValueError(
            f"The source's queries differ in length from the recipients, so their positions do "
            f"not line up at {place.site}: {quoted(donors[row % len(donors)].text[0])} and "
            f"{quoted(queries[row].text[0])}. Give the site a single `pos`, or use equal lengths."
        )


@dataclass(frozen=True, eq=False)
class FillRouter(Fill):
    """A router's logits, where infinities force experts or bar them."""

    top_k: int

    def change(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        new = super().change(old, targets, firing)
        logits = self.place.put(targets.gather(firing.output), new, targets.query)
        limits = torch.finfo(logits.dtype)
        too_many = ((logits == limits.max).sum(dim=1) > self.top_k).any()
        none_left = (logits == limits.min).all(dim=1).any()
        firing.complaints.append(
            (f"A token has {self.top_k} experts, so no more can be forced.", too_many)
        )
        firing.complaints.append(
            ("The router is barred from every expert. Use `memory_off` instead.", none_left)
        )
        return new

    def new_values(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        # A softmax over infinities is NaN.
        return super().new_values(old, targets, firing).to(old.dtype).nan_to_num(nan=torch.nan)
