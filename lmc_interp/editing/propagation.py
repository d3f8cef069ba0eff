"""Whether an edit carries through 2-hop queries, and what else it moves (Appendix C.3)."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.editing.edit import Edit, Edits
from lmc_interp.editing.report import Report
from lmc_interp.editing.request import Request
from lmc_interp.editing.trials import (
    WHOLE_EDIT,
    Trials,
    co_resident_trials,
    joined,
    probe_trials,
    unrelated_trials,
)
from lmc_interp.engine.metrics import prediction
from lmc_interp.engine.sweep import score_own


def propagation(
    model: Transformer,
    edit: Edit | Edits,
    *,
    hop: int = 1,
    shared_with: Iterable[Transformer] = (),
    only_correct: bool = True,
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
        edit: From `edit_row`, `edit_whitened` or `edit_jointly`.
        hop: 1 or 2: which hop of the probes the edited fact is.
        shared_with: Models that must also have been right before, for a probe set shared by all.
        only_correct: If False, facts and probes count even if they were answered wrongly before.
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
    stacked.origin.check(model)
    request, kg = Request.of(model, stacked.facts, stacked.to), model.graph
    others = [other for other in shared_with if other is not model]
    if any(other.kg != kg for other in others):
        raise ValueError("Models can share a probe set only if they have the same graph.")

    direct = Trials(
        torch.arange(len(request.rows)), request.queries, {}, {"expected": request.targets}
    )
    everyone = torch.ones_like(request.rows, dtype=torch.bool)
    direct_answers = _answers_after(model, stacked, joint, direct, everyone)
    took = direct_answers == request.targets

    by_kind = {"direct": direct, "probe": probe_trials(request, hop, in_force=took & joint)}
    by_kind |= unrelated_trials(kg, request.rows, joint, unrelated, seed)
    if co_resident and stacked.terms.component == "memory":
        by_kind["co-resident"] = co_resident_trials(model, request.rows, stacked.terms, joint)
    trials = joined(by_kind)

    before = _answers_before(model, trials.queries, trials.passing)
    if only_correct:
        trials = _gated_on_being_right(trials, before, others)
    is_direct = trials.are("direct")
    follows_a_fact = (trials.edits != WHOLE_EDIT) & ~is_direct
    trials = trials.gated(
        {
            "its fact is excluded": follows_a_fact & ~trials.passing[is_direct][trials.edits],
            "edit failed": follows_a_fact & ~took[trials.edits],
        }
    )
    after = _answers_after(model, stacked, joint, trials, trials.passing & ~is_direct)
    after[is_direct] = direct_answers
    return Report.of(stacked.facts, trials, before, after)


def _gated_on_being_right(
    trials: Trials, before: Int[Tensor, " trial"], others: list[Transformer]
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
    model: Transformer, edit: Edit, joint: bool, trials: Trials, wanted: Bool[Tensor, " trial"]
) -> Int[Tensor, " trial"]:
    """The answers under the joint edit or under each trial's own, or -1 where not wanted."""
    answers = torch.full_like(trials.edits, -1)
    if wanted.any():
        acting = edit if joint else replace(edit, term_of_query=trials.edits[wanted])
        predictions = score_own(model, trials.queries[wanted], acting, metric=prediction())
        answers[wanted] = predictions.long()
    return answers


def _answers_before(
    model: Transformer, queries: Queries, wanted: Bool[Tensor, " trial"]
) -> Int[Tensor, " trial"]:
    """The unedited model's answers, or -1 where not wanted. Each distinct query runs once."""
    tokens, size = queries.tokens[wanted], len(model.graph.vocab)
    keys = reduce(lambda key, column: key * size + column, tokens.T)
    distinct, inverse = keys.unique(return_inverse=True)
    tokens = tokens.new_empty(len(distinct), tokens.shape[1]).index_put_((inverse,), tokens)
    answers = torch.full((len(queries),), -1)
    answers[wanted] = score_own(model, tokens, metric=prediction()).long()[inverse]
    return answers
