"""Answers as tokens. A query may have several right ones, each of any length."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Int
from torch import Tensor

NO_TOKEN = -1


@dataclass(frozen=True, eq=False)
class Answers:
    """The answers of all queries in one list, on the CPU. A query's main answer is its first.

    Attributes:
        tokens: Padded on the right.
        counts: How many belong to each query: a text's aliases, or a fact's several tails.
    """

    tokens: Int[Tensor, "answer token"]
    counts: Int[Tensor, " query"]

    @classmethod
    def one_each(cls, tokens: Int[Tensor, " query"]) -> Answers:
        """One answer of one token for each query."""
        return cls(tokens.to("cpu", torch.long)[:, None], torch.ones(len(tokens), dtype=torch.long))

    @classmethod
    def of(cls, listed: Sequence[Sequence[Sequence[int]]]) -> Answers:
        """From the tokens of each answer of each query."""
        tokens = padded_on_the_right([answer for own in listed for answer in own])
        return cls(tokens, torch.tensor([len(own) for own in listed]))

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, queries: Tensor) -> Answers:
        counts, numbers = self.counts[queries], self.numbers[queries]
        is_own = torch.arange(numbers.shape[1]) < counts[:, None]
        return Answers(self.tokens[numbers[is_own]], counts)

    @cached_property
    def _starts(self) -> Int[Tensor, " query"]:
        return self.counts.cumsum(dim=0) - self.counts

    @cached_property
    def most(self) -> int:
        """The largest number of answers that a query has."""
        return int(self.counts.max())

    @property
    def numbers(self) -> Int[Tensor, "query most"]:
        """`numbers_of` all queries."""
        return self.numbers_of(torch.arange(len(self)))

    def numbers_of(self, queries: Int[Tensor, " n"]) -> Int[Tensor, "n most"]:
        """Where the answers of some queries stand in the list. One with fewer repeats its last."""
        if self.most == 1:
            return queries[:, None]
        within = torch.arange(self.most).minimum(self.counts[queries, None] - 1)
        return self._starts[queries, None] + within

    @property
    def main(self) -> Answers:
        """Each query's main answer alone."""
        return Answers(self.tokens[self._starts], torch.ones_like(self.counts))

    @property
    def first_tokens(self) -> Int[Tensor, " query"]:
        """The first token of each query's main answer."""
        return self.tokens[self._starts, 0]

    def tolist(self) -> list[list[tuple[int, ...]]]:
        """The inverse of `of`."""
        answers = (tuple(t for t in answer if t != NO_TOKEN) for answer in self.tokens.tolist())
        return [[next(answers) for _ in range(count)] for count in self.counts.tolist()]


def padded_on_the_right(rows: Sequence[Sequence[int]]) -> Int[Tensor, "row token"]:
    """Lists of tokens as one tensor."""
    width = max(map(len, rows), default=0)
    padded = [[*row, *[NO_TOKEN] * (width - len(row))] for row in rows]
    return torch.tensor(padded, dtype=torch.long).view(len(rows), width)
