"""The queries that test edits of a graph's facts. The graph knows what they should give."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from types import MappingProxyType

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.data.search import matching
from lmc_interp.descriptions.view import View
from lmc_interp.editing.edit import FORGOTTEN
from lmc_interp.editing.probes import PROBE_SPLITS, find_probes
from lmc_interp.editing.request import Request
from lmc_interp.editing.trials import WHOLE_EDIT, Acting, Replies, Trials, joined
from lmc_interp.engine.metrics import prediction
from lmc_interp.engine.sweep import score_in_parts
from lmc_interp.errors import require_count
from lmc_interp.interventions.deltas import Terms
from lmc_interp.localization.keys import read_keys
from lmc_interp.sites import Site
from lmc_interp.tasks.task import Task


class GraphQuestions:
    """Only the queries that can count are run.

    Args:
        in_force: Which edited facts have their new tail in the probes of the others too.
        joint: Whether the facts were edited together.
        routed: Each fact's term, if the facts that share its expert are to be asked.
    """

    splits: Sequence[str] = PROBE_SPLITS
    long_names: Mapping[int, str] = MappingProxyType({})

    def __init__(
        self,
        request: Request,
        in_force: Bool[Tensor, " edit"],
        *,
        joint: bool,
        hop: int,
        hops: int,
        unrelated: int | QueriesLike,
        routed: Terms | None,
        seed: int,
    ) -> None:
        self.request, view, rows = request, request.view, request.rows
        expected = request.new.first_tokens.where(~request.forgets, -1)
        by_kind = {
            "direct": Trials(torch.arange(len(rows)), request.queries, {}, {"expected": expected}),
            "probe": _probe_trials(request, hop, hops, in_force),
            **_unrelated_trials(view.task, rows.where(rows >= 0, -2), joint, unrelated, seed),
        }
        if routed is not None and (rows >= 0).all():
            by_kind["co-resident"] = _co_resident_trials(view, rows, routed, joint)
        self.trials = joined(by_kind.items())

    def before(self, view: View, wanted: Bool[Tensor, " trial"]) -> Replies:
        trials, request = self.trials, self.request
        said, is_direct = _answers_once_each(view, trials.queries, wanted), trials.are("direct")
        is_wrong = wanted & trials.are("probe")
        is_wrong &= said != _answers_with(_baked_tails(request.view), trials.queries)
        is_new = ~request.replaces & ~request.forgets
        is_wrong[is_direct] = (said[is_direct] != request.old.first_tokens) & ~is_new
        return Replies(said, is_wrong)

    def after(self, acting: Acting, wanted: Bool[Tensor, " trial"], before: Replies) -> Replies:
        view, trials, kg = self.request.view, self.trials, self.request.view.task.graph
        said, changes = torch.full_like(trials.edits, -1), acting(trials.edits[wanted])
        said[wanted] = score_in_parts(
            view, trials.queries[wanted], *changes, metric=prediction()
        ).long()
        if kg.has_several_tails:  # From one right tail to another, nothing has moved.
            rows = trials.queries.facts_used[:, -1]
            both_right = (kg.find_fact(rows, before.said) >= 0) & (kg.find_fact(rows, said) >= 0)
            said = before.said.where(both_right, said)
        return Replies(said, before.is_wrong)


def _baked_tails(view: View) -> Int[Tensor, " fact"]:
    """Every fact's tail, as the model's baked edits have left it."""
    kg = view.task.graph
    tails = kg.triples[:, 2].clone()
    for baked in (edit for edit in view.baked_edits if edit[2] != FORGOTTEN):
        head, relation, tail = torch.tensor(kg.vocab.encode_fact(*baked))
        if (row := kg.find(head, relation)) >= 0:
            tails[row] = tail
    return tails


def _answers_with(tails: Int[Tensor, " fact"], queries: Queries) -> Int[Tensor, " query"]:
    """The answer to each query, if the graph's facts had these tails."""
    kg, reached = queries.kg, queries.tokens[:, 0]
    assert kg is not None
    for column in queries.tokens.T[1:]:
        rows = kg.find(reached, column)
        reached = column.where(reached == queries.pad, tails[rows].where(rows >= 0, -1))
    return reached


def _answers_once_each(
    view: View, queries: Queries, wanted: Bool[Tensor, " trial"]
) -> Int[Tensor, " trial"]:
    """The model's answers, or -1 where not wanted. Each distinct query runs once."""
    tokens, size = queries.tokens[wanted], len(view.task.graph.vocab)
    keys = torch.zeros_like(tokens[:, 0])
    for number, column in enumerate(tokens.T, start=1):
        if size**number >= 2**63:
            keys = keys.unique(return_inverse=True)[1]
        keys = keys * size + column
    distinct, inverse = keys.unique(return_inverse=True)
    tokens = tokens.new_empty(len(distinct), tokens.shape[1]).index_put_((inverse,), tokens)
    answers = torch.full((len(queries),), -1)
    answers[wanted] = score_in_parts(view, tokens, metric=prediction()).long()[inverse]
    return answers


def _probe_trials(request: Request, hop: int, hops: int, in_force: Bool[Tensor, " edit"]) -> Trials:
    """The probes of each fact that goes from one tail to another."""
    kg, tails = request.view.task.graph, _baked_tails(request.view)
    [probed] = (request.replaces & (request.rows >= 0)).nonzero(as_tuple=True)
    rows, targets, in_force = (
        request.rows[probed],
        request.new.first_tokens[probed],
        in_force[probed],
    )
    now = tails.clone()
    tails[rows[in_force]] = targets[in_force]
    probes = find_probes(kg, rows, targets, hop, hops, tails)
    queries = Queries(probes.tokens, kg)
    gates = probes.gates | {"same answer": probes.expected == _answers_with(now, queries)}
    return Trials(
        probed[probes.edits], queries, gates, {"split": probes.splits, "expected": probes.expected}
    )


def _unrelated_trials(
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


def _co_resident_trials(
    view: View, rows: Int[Tensor, " edit"], terms: Terms, joint: bool
) -> Trials:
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
