"""Packed training batches, in which a shared prefix is computed once."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from lmc_interp.architectures.layout import Layout, Tree
from lmc_interp.data.graph import KnowledgeGraph, split_name
from lmc_interp.data.queries import Queries
from lmc_interp.devices import sent


@dataclass(frozen=True, kw_only=True)
class Packing:
    """The shape of a batch: groups of queries that start with the same entity.

    Attributes:
        groups: Groups per batch. Each holds an entity and a first relation (an atomic query).
        compositions: Longest training chains per group, which continue that query. Every
            shorter chain within one is a query too.
        extra_facts: Further atomic queries per group. OOD facts come only so. They are of the
            group's entity if that reaches all facts evenly, as in a generated graph.
    """

    groups: int = 64
    compositions: int = 8
    extra_facts: int = 1


@dataclass(frozen=True, eq=False)
class Batch:
    """Tokens whose last ones, counted through all rows, each have an answer."""

    tokens: Int[Tensor, "row token"]
    layout: Layout
    answers: Int[Tensor, " query"]


class Batches:
    """The batch of every step. It depends on the seed and the step alone, so runs can resume.

    Args:
        share: Which of each batch's groups this process takes.
    """

    def __init__(
        self,
        kg: KnowledgeGraph,
        packing: Packing,
        seed: int,
        device: str | torch.device,
        share: slice = slice(None),
    ) -> None:
        self.packing, self.seed, self.device, self.share = (
            packing,
            seed,
            torch.device(device),
            share,
        )
        train = kg.split(split_name("train", kg.hops))
        facts = train.facts_used.numpy()
        # Shuffled within each first fact, so that no run of continuations is special.
        self.chains = facts[
            np.lexsort((np.random.default_rng(seed).random(len(train)), facts[:, 0]))
        ]
        self.first_facts = self.chains[:, 0].copy()
        self.triples = kg.triples.numpy()
        self.heads = self.triples[:, 0].copy()
        entities, degrees = np.unique(self.heads, return_counts=True)
        self.is_even = np.ptp(degrees) == 0 and np.isin(entities, self.heads[facts[:, 0]]).all()
        self.layout = self._layout()

    def __getitem__(self, step: int) -> Batch:
        packing, rng = self.packing, np.random.default_rng([self.seed, step])
        anchors = self.first_facts if len(self.chains) else np.arange(len(self.heads))
        facts = anchors[rng.integers(len(anchors), size=packing.groups)]
        if self.is_even:
            extras = _draw_runs(self.heads, self.heads[facts], packing.extra_facts, rng)
        else:
            extras = rng.integers(len(self.heads), size=(packing.groups, packing.extra_facts))
        by_hop = [facts, extras]
        if len(self.chains):
            chains = self.chains[_draw_runs(self.first_facts, facts, packing.compositions, rng)]
            by_hop += list(np.moveaxis(chains[..., 1:], -1, 0))
        by_hop = [rows[self.share].ravel() for rows in by_hop]
        entities = self.heads[np.concatenate(by_hop[: 1 if self.is_even else 2])]
        _, relations, answers = self.triples[np.concatenate(by_hop)].T
        tokens = np.concatenate([entities, relations])[None]
        inputs, targets = (sent(torch.tensor(each), self.device) for each in (tokens, answers))
        return Batch(inputs, self.layout, targets)

    def _layout(self) -> Tree:
        """One token per entity, then one per query: the last token of that query."""
        packing = self.packing
        paths: list[Tensor] = []

        def after(earlier: Int[Tensor, "token pos"]) -> Int[Tensor, "token pos+1"]:
            start = sum(map(len, paths))
            paths.append(torch.column_stack([earlier, start + torch.arange(len(earlier))]))
            return paths[-1]

        entities = after(torch.empty(len(range(packing.groups)[self.share]), 0, dtype=torch.long))
        extras = entities.repeat_interleave(packing.extra_facts, dim=0)
        extras = extras if self.is_even else after(extras[:, :0])
        chains = after(entities).repeat_interleave(packing.compositions, dim=0)
        after(extras)
        for _ in range(self.chains.shape[1] - 1 if len(self.chains) else 0):
            chains = after(chains)
        width = torch.arange(paths[-1].shape[1])
        context = torch.cat([path[:, width.clamp(max=path.shape[1] - 1)] for path in paths])
        positions = torch.cat([torch.full((len(path),), path.shape[1] - 1) for path in paths])
        return Tree(positions[None].to(self.device), context.to(self.device))


def unpacked(batch: Batch, kg: KnowledgeGraph) -> Queries:
    """Each query of a packed batch, by following its last token's context."""
    layout, count = batch.layout, len(batch.answers)
    assert isinstance(layout, Tree)
    tokens, last = batch.tokens[0, layout.context[-count:]], layout.positions[0, -count:, None]
    is_token = torch.arange(tokens.shape[1], device=tokens.device) <= last
    return kg.queries(tokens.where(is_token, kg.vocab.pad))


def _draw_runs(
    sorted_keys: Int[np.ndarray, " row"],
    keys: Int[np.ndarray, " group"],
    length: int,
    rng: np.random.Generator,
) -> Int[np.ndarray, "group length"]:
    """For each key, `length` consecutive rows that have it, from a random start and wrapping."""
    starts = np.searchsorted(sorted_keys, keys)[:, None]
    sizes = np.searchsorted(sorted_keys, keys, side="right")[:, None] - starts
    return starts + (rng.integers(sizes) + np.arange(length)) % sizes
