"""The queries that `propagation` asks, with the reasons to leave some of them out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from numbers import Integral
from operator import add

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.data.search import matching
from lmc_interp.descriptions.view import View
from lmc_interp.editing.probes import find_probes
from lmc_interp.editing.request import Request
from lmc_interp.errors import require_count
from lmc_interp.interventions.deltas import Terms
from lmc_interp.localization.keys import read_keys
from lmc_interp.sites import Site
from lmc_interp.tasks.task import Task

KINDS = (
    "direct",
    "probe",
    "unrelated 1-hop",
    "unrelated 2-hop",
    "co-resident",
    "paraphrase",
    "neighbour",
)
WHOLE_EDIT = -1
# The columns of joined trials, and what each holds for a query that it does not apply to.
NOT_APPLICABLE = {"kind": -1, "split": -1, "question": -1, "expected": -1, "cosine": torch.nan}


@dataclass(frozen=True, eq=False)
class Trials:
    """Queries, each to be run under the edit of one fact, or under a joint edit.

    Attributes:
        edits: Which edited fact each belongs to, or `WHOLE_EDIT`.
        gates: For each reason to leave a query out, which queries it holds for.
        columns: What else is known of each query; see `NOT_APPLICABLE`.
    """

    edits: Int[Tensor, " trial"]
    queries: Queries
    gates: dict[str, Bool[Tensor, " trial"]] = field(default_factory=dict)
    columns: dict[str, Tensor] = field(default_factory=dict)

    @property
    def passing(self) -> Bool[Tensor, " trial"]:
        """The queries that no gate excludes."""
        return ~torch.stack(list(self.gates.values())).any(dim=0)

    def gated(self, gates: Mapping[str, Bool[Tensor, " trial"]]) -> Trials:
        """The same queries behind further gates."""
        return replace(self, gates={**self.gates, **gates})

    def gated_on_their_facts(self, failed: Bool[Tensor, " edit"]) -> Trials:
        """Joined trials without the queries whose fact is itself left out, or whose edit failed."""
        is_direct = self.are("direct")
        follows_a_fact = (self.edits != WHOLE_EDIT) & ~is_direct
        return self.gated(
            {
                "its fact is excluded": follows_a_fact & ~self.passing[is_direct][self.edits],
                "edit failed": follows_a_fact & failed[self.edits],
            }
        )

    def are(self, kind: str) -> Bool[Tensor, " trial"]:
        """Which of joined trials are of one kind."""
        return self.columns["kind"] == KINDS.index(kind)


def joined(by_kind: Mapping[str, Trials]) -> Trials:
    """All trials as one batch with a "kind" column, those of one edit next to each other."""
    parts = list(by_kind.values())
    edits, order = torch.cat([part.edits for part in parts]).sort(stable=True)

    def gathered(tables: list[dict[str, Tensor]], name: str, missing: float) -> Tensor:
        filled = [
            table.get(name, torch.full(part.edits.shape, missing))
            for table, part in zip(tables, parts, strict=True)
        ]
        return torch.cat(filled)[order]

    gates = [part.gates for part in parts]
    columns = [
        part.columns | {"kind": torch.full_like(part.edits, KINDS.index(kind))}
        for kind, part in by_kind.items()
    ]
    return Trials(
        edits,
        reduce(add, (part.queries for part in parts))[order],
        {name: gathered(gates, name, False) for table in gates for name in table},
        {name: gathered(columns, name, missing) for name, missing in NOT_APPLICABLE.items()},
    )


def probe_trials(request: Request, hop: int, hops: int, in_force: Bool[Tensor, " edit"]) -> Trials:
    """The probes of each edited fact, while the edits `in_force` and any baked ones act too."""
    kg = request.view.task.graph
    tails = kg.triples[:, 2].clone()
    for baked in request.view.baked_edits:
        head, relation, tail = torch.tensor(kg.vocab.encode_fact(*baked))
        tails[kg.find(head, relation)] = tail
    tails[request.rows[in_force]] = request.targets[in_force]
    probes = find_probes(kg, request.rows, request.targets, hop, hops, tails)
    columns = {"split": probes.splits, "expected": probes.expected}
    return Trials(probes.edits, Queries(probes.tokens, kg), probes.gates, columns)


def unrelated_trials(
    task: Task, rows: Int[Tensor, " edit"], joint: bool, given: int | QueriesLike, seed: int
) -> dict[str, Trials]:
    """The same unrelated 1-hop and 2-hop queries for every edit."""
    kg = task.graph
    if isinstance(given, Integral):
        require_count("unrelated", given, least=0)
        # Not torch's generator, with which one seed would draw the facts of `sample_edits`.
        rng = np.random.default_rng(seed)
        splits = (kg.split("atomic"), kg.split("id"))
        sets = [q[rng.permutation(len(q))[: int(given)]] for q in splits]
    else:
        queries = kg.queries(given)  # type: ignore[arg-type]
        task.true_answers(queries)
        if queries.tokens.shape[1] > 3:
            raise ValueError("Unrelated queries must have one or two hops.")
        sets = [Queries(queries.tokens[queries.lengths == n][:, -n:], kg) for n in (2, 3)]
    trials = {}
    for hops, queries in enumerate(sets, start=1):
        if len(queries) == 0:
            continue
        tokens, used = queries.tokens, queries.facts_used
        if joint:
            edits, related = torch.tensor([WHOLE_EDIT]), torch.isin(used, rows).any(dim=1)
        else:
            edits, related = torch.arange(len(rows)), (used == rows[:, None, None]).any(dim=2)
        trials[f"unrelated {hops}-hop"] = Trials(
            edits.repeat_interleave(len(tokens)),
            Queries(tokens.repeat(len(edits), 1), kg),
            {"uses an edited fact": related.flatten()},
        )
    return trials


def co_resident_trials(view: View, rows: Int[Tensor, " edit"], terms: Terms, joint: bool) -> Trials:
    """The facts whose dominant expert, where the key was taken, is an edited one."""
    kg = view.task.graph
    atomic = kg.split("atomic")
    keys = read_keys(view, atomic, Site("memory", layer=int(terms.layers[0])))
    edits, facts = matching(terms.experts, keys.experts)
    other = ~torch.isin(facts, rows) if joint else facts != rows[edits]
    other &= kg.first_rows[facts] == facts  # Facts with several tails are one query.
    edits, facts = edits[other], facts[other]
    directions = F.normalize(keys.hidden, dim=1)
    cosines = (directions[facts] * directions[rows[edits]]).sum(dim=1)
    if joint:  # Each fact counts once, at its cosine with the closest edited fact.
        facts, inverse = facts.unique(return_inverse=True)
        cosines = cosines.new_full(facts.shape, -1).scatter_reduce(0, inverse, cosines, "amax")
        edits = torch.full_like(facts, WHOLE_EDIT)
    return Trials(edits, atomic[facts], columns={"cosine": cosines})
