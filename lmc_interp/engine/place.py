"""A site at one hook point, and how to read and write just the part that it selects."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.data.spans import Span
from lmc_interp.descriptions.description import Point
from lmc_interp.devices import sent
from lmc_interp.engine.rows import Rows
from lmc_interp.errors import require_one_each, unknown
from lmc_interp.sites import PerQuery, Site

Activations = Shaped[Tensor, "token *features"]


def index_tensor(index: int | tuple[int, ...] | PerQuery) -> Int[Tensor, "#query selected"]:
    """Any kind of index as a table with one row, or one row per query."""
    return index.values[:, None] if isinstance(index, PerQuery) else torch.tensor(index).view(1, -1)


def lookup(table: Shaped[Tensor, "#query *rest"], queries: Int[Tensor, " n"]) -> Tensor:
    """Each query's row of a table that has one row for all or one row each."""
    return table.expand(len(queries), *table.shape[1:]) if len(table) == 1 else table[queries]


@dataclass(frozen=True, eq=False)
class Place:
    """One of the hook points that a site covers.

    Attributes:
        queries: If set, only these queries have the site at this hook point.
        expert_ids: If the site selects the top-k slots that hold certain experts, wherever those
            are: the point that says which expert is in each slot.
        covers_answers: Whether it goes on past the query, over the tokens of an answer.
        is_read_first: Whether it is recorded before the actions at its point, and not after.
    """

    site: Site
    point: Point
    queries: Bool[Tensor, " query"] | None = None
    expert_ids: Point | None = None
    covers_answers: bool = False
    is_read_first: bool = False

    @property
    def axes(self) -> Mapping[str, int]:
        """The name and size of each axis that follows batch and position."""
        return self.point.axes

    @property
    def with_answers(self) -> Place:
        """The place, going on over the tokens of an answer unless its site gives positions."""
        return replace(self, covers_answers=self.site.pos is None)

    @property
    def feature_shape(self) -> list[int]:
        """The size of each axis of its selection."""
        given = {
            axis: index_tensor(self.site.indices[axis])
            for axis in self.axes
            if axis in self.site.indices
        }
        return [given[axis].shape[1] if axis in given else n for axis, n in self.axes.items()]

    def check(self, queries: Queries) -> None:
        """Refuse queries that lack a selected position, or that per-query indices do not fit."""
        for axis, index in self.site.indices.items():
            if isinstance(index, PerQuery):
                require_one_each(len(index.values), f"values for {axis}", len(queries))
        pos = self.site.indices.get("pos")
        if isinstance(pos, Span):
            pos.table(queries)
            return
        if isinstance(pos, PerQuery):
            limits = zip(pos.values.tolist(), queries.lengths.tolist(), strict=True)
        elif pos is not None:
            listed = (pos,) if isinstance(pos, int) else pos
            limits = zip(listed, [queries.shortest] * len(listed), strict=True)
        else:
            return
        for position, length in limits:
            if not -length <= position < length:
                raise unknown(f"position in a query of {length} tokens:", position, range(length))

    @property
    def is_per_query(self) -> bool:
        """Whether queries of one length may differ in what is selected."""
        return any(isinstance(index, PerQuery | Span) for index in self.site.indices.values())

    def n_positions(self, queries: Queries) -> Int[Tensor, " query"]:
        """How many positions it selects in each query."""
        pos = self.site.indices.get("pos")
        if isinstance(pos, Span):
            return (pos.table(queries) >= 0).sum(dim=1)
        if pos is None:
            return queries.lengths.cpu()
        return torch.full((len(queries),), index_tensor(pos).shape[1])

    @property
    def indexed_axis(self) -> str | None:
        """The feature axis that the site narrows to fixed indices. No hook point has two."""
        return next((axis for axis in self.axes if axis in self.site.indices), None)

    def positions(self, rows: Rows) -> Int[Tensor, "row column"]:
        """The selected positions of each query; negative where a column has none."""
        pos = self.site.indices.get("pos")
        if pos is None:
            positions = rows.all_positions if self.covers_answers else rows.positions
        elif pos in rows.memo:
            positions = rows.memo[pos]
        elif isinstance(pos, Span):
            positions = rows.memo[pos] = lookup(pos.table(rows.source), rows.index)
        else:
            positions = lookup(index_tensor(pos), rows.index) % rows.lengths[:, None]
            rows.memo[pos] = positions
        if self.queries is None:
            return positions
        return positions.where(lookup(self.queries, rows.index)[:, None], -1)

    def experts(self, queries: Int[Tensor, " n"]) -> Int[Tensor, "n selected"]:
        """The selected experts of each query."""
        return lookup(index_tensor(self.site.indices["expert"]), queries)

    def take(self, activations: Activations, queries: Int[Tensor, " token"]) -> Activations:
        """The selected features. No axis is dropped."""
        if self.indexed_axis is None:
            return activations
        dim, index = self._feature_index(activations, queries)
        if index.ndim == 1:
            return activations.index_select(dim, index)
        return activations.gather(dim, index)

    def put(
        self, activations: Activations, selected: Activations, queries: Int[Tensor, " token"]
    ) -> Activations:
        """The activations with their selected features replaced."""
        if self.indexed_axis is None:
            return selected.expand_as(activations)
        dim, index = self._feature_index(activations, queries)
        if index.ndim > 1:
            return activations.scatter(dim, index, selected.expand(index.shape))
        shape = (*activations.shape[:dim], len(index), *activations.shape[dim + 1 :])
        return activations.index_copy(dim, index, selected.expand(shape))

    def _feature_index(self, activations: Activations, queries: Tensor) -> tuple[int, Tensor]:
        """A list for all tokens or, if queries differ, an index shaped like the selection."""
        axis = str(self.indexed_axis)
        dim, table = 1 + list(self.axes).index(axis), index_tensor(self.site.indices[axis])
        if len(table) == 1:
            return dim, sent(table[0], activations.device)
        shape = (*activations.shape[:dim], 1, *activations.shape[dim + 1 :])
        index = sent(table[queries], activations.device)
        return dim, index.view(-1, *[1] * (activations.ndim - 1)).expand(shape)
