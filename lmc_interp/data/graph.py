"""A knowledge graph and its splits."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import cached_property

import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.chains import pairs_within
from lmc_interp.data.facts import Fact, listed_facts
from lmc_interp.data.queries import NO_ANSWER, Pairs, Queries, QueriesLike, as_queries
from lmc_interp.data.search import position_in
from lmc_interp.data.tabular import Tabular
from lmc_interp.data.vocabulary import Vocabulary
from lmc_interp.errors import require_count, unknown

CHAIN_SPLITS = ("train", "id", "ood")


class KnowledgeGraph(Tabular):
    """Facts, and chains of them split for training and testing.

    Make one with `generate_graph` or a `from_` method, or take a model's own from `model.kg`. A
    head and relation may have several tails, all of them right; chains use no such fact.

    Attributes:
        triples: Token ids of head, relation and tail, sorted.
        is_ood: Which facts appear in training only as atomic facts.
        is_single: Which facts are the only one of their head and relation.
        chains: The 2-hop queries of "train", "id" (held out) and "ood", and any longer ones.
        splits: The names that `split` takes.
    """

    def __init__(
        self,
        vocab: Vocabulary,
        triples: Int[Tensor, "fact 3"],
        is_ood: Bool[Tensor, " fact"],
        chains: Mapping[str, Int[Tensor, "_chain _pos"]],
    ) -> None:
        self.vocab = vocab
        by_tail = triples[:, 2].argsort(stable=True)
        self._keys, order = (triples[:, 0] * len(vocab) + triples[:, 1])[by_tail].sort(stable=True)
        self.triples, self.is_ood = triples[by_tail[order]], is_ood[by_tail[order]]
        counts = self._keys.unique_consecutive(return_counts=True)[1]
        self.is_single = (counts == 1).repeat_interleave(counts)
        self.has_several_tails = len(counts) < len(triples)
        self.hops = max(tokens.shape[1] for tokens in chains.values()) - 1
        names = [split_name(name, n) for n in range(2, self.hops + 1) for name in CHAIN_SPLITS]
        self.chains = {name: chains[name] for name in names}
        self.splits = ("atomic", *names)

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
            f"relations, {len(self.triples):,} facts; chains: {sizes})"
        )

    def _repr_html_(self) -> str:
        return self.summary.to_frame("knowledge graph").to_html()

    @property
    def phi(self) -> float:
        """Training compositions of two hops per single-valued ID fact."""
        return len(self.chains["train"]) / max(int((self.is_single & ~self.is_ood).sum()), 1)

    @cached_property
    def summary(self) -> pd.Series:
        """Its counts, its φ, the φ that all its ID chains would give, and each split's size."""
        is_id = (self.is_single & ~self.is_ood).numpy()
        available = pairs_within(self.triples.numpy(), is_id).total / max(int(is_id.sum()), 1)
        counts = {
            "entities": self.vocab.n_entities,
            "relations": len(self.vocab.relations),
            "facts": len(self.triples),
            "single-valued facts": int(self.is_single.sum()),
            "pairs with several tails": len(self._keys[~self.is_single].unique_consecutive()),
            "OOD facts": int(self.is_ood.sum()),
            "φ": round(self.phi, 2),
            "φ available": round(available, 2),
        }
        sizes = {f"{name} queries": len(tokens) for name, tokens in self.chains.items()}
        return pd.Series(counts | sizes, dtype=object)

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
        """One query per fact for "atomic"; else the chains of "train", "id", "ood", "ood-3"..."""
        if name not in self.splits:
            raise unknown("split", name, self.splits)
        tokens = self.triples[:, :2] if name == "atomic" else self.chains[name]
        return Queries(tokens.clone(), self)

    def queries(self, source: QueriesLike) -> Queries:
        """`Queries` from a string, a list of strings or a token tensor."""
        return as_queries(source, self)

    def find(self, heads: Int[Tensor, "*b"], relations: Int[Tensor, "*b"]) -> Int[Tensor, "*b"]:
        """The first row in `triples` of each head and relation, or -1 where there is none."""
        return position_in(self._keys, heads * len(self.vocab) + relations)

    def find_single(
        self, heads: Int[Tensor, "*b"], relations: Int[Tensor, "*b"]
    ) -> Int[Tensor, "*b"]:
        """`find`, with -1 also where there are several tails."""
        rows = self.find(heads, relations)
        return rows.where(self.is_single[rows], -1)

    def follow(self, heads: Int[Tensor, "*b"], relations: Int[Tensor, "*b"]) -> Int[Tensor, "*b"]:
        """The first tail of each head and relation, or -1 where there is none."""
        rows = self.find(heads, relations)
        return self.triples[rows, 2].where(rows >= 0, NO_ANSWER)

    def find_fact(self, first_rows: Int[Tensor, "*b"], tails: Int[Tensor, "*b"]) -> Tensor:
        """The row with the head and relation of each of `find`'s rows and this tail, or -1."""
        return position_in(self._fact_keys, first_rows * len(self.vocab) + tails)

    @cached_property
    def first_rows(self) -> Int[Tensor, " fact"]:
        """For each fact, the first row with its head and relation."""
        return torch.searchsorted(self._keys, self._keys)

    @cached_property
    def _fact_keys(self) -> Int[Tensor, " fact"]:
        return self.first_rows * len(self.vocab) + self.triples[:, 2]

    def split_of(self, chains: Int[Tensor, "chain pos"]) -> Int[Tensor, " chain"]:
        """Each chain's index in `CHAIN_SPLITS`, or -1 if it mixes ID and OOD facts.

        A chain of ID facts that was not trained on counts as held out, drawn for "id" or not.
        """
        is_ood = self.is_ood[Queries(chains, self).facts_used]
        trained = self._trained.get(chains.shape[1], chains.new_empty(0))
        held_out = position_in(trained, self._chain_keys(chains)) < 0
        return torch.where(is_ood.all(dim=1), 2, held_out.long().where(~is_ood.any(dim=1), -1))

    @cached_property
    def _trained(self) -> dict[int, Int[Tensor, " chain"]]:
        trained = [tokens for name, tokens in self.chains.items() if name.startswith("train")]
        return {tokens.shape[1]: self._chain_keys(tokens).sort().values for tokens in trained}

    def _chain_keys(self, chains: Int[Tensor, "chain pos"]) -> Int[Tensor, " chain"]:
        keys = self.find(chains[:, 0], chains[:, 1])
        for relations in chains.T[2:]:
            keys = keys * len(self.vocab.relations) + relations
        return keys

    def rows_of(self, facts: Fact | Iterable[Fact]) -> Int[Tensor, " fact"]:
        """The row in `triples` of each fact. A fact that the graph lacks is an error."""
        listed = listed_facts(facts)
        triples = [self.vocab.encode_fact(f.head, f.relation, f.tail) for f in listed]
        heads, relations, tails = torch.tensor(triples).T
        rows = self.find_fact(self.find(heads, relations), tails)
        for row in (rows < 0).nonzero()[:1, 0].tolist():
            known = int(self.follow(heads, relations)[row])
            instead = "no answer" if known < 0 else f"the answer {self.vocab.names[known]!r}"
            raise ValueError(
                f"'{listed[row]}' is not a fact of this graph: {listed[row].query!r} has {instead}."
            )
        return rows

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


def split_name(split: str, hops: int) -> str:
    """The name of "train", "id" or "ood" for chains of so many hops."""
    return split if hops == 2 else f"{split}-{hops}"
