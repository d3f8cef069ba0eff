"""Queries about a knowledge graph, which knows their answers."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.answers import Answers
from lmc_interp.data.facts import Chain, Fact
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.queries import Queries, QueriesLike, as_queries
from lmc_interp.data.search import first_where, matching
from lmc_interp.devices import sent
from lmc_interp.tasks.task import Logits, Names, Task, Tokens, no_true_answer


class GraphTask(Task):
    """A query is an entity and then relations, each one token."""

    def __init__(self, kg: KnowledgeGraph, most_tokens: int) -> None:
        self.kg, self.most_tokens = kg, most_tokens
        self.vocabulary = Queries(torch.empty(0, 0), kg)

    def queries(self, source: QueriesLike) -> Queries:
        source = [source] if isinstance(source, Fact | Chain) else source
        if isinstance(source, Sequence) and any(isinstance(q, Fact | Chain) for q in source):
            source = self._by_name(source)
        queries = as_queries(source, self.kg)
        queries.check(len(self.kg.vocab), self.most_tokens)
        return queries

    def is_token(self, tokens: Int[Tensor, "row pos"]) -> Bool[Tensor, "row pos"]:
        return tokens != self.kg.vocab.pad

    def answers(self, names: Names, after: Queries) -> Answers:
        return Answers.of([[[self.kg.vocab.token(name)] for name in own] for own in names])

    def new_tails(self, names: Names, after: Queries) -> Answers:
        if any(len(own) > 1 for own in names):
            raise ValueError("A graph's entity has one name, so a new tail has no aliases.")
        tails = torch.tensor([self.kg.vocab.entity(name) for [name] in names])
        if (
            row := first_where(
                self.kg.find_single(*after.tokens.T) != self.kg.find(*after.tokens.T)
            )
        ) is not None:
            raise ValueError(
                f"{after[row].text[0]!r} has several tails, so no one of them can be edited. "
                "`sample_edits` draws single-valued facts."
            )
        return Answers.one_each(tails)

    def predictions(self, queries: Queries, logits: Logits) -> Tokens:
        """The top token, among entities for compositions and among all for atomic queries."""
        n_entities = self.kg.vocab.n_entities
        best, entity = logits[:, :n_entities].max(dim=1)
        rival, other = logits[:, n_entities:].max(dim=1)
        is_atomic = sent(queries.lengths <= 2, logits.device)
        return torch.where(is_atomic & (rival > best), other + n_entities, entity)

    def true_answers(self, queries: Queries) -> Answers:
        on_cpu = queries.like(queries.tokens.cpu())
        answers = on_cpu.answers
        if (row := first_where(answers < 0)) is not None:
            raise no_true_answer(queries[row])
        if not self.kg.has_several_tails:
            return Answers.one_each(answers)
        query, rows = matching(on_cpu.facts_used[:, -1], self.kg.first_rows)
        return Answers(self.kg.triples[rows, 2:], query.bincount())

    def bridges(self, chains: Queries) -> Answers:
        return Answers.one_each(chains.bridges)

    def second_facts(self, chains: Queries) -> list[Fact]:
        rows = self.kg.find(chains.bridges, chains.tokens[:, -1])
        if (row := first_where(rows < 0)) is not None:
            raise ValueError(f"The graph has no second hop for {chains[row].text[0]!r}.")
        return [self.kg.fact(row) for row in rows.tolist()]

    def _by_name(self, listed: Sequence[object]) -> list[object]:
        """Facts and chains as tuples of names. They must be the graph's."""
        named, facts = list(listed), []
        for row, query in enumerate(listed):
            if isinstance(query, Fact | Chain):
                hops = [query] if isinstance(query, Fact) else [query.first, query.second]
                named[row] = (hops[0].head, *(hop.relation for hop in hops))
                facts += hops
        self.kg.rows_of(facts)
        return named
