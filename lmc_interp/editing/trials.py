"""The queries that `propagation` asks, with the reasons to leave some of them out."""

from __future__ import annotations

from dataclasses import dataclass, field
from numbers import Integral

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.editing.probes import matching
from lmc_interp.engine.result import known_answers
from lmc_interp.errors import require_count
from lmc_interp.interventions.deltas import Terms
from lmc_interp.localization.locate import read_keys
from lmc_interp.sites import Site

WHOLE_EDIT = -1


@dataclass(frozen=True, eq=False)
class Trials:
    """Queries of one kind, each to be run under the edit of one fact, or under a joint edit.

    Attributes:
        edits: Which edited fact each belongs to, or `WHOLE_EDIT`.
        gates: For each reason to leave a query out, which queries it holds for.
    """

    kind: str
    edits: Int[Tensor, " trial"]
    queries: Queries
    gates: dict[str, Bool[Tensor, " trial"]] = field(default_factory=dict)
    expected: Int[Tensor, " trial"] | None = None
    splits: Int[Tensor, " trial"] | None = None
    cosines: Float[Tensor, " trial"] | None = None


def unrelated_trials(
    kg: KnowledgeGraph, rows: Int[Tensor, " edit"], joint: bool, given: int | QueriesLike, seed: int
) -> list[Trials]:
    """The same unrelated 1-hop and 2-hop queries for every edit."""
    if isinstance(given, Integral):
        require_count("unrelated", given, least=0)
        # Not torch's generator, with which one seed would draw the facts of `sample_edits`.
        rng = np.random.default_rng(seed)
        splits = (kg.split("atomic"), kg.split("id"))
        sets = [q[rng.permutation(len(q))[: int(given)]] for q in splits]
    else:
        queries = kg.queries(given)  # type: ignore[arg-type]
        known_answers(queries)
        if queries.tokens.shape[1] > 3:
            raise ValueError("Unrelated queries must have one or two hops.")
        sets = [Queries(queries.tokens[queries.lengths == n][:, -n:], kg) for n in (2, 3)]
    trials = []
    for hops, queries in enumerate(sets, start=1):
        if len(queries) == 0:
            continue
        tokens = queries.tokens
        used = kg.find(tokens[:, 0], tokens[:, 1])[:, None]
        if hops == 2:
            used = torch.column_stack([used, kg.find(queries.bridges, tokens[:, 2])])
        if joint:
            edits, related = torch.tensor([WHOLE_EDIT]), torch.isin(used, rows).any(dim=1)
        else:
            edits, related = torch.arange(len(rows)), (used == rows[:, None, None]).any(dim=2)
        trials.append(
            Trials(
                f"unrelated {hops}-hop",
                edits.repeat_interleave(len(tokens)),
                Queries(tokens.repeat(len(edits), 1), kg),
                {"uses an edited fact": related.flatten()},
            )
        )
    return trials


def co_resident_trials(
    model: Transformer, rows: Int[Tensor, " edit"], terms: Terms, joint: bool
) -> Trials:
    """The facts whose dominant expert, where the key was taken, is an edited one."""
    atomic = model.graph.split("atomic")
    keys = read_keys(model, atomic, Site("memory", layer=int(terms.layers[0])))
    edits, facts = matching(terms.experts, keys.experts)
    other = ~torch.isin(facts, rows) if joint else facts != rows[edits]
    edits, facts = edits[other], facts[other]
    directions = F.normalize(keys.hidden, dim=1)
    cosines = (directions[facts] * directions[rows[edits]]).sum(dim=1)
    if joint:  # Each fact counts once, at its cosine with the closest edited fact.
        facts, inverse = facts.unique(return_inverse=True)
        cosines = cosines.new_full(facts.shape, -1).scatter_reduce(0, inverse, cosines, "amax")
        edits = torch.full_like(facts, WHOLE_EDIT)
    return Trials("co-resident", edits, atomic[facts], cosines=cosines)
