"""Whether an edit carries through compositions, and what else it moves (Appendix C.3)."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.editing.edit import Edit, Edits
from lmc_interp.editing.report import Report
from lmc_interp.editing.request import Request
from lmc_interp.editing.text_probes import TextProbes, text_report
from lmc_interp.editing.trials import (
    Trials,
    co_resident_trials,
    joined,
    probe_trials,
    unrelated_trials,
)
from lmc_interp.engine.metrics import prediction
from lmc_interp.engine.sweep import score_in_parts


def propagation(
    model: Model,
    edit: Edit | Edits,
    *,
    hop: int = 1,
    hops: int = 2,
    probes: TextProbes | Sequence[TextProbes] | None = None,
    shared_with: Iterable[Model] = (),
    only_correct: bool = True,
    only_direct: bool = True,
    unrelated: int | QueriesLike = 50,
    co_resident: bool = True,
    seed: int = 0,
) -> Report:
    """Measure an edit, a joint edit, or each of many alternatives alone.

    A probe counts only if the edit implies another answer to it, the model answered it and the
    edited fact correctly before, and the direct query now gives the new tail. `report.excluded`
    counts the rest.

    Args:
        model: The model that the edit was made for, not a copy with it baked in.
        edit: From `edit_row`, `edit_whitened`, `edit_rome` or `edit_jointly`.
        hop: Which hop of the probes the edited fact is, counted from 1.
        hops: How many hops the probes have.
        probes: For a language model, the prompts to ask about the edit, or about each.
        shared_with: Models that must also have been right before, for a probe set shared by all.
        only_correct: If False, facts and probes count even if they were answered wrongly before.
        only_direct: If False, queries count even if their edit did not take.
        unrelated: How many atomic and how many held-out 2-hop queries to draw, the same for every
            edit; or the queries themselves.
        co_resident: Also run every fact that shares the edited expert.
        seed: Draws the unrelated queries.
    """
    if not isinstance(edit, Edit | Edits):
        raise TypeError(
            f"Expected an edit, not {type(edit).__name__}. To measure many, give `edit_row` all "
            "the facts at once."
        )
    stacked = edit.stacked if isinstance(edit, Edits) else edit
    joint = isinstance(edit, Edit) and len(edit.facts) > 1
    view = view_of(model)
    stacked.origin.check(view)
    names = [(to, *aliases) for to, aliases in zip(stacked.to, stacked.aliases, strict=True)]
    request = Request.of(view, stacked.facts, names)
    if (kg := view.task.vocabulary.kg) is None:
        if (hop, hops) != (1, 2) or list(shared_with):
            raise ValueError("hop, hops and shared_with need a graph. Give `probes` instead.")
        return text_report(request, stacked, probes, unrelated, only_correct, only_direct)
    if probes is not None:
        raise ValueError("`probes` are for language models; a graph gives its own.")
    others = [view_of(other) for other in shared_with if other is not model]
    if any(other.task.vocabulary.kg != kg for other in others):
        raise ValueError("Models can share a probe set only if they have the same graph.")

    direct = Trials(
        torch.arange(len(request.rows)), request.queries, {}, {"expected": request.targets}
    )
    everyone = torch.ones_like(request.rows, dtype=torch.bool)
    direct_answers = _answers_after(view, stacked, joint, direct, everyone)
    took = direct_answers == request.targets

    by_kind = {"direct": direct, "probe": probe_trials(request, hop, hops, in_force=took & joint)}
    by_kind |= unrelated_trials(view.task, request.rows, joint, unrelated, seed)
    if co_resident and stacked.is_routed:
        by_kind["co-resident"] = co_resident_trials(view, request.rows, stacked.terms, joint)
    trials = joined(by_kind)

    before = _answers_before(view, trials.queries, trials.passing)
    if only_correct:
        trials = _gated_on_being_right(trials, before, others)
    trials, is_direct = trials.gated_on_their_facts(~took & only_direct), trials.are("direct")
    after = _answers_after(view, stacked, joint, trials, trials.passing & ~is_direct)
    after[is_direct] = direct_answers
    if kg.has_several_tails:  # From one right tail to another, nothing has moved.
        rows = trials.queries.facts_used[:, -1]
        both_right = (kg.find_fact(rows, before) >= 0) & (kg.find_fact(rows, after) >= 0)
        after = before.where(both_right, after)
    return Report.of(stacked.facts, trials, before, after)


def _gated_on_being_right(
    trials: Trials, before: Int[Tensor, " trial"], others: list[View]
) -> Trials:
    scored = (trials.are("direct") | trials.are("probe")) & trials.passing
    truth, wrong_elsewhere = trials.queries.answers, torch.zeros_like(scored)
    for other in others:
        wrong_elsewhere |= _answers_before(other, trials.queries, scored) != truth
    return trials.gated(
        {
            "wrong before": scored & (before != truth),
            "wrong in a shared model": scored & wrong_elsewhere,
        }
    )


def _answers_after(
    view: View, edit: Edit, joint: bool, trials: Trials, wanted: Bool[Tensor, " trial"]
) -> Int[Tensor, " trial"]:
    """The answers under the joint edit or under each trial's own, or -1 where not wanted."""
    answers = torch.full_like(trials.edits, -1)
    if wanted.any():
        acting = edit if joint else replace(edit, term_of_query=trials.edits[wanted])
        predictions = score_in_parts(view, trials.queries[wanted], acting, metric=prediction())
        answers[wanted] = predictions.long()
    return answers


def _answers_before(
    view: View, queries: Queries, wanted: Bool[Tensor, " trial"]
) -> Int[Tensor, " trial"]:
    """The unedited model's answers, or -1 where not wanted. Each distinct query runs once."""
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
