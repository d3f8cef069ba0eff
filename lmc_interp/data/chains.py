"""Drawing chains of facts for the splits, without listing all that there are."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Int

from lmc_interp.errors import require_count, unknown

Triples = Int[np.ndarray, "fact 3"]
Mask = Bool[np.ndarray, " fact"]
# Each hop's row in the triples.
Chains = Int[np.ndarray, "chain hop"]

MOST_HOPS = 4
MOST_TEST_CHAINS = 20_000
MOST_OOD_FRACTION = 0.2
LEAST_HELD_OUT_FRACTION = 0.1
# Trained chains of each further hop, per trained chain that is one hop shorter.
BRANCHING = 4
_CHAINS_AT_ONCE = 2**20


@dataclass(frozen=True, kw_only=True)
class Splitting:
    """How a graph's facts are split. See `generate_graph` for each field."""

    phi: float = 12.6
    ood_fraction: float = 0.05
    min_ood_queries: int = 200
    hops: int = 2
    seed: int = 0

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From a user's keywords."""
        for name in settings.keys() - cls.__dataclass_fields__:
            raise unknown("graph setting", name, cls.__dataclass_fields__)
        return cls(**settings)

    def __post_init__(self) -> None:
        require_count("min_ood_queries", self.min_ood_queries)
        require_count("seed", self.seed, least=0)
        require_count("hops", self.hops, least=2)
        if self.hops > MOST_HOPS:
            raise ValueError(f"hops is {self.hops}, and the most is {MOST_HOPS}.")
        if not 0 <= self.ood_fraction < 1 or not 0 < self.phi < np.inf:
            raise ValueError(
                f"Need 0 <= ood_fraction < 1 and phi > 0, not {self.ood_fraction} and {self.phi}."
            )


class Continuations:
    """Every way to continue some chains by one more fact from a pool. Triples are sorted."""

    def __init__(self, triples: Triples, chains: Chains, pool: Mask) -> None:
        self.chains, self.pool = chains, np.flatnonzero(pool)
        degrees = np.bincount(triples[pool, 0], minlength=triples.max() + 1)
        reached = triples[chains[:, -1], 2]
        self.sizes = degrees[reached]
        self.firsts = (degrees.cumsum() - degrees)[reached]
        self.total = int(self.sizes.sum())

    def draw(self, n: int, rng: np.random.Generator) -> Chains:
        """Up to `n` distinct ones, in order: one from each of `n` equal stretches of them all."""
        n = min(n, self.total)
        whole, rest = divmod(self.total, max(n, 1))
        edges = np.arange(n + 1) * whole + np.arange(n + 1) * rest // max(n, 1)
        drawn, ends = rng.integers(edges[:-1], edges[1:]), self.sizes.cumsum()
        counts = np.diff(np.searchsorted(drawn, ends), prepend=0)
        following = self.pool[drawn + (self.firsts + self.sizes - ends).repeat(counts)]
        return np.column_stack([self.chains.repeat(counts, axis=0), following])


def pairs_within(triples: Triples, pool: Mask) -> Continuations:
    """The 2-hop chains of a pool of facts."""
    return Continuations(triples, np.flatnonzero(pool)[:, None], pool)


def split_facts(
    triples: Triples, is_single: Mask, splitting: Splitting
) -> tuple[Mask, dict[str, Chains]]:
    """Which facts are OOD, and each split's chains. Only single-valued facts take part."""
    rng = np.random.default_rng(splitting.seed)
    luck, fraction = rng.random(len(triples)), splitting.ood_fraction
    while (
        fraction < MOST_OOD_FRACTION
        and pairs_within(triples, is_single & (luck < fraction)).total < splitting.min_ood_queries
    ):
        fraction = min(fraction + 0.01, MOST_OOD_FRACTION)
    is_ood = is_single & (luck < fraction)
    is_id = is_single & ~is_ood
    train, held_out = _divided(pairs_within(triples, is_id), splitting.phi * is_id.sum(), rng)
    ood = pairs_within(triples, is_ood).draw(MOST_TEST_CHAINS, rng)
    chains = {"train": train, "id": held_out, "ood": ood}
    return is_ood, chains | longer_chains(triples, is_id, is_ood, chains, splitting.hops, rng)


def longer_chains(
    triples: Triples,
    is_id: Mask,
    is_ood: Mask,
    two_hop: dict[str, Chains],
    hops: int,
    rng: np.random.Generator,
) -> dict[str, Chains]:
    """The splits of three hops and more. Each ID chain continues a trained, shorter one."""
    chains: dict[str, Chains] = {}
    train, ood = two_hop["train"], two_hop["ood"]
    for length in range(3, hops + 1):
        continuations = Continuations(triples, train, is_id)
        train, held_out = _divided(continuations, BRANCHING * len(train), rng)
        ood = Continuations(triples, ood, is_ood).draw(MOST_TEST_CHAINS, rng)
        chains |= {f"train-{length}": train, f"id-{length}": held_out, f"ood-{length}": ood}
    return chains


def as_tokens(triples: Triples, chains: Chains) -> Int[np.ndarray, "chain pos"]:
    """The query of each chain: its first head, then every relation."""
    tokens = np.empty((len(chains), 1 + chains.shape[1]), dtype=triples.dtype)
    for start in range(0, len(chains), _CHAINS_AT_ONCE):
        some = slice(start, start + _CHAINS_AT_ONCE)
        tokens[some, 0], tokens[some, 1:] = triples[chains[some, 0], 0], triples[chains[some], 1]
    return tokens


def _divided(
    continuations: Continuations, wanted: float, rng: np.random.Generator
) -> tuple[Chains, Chains]:
    """Chains to train on, and others to hold out."""
    n_train = round(min(wanted, (1 - LEAST_HELD_OUT_FRACTION) * continuations.total))
    drawn = continuations.draw(n_train + MOST_TEST_CHAINS, rng)
    held_out = np.sort(rng.choice(len(drawn), len(drawn) - n_train, replace=False))
    return np.delete(drawn, held_out, axis=0), drawn[held_out]
