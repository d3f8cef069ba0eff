"""Batches of queries, and pairs of them for interchange experiments."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.facts import Chain, Fact
from lmc_interp.data.search import first_where
from lmc_interp.data.words import quoted

if TYPE_CHECKING:
    from lmc_interp.data.graph import KnowledgeGraph

NO_ANSWER = -1
# Many tokenizers pad with a token that prompts hold too.
TEXT_PAD = -1

# What a query in text was made from; None for token ids.
Origin = str | Fact | Chain | None


@dataclass(frozen=True, eq=False)
class Queries:
    """Queries with their true answers. Indexing gives `Queries` again.

    Attributes:
        tokens: Padded on the left, so that column -1 is every query's answer position.
        kg: The graph that the tokens belong to; None for a model without one.
        tokenizer: The tokenizer that they belong to, if they are text.
        origins: The text, fact or chain of each, which knows its words and its answers.
    """

    tokens: Int[Tensor, "query pos"]
    kg: KnowledgeGraph | None = None
    tokenizer: Any = None
    origins: tuple[Origin, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Any) -> Queries:
        rows = rows.to(self.tokens.device) if isinstance(rows, Tensor) else rows
        chosen = self.like(torch.atleast_2d(self.tokens[rows]))
        if not self.origins or isinstance(rows, tuple):  # A part of a prompt is another text.
            return chosen
        numbers = torch.arange(len(self), device=self.tokens.device)[rows].view(-1).tolist()
        return replace(chosen, origins=tuple(self.origins[number] for number in numbers))

    def __iter__(self) -> Iterator[Queries]:
        return (self[row] for row in range(len(self)))

    def __add__(self, other: Queries) -> Queries:
        if self.kg != other.kg or self.tokenizer is not other.tokenizer:
            raise ValueError("These queries belong to different graphs and cannot be joined.")
        width = max(self.tokens.shape[1], other.tokens.shape[1])
        joined = self.like(torch.cat([self._widened(width), other._widened(width)]))
        if not self.origins and not other.origins:
            return joined
        first, second = (side.origins or (None,) * len(side) for side in (self, other))
        return replace(joined, origins=first + second)

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self[:3].text))
        return f"Queries({len(self):,}: {shown}{', ...' if len(self) > 3 else ''})"

    def like(self, tokens: Int[Tensor, "query pos"]) -> Queries:
        """Other tokens of the same vocabulary."""
        return Queries(tokens, self.kg, self.tokenizer)

    @cached_property
    def memo(self) -> dict[Hashable, Any]:
        """What has been worked out from their text, such as where a span lies."""
        return {}

    @property
    def have_answers(self) -> bool:
        """Whether a graph, or their own facts, say what is right."""
        are_facts = bool(self.origins) and all(isinstance(o, Fact | Chain) for o in self.origins)
        return are_facts or self.kg is not None

    def check(self, d_vocab: int, most_tokens: int | None) -> None:
        """Refuse tokens outside a model's vocabulary, and queries longer than its context."""
        if self.tokens.numel() == 0:
            raise ValueError("There are no queries to run.")
        require_in_vocabulary(self.tokens.where(self.is_token, 0), d_vocab)
        if most_tokens and (longest := int(self.lengths.max())) > most_tokens:
            raise ValueError(
                f"The query {self.longest} has {longest:,} tokens; the limit is {most_tokens:,}."
            )

    @property
    def longest(self) -> str:
        """The longest query, as an error names it."""
        return quoted(self[int(self.lengths.argmax())].text[0])

    @property
    def pad(self) -> int:
        """The id of padding."""
        return TEXT_PAD if self.kg is None else self.kg.vocab.pad

    @property
    def is_token(self) -> Bool[Tensor, "query pos"]:
        """False at padding."""
        return self.tokens != self.pad

    @property
    def lengths(self) -> Int[Tensor, " query"]:
        """The number of tokens in each query."""
        return self.is_token.sum(dim=1)

    @cached_property
    def shortest(self) -> int:
        """The number of tokens in the shortest query."""
        return int(self.lengths.min())

    @property
    def answers(self) -> Int[Tensor, " query"]:
        """The entity that the graph gives for each query, or -1 where it has no such path.

        Of a fact's several tails this is the first. A chain through such a fact has no answer.
        """
        if self.kg is None or self.tokens.shape[1] < 2:
            return torch.full((len(self),), NO_ANSWER)
        last = self.facts_used[:, -1]
        return self.kg.triples[last, 2].where(last >= 0, NO_ANSWER)

    @property
    def facts_used(self) -> Int[Tensor, "query hop"]:
        """The row in `kg.triples` of each hop's fact, the last hop last; -1 where there is none."""
        if self.kg is None:
            raise ValueError("Queries without a graph use no facts.")
        rows = torch.empty_like(self.tokens[:, 1:])
        reached, is_atomic = self.tokens[:, 0], self.lengths == 2
        for hop, column in enumerate(self.tokens.T[1:]):
            found = self.kg.find(reached, column)
            rows[:, hop] = found = found.where(is_atomic | self.kg.is_single[found], -1)
            tails = self.kg.triples[found, 2].where(found >= 0, NO_ANSWER)
            reached = torch.where(reached == self.kg.vocab.pad, column, tails)
        return rows

    @property
    def bridges(self) -> Int[Tensor, " query"]:
        """The entity that each 2-hop query passes through."""
        bridges = self.like(self.tokens[:, :-1]).answers
        if (row := first_where((self.lengths != 3) | (bridges < 0))) is not None:
            raise ValueError(f"{self[row].text[0]!r} is not a 2-hop query of the graph.")
        return bridges

    @property
    def text(self) -> list[str]:
        """Each query as space-separated names, or as its text."""
        pad = self.pad
        rows = [[token for token in row if token != pad] for row in self.tokens.tolist()]
        if self.tokenizer is not None:
            return self.tokenizer.batch_decode(rows)
        name = str if self.kg is None else self.kg.vocab.names.__getitem__
        return [" ".join(map(name, row)) for row in rows]

    def _widened(self, width: int) -> Int[Tensor, "query width"]:
        missing = width - self.tokens.shape[1]
        return torch.nn.functional.pad(self.tokens, (missing, 0), value=self.pad)


