"""The share of a call's queries that one forward pass runs."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.queries import Queries


@dataclass(frozen=True, eq=False)
class Rows:
    """Some queries, perhaps each with the start of an answer behind it.

    They stay on the CPU, as does every index that is planned from them, so that a GPU is never
    waited for to learn which tokens to work on.

    Sites count positions within the query. Names that start with `all_` include the continuation.

    Attributes:
        source: All the call's queries.
        index: Where each stands among those, for looking up per-query values.
        continuation: The tokens that follow each query, padded on the right.
        is_trimmed: Whether they are only as wide as their longest, and not as `source`.
        is_generating: Whether only the last token's logits are wanted.
        n_cached: How many columns the model has run before, and has the keys and values of.
        memo: What the variants of a pass would otherwise each work out about these rows.
    """

    queries: Queries
    source: Queries
    index: Int[Tensor, " row"]
    continuation: Int[Tensor, "row token"]
    is_trimmed: bool = False
    is_generating: bool = False
    n_cached: int = 0
    memo: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, source: Queries, index: Int[Tensor, " row"], *, trimmed: bool = False) -> Rows:
        """These rows of the queries."""
        chosen = source[index]
        tokens = chosen.tokens[:, -int(chosen.lengths.max()) :] if trimmed else chosen.tokens
        queries = replace(chosen, tokens=tokens)
        return cls(queries, source, index, index.new_empty(len(index), 0), trimmed)

    def continued(self, continuation: Int[Tensor, "row token"], **options: Any) -> Rows:
        """The same queries with these tokens behind them."""
        return replace(self, continuation=continuation, memo={}, **options)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def width(self) -> int:
        """The number of columns that the queries take."""
        return self.queries.tokens.shape[1]

    @property
    def all_width(self) -> int:
        """The same with the continuations."""
        return self.width + self.continuation.shape[1]

    @cached_property
    def lengths(self) -> Int[Tensor, " row"]:
        """The length of each query."""
        return self.queries.lengths

    @cached_property
    def all_lengths(self) -> Int[Tensor, " row"]:
        """The length of each query with its continuation."""
        return self.lengths + (self.continuation != self.queries.pad).sum(dim=1)

    @cached_property
    def all_tokens(self) -> Int[Tensor, "row column"]:
        """The queries end in one column, and the continuations start in the next."""
        return torch.cat([self.queries.tokens, self.continuation], dim=1)

    @cached_property
    def all_positions(self) -> Int[Tensor, "row column"]:
        """The position of each of `all_tokens`; -1 at padding."""
        columns = torch.arange(self.all_width)
        positions = columns - self.width + self.lengths[:, None]
        return positions.where(self.all_tokens != self.queries.pad, -1)

    @cached_property
    def positions(self) -> Int[Tensor, "row column"]:
        """The position of each of `queries.tokens`; -1 at padding."""
        return self.all_positions[:, : self.width]

    @cached_property
    def columns(self) -> Int[Tensor, "row pos"]:
        """The column of `all_tokens` at which each position lies."""
        positions = torch.arange(self.all_width)
        return (positions + self.width - self.lengths[:, None]) % self.all_width

    @cached_property
    def by_position(self) -> Int[Tensor, "row pos"]:
        """`all_tokens` with all padding on the right, so that a column is a position."""
        return self.all_tokens.gather(1, self.columns)

    @cached_property
    def is_scored(self) -> Bool[Tensor, "row step"]:
        """Whose logits are wanted: the query's answer position, then each continuing token's."""
        is_token = F.pad(self.continuation != self.queries.pad, (1, 0), value=True)
        if self.is_generating:
            is_token[:, :-1] = False
        return is_token

    @cached_property
    def scored(self) -> tuple[Int[Tensor, " entry"], Int[Tensor, " entry"]]:
        """The row and the step of each of those. A pass's answers have an entry for each."""
        return self.is_scored.nonzero(as_tuple=True)  # type: ignore[return-value]

    def scored_in(self, chosen: Int[Tensor, " n"]) -> tuple[Int[Tensor, " m"], Int[Tensor, " m"]]:
        """For each scored token of a batch of these rows: its row there, and its entry."""
        batch_row, step = self.is_scored[chosen].nonzero(as_tuple=True)
        entries = self.is_scored.flatten().cumsum(dim=0).view_as(self.is_scored) - 1
        return batch_row, entries[chosen[batch_row], step]
