"""Packed training batches, in which a shared prefix is computed once."""

from dataclasses import dataclass

import numpy as np
import torch
from einops import repeat
from jaxtyping import Int
from torch import Tensor

from lmc_interp.architectures.layout import Tree
from lmc_interp.data.graph import KnowledgeGraph


@dataclass(frozen=True, kw_only=True)
class Packing:
    """The shape of a batch: groups of queries that start with the same entity.

    Attributes:
        groups: Groups per batch. Each holds an entity and a first relation (an atomic query).
        compositions: Training compositions per group, which continue that query.
        extra_facts: Further atomic queries of that entity per group. OOD facts come only so.
    """

    groups: int = 64
    compositions: int = 8
    extra_facts: int = 1


@dataclass(frozen=True, eq=False)
class Batch:
    """One token per entity, then one per query: the last token of that query."""

    tokens: Int[Tensor, "1 token"]
    layout: Tree
    answers: Int[Tensor, " query"]


class Batches:
    """The batch of every step. It depends on the seed and the step alone, so runs can resume."""

    def __init__(
        self, kg: KnowledgeGraph, packing: Packing, seed: int, device: torch.device
    ) -> None:
        self.packing, self.seed, self.device = packing, seed, device
        self.layout = _layout(packing, device)
        train = kg.split("train")
        first_facts = kg.find(train.tokens[:, 0], train.tokens[:, 1]).numpy()
        # Shuffled within each first fact, so that no run of continuations is special.
        order = np.lexsort((np.random.default_rng(seed).random(len(train)), first_facts))
        self.first_facts = first_facts[order]
        self.chains = torch.column_stack([train.tokens, train.answers]).numpy()[order]
        self.triples = kg.triples.numpy()
        self.heads = self.triples[:, 0].copy()

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.seed, step])
        anchors = rng.integers(len(self.chains), size=self.packing.groups)
        facts = self.first_facts[anchors]
        entities = self.heads[facts]
        extras = _draw_runs(self.heads, entities, self.packing.extra_facts, rng)
        atomic = self.triples[np.concatenate([facts, extras])]
        chains = self.chains[_draw_runs(self.first_facts, facts, self.packing.compositions, rng)]
        tokens = np.concatenate([entities, atomic[:, 1], chains[:, 2]])
        answers = np.concatenate([atomic[:, 2], chains[:, 3]])
        return Batch(
            torch.as_tensor(tokens[None], device=self.device),
            self.layout,
            torch.as_tensor(answers, device=self.device),
        )


def _draw_runs(
    sorted_keys: Int[np.ndarray, " row"],
    keys: Int[np.ndarray, " group"],
    length: int,
    rng: np.random.Generator,
) -> Int[np.ndarray, " drawn"]:
    """For each key, `length` consecutive rows that have it, from a random start and wrapping."""
    starts = np.searchsorted(sorted_keys, keys)[:, None]
    sizes = np.searchsorted(sorted_keys, keys, side="right")[:, None] - starts
    return (starts + (rng.integers(sizes) + np.arange(length)) % sizes).ravel()


def _layout(packing: Packing, device: torch.device) -> Tree:
    group = torch.arange(packing.groups)
    counts = [1, 1, packing.extra_facts, packing.compositions]
    entity = torch.cat([repeat(group, "group -> (group n)", n=n) for n in counts])
    positions = torch.tensor([0, 1, 1, 2]).repeat_interleave(torch.tensor(counts) * len(group))
    itself = torch.arange(len(entity))
    relation = torch.where(positions == 2, len(group) + entity, itself)
    context = torch.column_stack([entity, relation, itself])
    return Tree(positions[None].to(device), context.to(device))
