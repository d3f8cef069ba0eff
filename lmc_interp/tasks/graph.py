"""Queries about a knowledge graph, which knows their answers."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.facts import Fact
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.queries import Queries, QueriesLike, as_queries
from lmc_interp.data.search import first_where, matching
from lmc_interp.tasks.task import Logits, Task, Tokens, no_true_answer


class GraphTask(Task):
    """A query is an entity and then relations, each one token."""

    knows_answers = True

    def __init__(self, kg: KnowledgeGraph, most_tokens: int) -> None:
        self.kg, self.most_tokens = kg, most_tokens
        self.vocabulary = Queries(torch.empty(0, 0), kg)

    def queries(self, source: QueriesLike) -> Queries:
        queries = as_queries(source, self.kg)
        queries.check(len(self.kg.vocab), self.most_tokens)
        return queries

    def is_token(self, tokens: Int[Tensor, "row pos"]) -> Bool[Tensor, "row pos"]:
        return tokens != self.kg.vocab.pad

    def asking(self, facts: Sequence[Fact]) -> Queries:
        return Queries(self.kg.triples[self.kg.rows_of(facts), :2], self.kg)

    def subject_positions(self, queries: Queries, subject: str | Sequence[str] | None) -> range:
        if subject is not None:
            raise ValueError("`subject` is for text prompts. Use `corrupt` to choose positions.")
        return range(1)

    def tokens(self, names: Sequence[str], after: Queries) -> Tokens:
        return torch.tensor([self.kg.vocab.token(name) for name in names])

    def new_tails(self, names: Sequence[str], after: Queries) -> Tokens:
        tails = torch.tensor([self.kg.vocab.entity(name) for name in names])
        if (row := first_where(self.kg.find_single(*after.tokens.T) < 0)) is not None:
            raise ValueError(
                f"{after[row].text[0]!r} has several tails, so no one of them can be edited. "
                "`sample_edits` draws single-valued facts."
            )
        return tails

    def predictions(self, queries: Queries, logits: Logits) -> Tokens:
        """The top token, among entities for compositions and among all for atomic queries."""
        n_entities = self.kg.vocab.n_entities
        best, entity = logits[:, :n_entities].max(dim=1)
        rival, other = logits[:, n_entities:].max(dim=1)
        is_atomic = queries.lengths.to(logits.device) <= 2
        return torch.where(is_atomic & (rival > best), other + n_entities, entity)

    def true_answers(self, queries: Queries) -> Tokens:
        answers = queries.like(queries.tokens.cpu()).answers
        if (row := first_where(answers < 0)) is not None:
            raise no_true_answer(queries[row])
        return answers

    def likeliest(self, queries: Queries, logits: Logits, true_answers: Tokens) -> Tokens:
        if not self.kg.has_several_tails:
            return true_answers.to(logits.device)
        first = queries.like(queries.tokens.cpu()).facts_used[:, -1]
        query, rows = matching(first, self.kg.first_rows)
        query, tails = query.to(logits.device), self.kg.triples[rows, 2].to(logits.device)
        right = torch.full_like(logits, -torch.inf).index_put_((query, tails), logits[query, tails])
        return right.max(dim=1).indices
