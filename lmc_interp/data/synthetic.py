"""The random graphs of Wang et al. (arXiv 2405.15071)."""

import numpy as np
import torch

from lmc_interp.data.chains import Splitting, as_tokens, longer_chains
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
    """A random graph with its splits. The paper's is `generate_graph(2000, 200, 20)`.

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

    first = np.arange(n_facts).repeat(degree)
    second = tails[first] * degree + np.tile(np.arange(degree), n_facts)

    # Facts turn OOD in a random order, and a chain does when the later of its two facts has.
    turn = rng.permutation(n_facts)
    chain_turn = np.maximum(turn[first], turn[second])
    enough = np.partition(chain_turn, min_ood_queries - 1)[min_ood_queries - 1] + 1
    is_ood = turn < max(round(ood_fraction * n_facts), enough)

    id_chains = rng.permutation(np.flatnonzero(~is_ood[first] & ~is_ood[second]))
    n_id_facts = int((~is_ood).sum())
    n_train = round(phi * n_id_facts)
    if not 0 < n_train < len(id_chains):
        raise ValueError(
            f"phi={phi} asks for {n_train:,} training compositions, but the {n_id_facts:,} ID "
            f"facts make {len(id_chains):,} and some must be held out. Lower phi or raise degree."
        )
    members = {
        "train": np.sort(id_chains[:n_train]),
        "id": np.sort(id_chains[n_train:]),
        "ood": np.flatnonzero(is_ood[first] & is_ood[second]),
    }
    triples = np.stack([heads, labels, tails], axis=1)
    chains = {name: np.column_stack([first[rows], second[rows]]) for name, rows in members.items()}
    chains |= longer_chains(triples, ~is_ood, is_ood, chains, hops, rng)
    return KnowledgeGraph(
        Vocabulary((f"e{i}" for i in range(entities)), (f"r{i}" for i in range(relations))),
        torch.from_numpy(triples),
        torch.from_numpy(is_ood),
        {name: torch.from_numpy(as_tokens(triples, rows)) for name, rows in chains.items()},
    )
