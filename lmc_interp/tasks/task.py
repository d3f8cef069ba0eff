"""What the engine asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.data.answers import Answers
from lmc_interp.data.facts import Fact
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.data.words import quoted

Tokens = Int[Tensor, " query"]
Logits = Float[Tensor, "query d_vocab"]
# For each query, the ways to write its answer.
Names = Sequence[Sequence[str]]


class Task(ABC):
    """Turns what a user writes into a model's tokens, and logits into answers.

    Attributes:
        vocabulary: No queries, of the model's graph or tokenizer.
        stop_tokens: Those that end what the model writes.
    """

    vocabulary: Queries
    stop_tokens: Sequence[int] = ()

    @property
    def graph(self) -> KnowledgeGraph:
        """The knowledge graph, for code that cannot do without one."""
        if self.vocabulary.kg is None:
            raise ValueError("This needs a model with a knowledge graph, and this one has none.")
        return self.vocabulary.kg

    @abstractmethod
    def queries(self, source: QueriesLike) -> Queries:
        """Queries that are known to fit the model, on the CPU and padded on the left."""

    def is_token(self, tokens: Int[Tensor, "row pos"]) -> Bool[Tensor, "row pos"]:
        """False at the padding of token ids that came without a mask. Only a graph's have any."""
        return torch.ones_like(tokens, dtype=torch.bool)

    def answer_positions(self, queries: Queries) -> Int[Tensor, " query"]:
        """Where each query's answer is read, counted from its end."""
        return queries.tokens.new_full((len(queries),), -1)

    @abstractmethod
    def answers(self, names: Names, after: Queries) -> Answers:
        """The tokens of each name, as the answer to its query."""

    def new_tails(self, names: Names, after: Queries) -> Answers:
        """The answers that an edit is to give these queries."""
        return self.answers(names, after)

    def predictions(self, queries: Queries, logits: Logits) -> Tokens:
        """The token with which the model starts its answer to each query."""
        return logits.max(dim=1).indices

    @abstractmethod
    def true_answers(self, queries: Queries) -> Answers:
        """The right answers to each query. A query that has none is an error."""

    @abstractmethod
    def bridges(self, chains: Queries) -> Answers:
        """The result of each 2-hop query's first hop."""

    @abstractmethod
    def second_facts(self, chains: Queries) -> list[Fact]:
        """The fact of each 2-hop query's second hop."""


def no_true_answer(query: Queries) -> ValueError:
    """The error for a query whose answer is needed and unknown."""
    return ValueError(
        f"No graph gives an answer to {quoted(query.text[0])}, and it is no `Fact`, so name the "
        "token to score."
    )
