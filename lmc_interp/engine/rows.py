"""The share of a call's queries that one forward pass runs."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from lmc_interp.data.queries import Queries


@dataclass(frozen=True, eq=False)
class Rows:
    """Some queries on the model's device, as wide as all the queries that they come from.

    Attributes:
        index: Where each stands among all the queries, for looking up per-query values.
        memo: What the cells of a pass would otherwise each work out about these rows.
    """

    queries: Queries
    index: Int[Tensor, " row"]
    memo: dict[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, queries: Queries, index: Int[Tensor, " row"]) -> Rows:
        """These rows of the queries, on the device of `index`."""
        return cls(
            queries.like(queries.tokens.index_select(0, index.cpu()).to(index.device)), index
        )

    def __len__(self) -> int:
        return len(self.index)

    @property
    def width(self) -> int:
        """The length of the longest query."""
        return self.queries.tokens.shape[1]

    @cached_property
    def lengths(self) -> Int[Tensor, " row"]:
        """The length of each query."""
        return self.queries.lengths

    @cached_property
    def positions(self) -> Int[Tensor, "row pos"]:
        """The position of each column of `queries.tokens`; negative at padding."""
        return torch.arange(-self.width, 0, device=self.index.device) + self.lengths[:, None]

    @cached_property
    def by_position(self) -> Int[Tensor, "row pos"]:
        """The tokens with their padding on the right, so that a column is a position."""
        columns = torch.arange(self.width, device=self.index.device) - self.lengths[:, None]
        return self.queries.tokens.gather(1, columns % self.width)
