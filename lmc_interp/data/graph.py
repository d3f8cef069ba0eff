"""A knowledge graph and its splits."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.queries import NO_ANSWER, Pairs, Queries, QueriesLike, as_queries
from lmc_interp.data.vocabulary import Vocabulary
from lmc_interp.errors import require_count, unknown

CHAIN_SPLITS = ("train", "id", "ood")
SPLITS = ("atomic", *CHAIN_SPLITS)


@dataclass(frozen=True, slots=True)
class Fact:
    """One edge of a graph, by name."""

    head: str
    relation: str
    tail: str

    def __str__(self) -> str:
        return f"{self.head} {self.relation} {self.tail}"

    @property
    def query(self) -> str:
        """The atomic query that the tail answers."""
        return f"{self.head} {self.relation}"


class KnowledgeGraph:
    """Facts, and 2-hop chains of them split for training and testing.

    Make one with `generate_graph`, or take a model's own from `model.kg`.

    Attributes:
        triples: Token ids of head, relation and tail, sorted by head and then relation.
        is_ood: Which facts appear in training only as atomic facts.
        chains: The 2-hop queries of "train", "id" (held out) and "ood".
    """

    def __init__(
        self,
        vocab: Vocabulary,
        triples: Int[Tensor, "fact 3"],
        is_ood: Bool[Tensor, " fact"],
        chains: Mapping[str, Int[Tensor, "_chain 3"]],
    ) -> None:
        self.vocab = vocab
        self._keys, order = (triples[:, 0] * len(vocab) + triples[:, 1]).sort()
        self.triples = triples[order]
        self.is_ood = is_ood[order]
        self.chains = {name: chains[name] for name in CHAIN_SPLITS}

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, KnowledgeGraph) and self.fingerprint == other.fingerprint
        )

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(chains):,} {name}" for name, chains in self.chains.items())
        return (
            f"KnowledgeGraph({self.vocab.n_entities:,} entities, {len(self.vocab.relations):,} "
            f"relations, {len(self.triples):,} facts; 2-hop queries: {sizes})"
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the names, facts and splits."""
        sizes = [len(chains) for chains in self.chains.values()]
        digest = hashlib.sha256(json.dumps([self.vocab.names, sizes]).encode())
        for table in (self.triples, self.is_ood, *self.chains.values()):
            digest.update(table.numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def facts(self) -> tuple[Fact, ...]:
        """Every fact, in the order of `triples` and of `split("atomic")`."""
        return tuple(Fact(*self.vocab.decode(triple)) for triple in self.triples.tolist())

    def fact(self, row: int) -> Fact:
        """One of `facts`, without listing them all."""
        return Fact(*self.vocab.decode(self.triples[row].tolist()))

    def split(self, name: str) -> Queries:
        """The queries of "atomic", or the 2-hop queries of "train", "id" or "ood"."""
        if name not in SPLITS:
            raise unknown("split", name, SPLITS)
        tokens = self.triples[:, :2] if name == "atomic" else self.chains[name]
        return Queries(tokens.clone(), self)

    def queries(self, source: QueriesLike) -> Queries:
        """`Queries` from a string, a list of strings or a token tensor."""
        return as_queries(source, self)

    def find(self, heads: Int[Tensor, "*b"], relations: Int[Tensor, "*b"]) -> Int[Tensor, "*b"]:
        """The row in `triples` of each head and relation, or -1 where there is no such fact."""
        return _position_in(self._keys, heads * len(self.vocab) + relations)

    def follow(self, heads: Int[Tensor, "*b"], relations: Int[Tensor, "*b"]) -> Int[Tensor, "*b"]:
        """The tail of each head and relation, or -1 where there is no such fact."""
        rows = self.find(heads, relations)
        return self.triples[rows, 2].where(rows >= 0, NO_ANSWER)

    def split_of(self, chains: Int[Tensor, "chain 3"]) -> Int[Tensor, " chain"]:
        """Each 2-hop query's index in `CHAIN_SPLITS`, or -1 if it is in no split."""
        keys, splits = self._chain_index
        rows = _position_in(keys, self._chain_keys(chains))
        return splits[rows].where(rows >= 0, -1)

    @cached_property
    def _chain_index(self) -> tuple[Int[Tensor, " chain"], Int[Tensor, " chain"]]:
        sizes = torch.tensor([len(chains) for chains in self.chains.values()])
        keys, order = self._chain_keys(torch.cat(list(self.chains.values()))).sort()
        return keys, torch.repeat_interleave(sizes)[order]

    def _chain_keys(self, chains: Int[Tensor, "chain 3"]) -> Int[Tensor, " chain"]:
        return self.find(chains[:, 0], chains[:, 1]) * len(self.vocab) + chains[:, 2]

    def rows_of(self, facts: Fact | Iterable[Fact]) -> Int[Tensor, " fact"]:
        """The row in `triples` of each fact. A fact that the graph lacks is an error."""
        listed = [facts] if isinstance(facts, Fact | str) else list(facts)
        if not listed:
            raise ValueError("There are no facts; give at least one.")
        triples = []
        for fact in listed:
            if not isinstance(fact, Fact):
                raise TypeError(f"Expected a Fact, such as `kg.facts[0]`, not {fact!r}.")
            triples.append(self.vocab.encode((fact.head, fact.relation, fact.tail)))
        heads, relations, tails = torch.tensor(triples).T
        known_tails = self.follow(heads, relations)
        for row in (known_tails != tails).nonzero()[:1, 0].tolist():
            known = int(known_tails[row])
            instead = "no answer" if known < 0 else f"the answer {self.vocab.names[known]!r}"
            raise ValueError(
                f"'{listed[row]}' is not a fact of this graph: {listed[row].query!r} has {instead}."
            )
        return self.find(heads, relations)

    def bridge_pairs(self, n: int, *, split: str = "id", seed: int = 0) -> Pairs:
        """Random pairs of 2-hop queries with one second relation but other bridges and answers.

        No query is the recipient of two pairs.
        """
        require_count("n", n)
        if split not in CHAIN_SPLITS:
            raise unknown("2-hop split", split, CHAIN_SPLITS)
        generator = torch.Generator().manual_seed(seed)
        queries = self.split(split)
        second_relations, answers = queries.tokens[:, 2].contiguous(), queries.answers
        pairs = []
        for recipient in torch.randperm(len(queries), generator=generator).tolist():
            # With one second relation, another answer implies another bridge.
            fits = second_relations == second_relations[recipient]
            donors = (fits & (answers != answers[recipient])).nonzero()[:, 0]
            if len(donors):
                donor = donors[torch.randint(len(donors), (), generator=generator)]
                pairs.append((recipient, int(donor)))
            if len(pairs) == n:
                recipients, donors = torch.tensor(pairs).T
                return Pairs(queries[recipients], queries[donors])
        raise ValueError(f"Split {split!r} has only {len(pairs)} bridge pairs, not {n}.")


def _position_in(ordered: Int[Tensor, " n"], keys: Int[Tensor, "*b"]) -> Int[Tensor, "*b"]:
    rows = torch.searchsorted(ordered, keys.contiguous()).clamp(max=len(ordered) - 1)
    return rows.where(ordered[rows] == keys, -1)
