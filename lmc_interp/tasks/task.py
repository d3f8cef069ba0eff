"""What the engine asks of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.data.facts import Fact
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.queries import Queries, QueriesLike

Tokens = Int[Tensor, " query"]
Logits = Float[Tensor, "query d_vocab"]


class Task(ABC):
    """Turns what a user writes into a model's tokens, and logits into answers.

    Attributes:
        vocabulary: No queries, of the model's graph or tokenizer.
        knows_answers: Whether queries have true answers. If not, the model's own stand in.
    """

    vocabulary: Queries
    knows_answers: bool

    @property
    def graph(self) -> KnowledgeGraph:
        """The knowledge graph, for code that cannot do without one."""
        if self.vocabulary.kg is None:
            raise ValueError("This needs a model with a knowledge graph, and this one has none.")
        return self.vocabulary.kg

    @abstractmethod
    def queries(self, source: QueriesLike) -> Queries:
        """Queries that are known to fit the model, on the CPU and padded on the left."""

    @abstractmethod
    def is_token(self, tokens: Int[Tensor, "row pos"]) -> Bool[Tensor, "row pos"]:
        """False at the padding of token ids that came without a mask."""

    @abstractmethod
    def asking(self, facts: Sequence[Fact]) -> Queries:
        """The direct query of each fact."""

    @abstractmethod
    def subject_positions(self, queries: Queries, subject: str | Sequence[str] | None) -> range:
        """Where the queries name what they ask about. It must be the same in all."""

    def answer_positions(self, queries: Queries) -> Int[Tensor, " query"]:
        """Where each query's answer is read, counted from its end."""
        return queries.tokens.new_full((len(queries),), -1)

    @abstractmethod
    def tokens(self, names: Sequence[str], after: Queries) -> Tokens:
        """The one token that each name is, as the answer to its query."""

    def new_tails(self, names: Sequence[str], after: Queries) -> Tokens:
        """`tokens`, for answers that an edit is to give these queries."""
        return self.tokens(names, after)

    def predictions(self, queries: Queries, logits: Logits) -> Tokens:
        """The model's answer to each query."""
        return logits.max(dim=1).indices

    @abstractmethod
    def true_answers(self, queries: Queries) -> Tokens:
        """The right answer to each query, on the CPU. A query that has none is an error."""

    def likeliest(self, queries: Queries, logits: Logits, true_answers: Tokens) -> Tokens:
        """The true answers, with the model's favourite where a query has several."""
        return true_answers.to(logits.device)


def no_true_answer(query: Queries) -> ValueError:
    """The error for a query whose answer is needed and unknown."""
    return ValueError(f"No graph gives an answer to {query.text[0]!r}, so name the token to score.")