@dataclass(frozen=True, eq=False)
class Pairs:
    """Recipient and donor queries, matched row by row. `queries` makes them of prompts."""

    recipient: Queries
    donor: Queries

    def __post_init__(self) -> None:
        if not isinstance(self.recipient, Queries) or not isinstance(self.donor, Queries):
            raise TypeError("Both sides must be Queries, such as `li.queries(model, prompts)`.")
        if len(self.recipient) != len(self.donor):
            raise ValueError(
                f"There are {len(self.recipient)} recipients but {len(self.donor)} donors; "
                "each recipient needs one donor."
            )

    def __len__(self) -> int:
        return len(self.recipient)

    def __getitem__(self, rows: Any) -> Pairs:
        return Pairs(self.recipient[rows], self.donor[rows])


QueriesLike = Queries | str | Fact | Chain | Sequence[Any] | Tensor | Mapping[str, Any]


def token_tensor(source: QueriesLike, kg: KnowledgeGraph | None) -> Int[Tensor, "query pos"]:
    """The token ids of anything that stands for queries. A tensor keeps its padding."""
    if isinstance(source, Queries):
        if source.kg is not None and source.kg != kg:
            raise ValueError(
                "These queries were made for another graph. Take them from `model.kg`."
            )
        if source.tokenizer is not None:
            raise ValueError("These queries were made with another model's tokenizer.")
        return source.tokens
    if isinstance(source, Tensor):
        if source.is_floating_point() or source.dtype == torch.bool or source.ndim not in (1, 2):
            raise ValueError(
                "Tokens must be integers of shape [pos] or [batch, pos], "
                f"not {source.dtype} of shape {list(source.shape)}."
            )
        return torch.atleast_2d(source).long()
    if kg is None:
        raise ValueError("This model has no graph and so no names; pass a tensor of token ids.")
    listed: Any = [source] if isinstance(source, str | tuple) else source
    for query in listed if isinstance(listed, Sequence) else [source]:
        if not isinstance(query, str | tuple) or not all(isinstance(name, str) for name in query):
            raise TypeError(
                "Queries are a string, a tuple of names, a list of either, a token tensor or "
                f"Queries; got {query!r}. A fact's query is `fact.query`."
            )
    rows = [kg.vocab.encode(query) for query in listed]
    width = max(map(len, rows), default=0)
    padded = [[kg.vocab.pad] * (width - len(row)) + row for row in rows]
    return torch.tensor(padded, dtype=torch.long).view(len(rows), width)


def require_in_vocabulary(tokens: Int[Tensor, "*shape"], d_vocab: int) -> None:
    """Refuse ids that a model has no embedding for."""
    for token in map(int, tokens.aminmax()) if tokens.numel() else ():
        if not 0 <= token < d_vocab:
            raise ValueError(f"Token {token} is outside this model's 0..{d_vocab - 1}.")


def as_queries(source: QueriesLike, kg: KnowledgeGraph | None) -> Queries:
    """Anything that stands for queries, on the CPU and with the least padding, all on the left."""
    return padded_on_the_left(Queries(token_tensor(source, kg).cpu(), kg))


def padded_on_the_left(queries: Queries) -> Queries:
    """The queries with the least padding, all on the left. An empty one is an error."""
    if len(queries) == 0:
        raise ValueError("There are no queries to run.")
    is_token = queries.is_token
    lengths = is_token.sum(dim=1)
    if lengths.min() == 0:
        raise ValueError(f"Query {int(lengths.argmin())} is empty; it needs at least one token.")
    if queries.tokens.shape[1] == lengths.max() and (is_token[:, 1:] >= is_token[:, :-1]).all():
        return queries
    padding_first = is_token.byte().argsort(dim=1, stable=True)
    return replace(
        queries, tokens=queries.tokens.gather(1, padding_first)[:, -int(lengths.max()) :]
    )
