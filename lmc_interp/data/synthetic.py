"""The random graphs of Wang et al. (arXiv 2405.15071)."""

import numpy as np
import torch
from jaxtyping import Bool, Int

from lmc_interp.data.chains import Chains, Splitting, as_tokens, longer_chains
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.vocabulary import Vocabulary
from lmc_interp.errors import require_count

MOST_CHAINS = 100_000_000


def generate_graph(
    entities: int = 128,
    relations: int = 48,
    degree: int = 16,
    *,
    phi: float = 12.6,
    ood_fraction: float = 0.05,
    min_ood_queries: int = 200,
    hops: int = 2,
    seed: int = 0,
) -> KnowledgeGraph:
    """Draw random facts to train on. The paper's are `generate_graph(2000, 200, 20)`.

    Args:
        entities: The number of entities.
        relations: The number of relations.
        degree: How many relations each entity has, each with one random tail.
        phi: Training compositions per in-distribution (ID) fact. The other compositions of two
            ID facts are held out as "id".
        ood_fraction: The share of facts that are out of distribution: trained on only as atomic
            facts. Compositions of two of them make "ood".
        min_ood_queries: The share is raised until "ood" has this many queries.
        hops: With 3 there are also the splits "train-3", "id-3" and "ood-3", and so on.
        seed: Decides the facts and the splits.

    Returns:
        A `KnowledgeGraph`, with its splits.
    """
    for name, count in {"entities": entities, "relations": relations, "degree": degree}.items():
        require_count(name, count)
    Splitting(
        phi=phi, ood_fraction=ood_fraction, min_ood_queries=min_ood_queries, hops=hops, seed=seed
    )
    n_facts = entities * degree
    if degree > relations:
        raise ValueError(f"degree ({degree}) cannot exceed the number of relations ({relations}).")
    if not min_ood_queries < n_facts * degree <= MOST_CHAINS:
        raise ValueError(
            f"This graph has {n_facts * degree:,} 2-hop chains (entities x degree x degree). It "
            f"needs more than min_ood_queries ({min_ood_queries}) and at most {MOST_CHAINS:,}."
        )

    rng = np.random.default_rng(seed)
    chosen = [np.sort(rng.choice(relations, degree, replace=False)) for _ in range(entities)]
    heads = np.arange(entities).repeat(degree)
    labels = entities + np.concatenate(chosen)
    tails = rng.integers(entities, size=n_facts)
    triples = np.stack([heads, labels, tails], axis=1)

    # Chains are the entries of a table: each fact, by each of the facts that its tail has. Facts
    # turn OOD in a random order, and a chain does when the later of its two facts has.
    def of_second_facts(values: np.ndarray) -> np.ndarray:
        return values.reshape(entities, degree)[tails]

    turn = rng.permutation(n_facts).astype(np.int32)
    enough = _nth_least(np.maximum(turn[:, None], of_second_facts(turn)), min_ood_queries) + 1
    is_ood = turn < max(round(ood_fraction * n_facts), enough)

    is_id_chain = ~is_ood[:, None] & ~of_second_facts(is_ood)
    n_id_facts, n_id_chains = int((~is_ood).sum()), int(is_id_chain.sum())
    n_train = round(phi * n_id_facts)
    if not 0 < n_train < n_id_chains:
        raise ValueError(
            f"phi={phi} asks for {n_train:,} training compositions, but the {n_id_facts:,} ID "
            f"facts make {n_id_chains:,} and some must be held out. Lower phi or raise degree."
        )
    is_trained = np.zeros_like(is_id_chain)
    is_trained[is_id_chain] = _drawn(n_train, n_id_chains, rng)

    def chains_where(is_member: Bool[np.ndarray, "fact degree"]) -> Chains:
        facts = np.arange(n_facts, dtype=np.int32)
        return np.column_stack([facts.repeat(is_member.sum(1)), of_second_facts(facts)[is_member]])

    chains = {
        "train": chains_where(is_trained),
        "id": chains_where(is_id_chain & ~is_trained),
        "ood": chains_where(is_ood[:, None] & of_second_facts(is_ood)),
    }
    chains |= longer_chains(triples, ~is_ood, is_ood, chains, hops, rng)
    return KnowledgeGraph(
        Vocabulary((f"e{i}" for i in range(entities)), (f"r{i}" for i in range(relations))),
        torch.from_numpy(triples),
        torch.from_numpy(is_ood),
        {name: torch.from_numpy(as_tokens(triples, chains.pop(name))) for name in list(chains)},
    )


def _nth_least(values: Int[np.ndarray, "*shape"], n: int) -> int:
    return int(np.partition(values, n - 1, axis=None)[n - 1])


def _drawn(count: int, among: int, rng: np.random.Generator) -> Bool[np.ndarray, " among"]:
    order, is_drawn = np.arange(among, dtype=np.int32), np.zeros(among, dtype=bool)
    rng.shuffle(order)
    is_drawn[order[:count]] = True
    return is_drawn
