"""Whether an edit carries through 2-hop queries, and what else it moves (Appendix C.3)."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from operator import add

import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.data.graph import CHAIN_SPLITS
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.editing.edit import Edit, Edits
from lmc_interp.editing.probes import find_probes
from lmc_interp.editing.report import KINDS, Report
from lmc_interp.editing.request import Request
from lmc_interp.editing.trials import Trials, co_resident_trials, unrelated_trials
from lmc_interp.engine.metrics import prediction
from lmc_interp.engine.rates import first_failed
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

    def after(trials: Trials, wanted: Bool[Tensor, " trial"]) -> Int[Tensor, " trial"]:
        acting = stacked if joint else replace(stacked, term_of_query=trials.edits[wanted])
        answers = torch.full_like(trials.edits, -1)
        if wanted.any():
            answers[wanted] = score_own(
                model, trials.queries[wanted], acting, metric=prediction()
            ).long()
        return answers

    direct = Trials("direct", torch.arange(len(request.rows)), request.queries, {}, request.targets)
    direct_after = after(direct, torch.ones_like(request.rows, dtype=torch.bool))
    took = direct_after == request.targets

    tails = kg.triples[:, 2].clone()
    for head, relation, tail in model.history.edits:
        tails[kg.find(*torch.tensor(kg.vocab.encode((head, relation))))] = kg.vocab.entity(tail)
    if joint:
        tails[request.rows[took]] = request.targets[took]
    probes = find_probes(kg, request.rows, request.targets, hop, tails)
    parts = [
        direct,
        Trials(
            "probe",
            probes.edits,
            Queries(probes.tokens, kg),
            probes.gates,
            probes.expected,
            probes.splits,
        ),
        *unrelated_trials(kg, request.rows, joint, unrelated, seed),
    ]
    if co_resident and stacked.terms.component == "memory":
        parts.append(co_resident_trials(model, request.rows, stacked.terms, joint))

    trials, kinds = _joined(parts)
    is_direct, is_gated = kinds == KINDS.index("direct"), kinds <= KINDS.index("probe")
    gates = dict(trials.gates)
    before = _answers_before(model, trials.queries, _passing(gates))
    truth, scored = trials.queries.answers, is_gated & _passing(gates) & only_correct
    gates["wrong before"] = scored & (before != truth)
    gates["wrong in a shared model"] = torch.zeros_like(scored)
    for other in others if only_correct else ():
        gates["wrong in a shared model"] |= scored & (
            _answers_before(other, trials.queries, scored) != truth
        )
    of_one_fact = (trials.edits >= 0) & ~is_direct
    gates["its fact is excluded"] = of_one_fact & ~_passing(gates)[is_direct][trials.edits]
    gates["edit failed"] = of_one_fact & ~took[trials.edits]
    answers = after(trials, _passing(gates) & ~is_direct)
    answers[is_direct] = direct_after

    assert trials.splits is not None
    rows = {
        "edit": trials.edits,
        "kind": pd.Categorical.from_codes(kinds.numpy(), KINDS),
        "split": pd.Categorical.from_codes(trials.splits.numpy(), CHAIN_SPLITS),
        "before": before,
        "expected": trials.expected,
        "after": answers,
        "cosine": trials.cosines,
        "excluded": first_failed(gates),
    }
    table = pd.DataFrame({k: v.numpy() if isinstance(v, Tensor) else v for k, v in rows.items()})
    return Report(stacked.facts, trials.queries, table)


def _passing(gates: dict[str, Bool[Tensor, " trial"]]) -> Bool[Tensor, " trial"]:
    return ~torch.stack(list(gates.values())).any(dim=0)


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


def _joined(parts: list[Trials]) -> tuple[Trials, Int[Tensor, " trial"]]:
    """All trials as one batch, in the order of their edits, and each one's index in `KINDS`."""
    edits = torch.cat([part.edits for part in parts])
    order = edits.argsort(stable=True)

    def column(given: Iterable[Tensor | None], missing: float) -> Tensor:
        pieces = zip(given, parts, strict=True)
        filled = [torch.full(part.edits.shape, missing) if v is None else v for v, part in pieces]
        return torch.cat(filled)[order]

    names = dict.fromkeys(name for part in parts for name in part.gates)
    trials = Trials(
        "all",
        edits[order],
        reduce(add, (part.queries for part in parts))[order],
        {name: column((part.gates.get(name) for part in parts), False) for name in names},
        column((part.expected for part in parts), -1),
        column((part.splits for part in parts), -1),
        column((part.cosines for part in parts), torch.nan),
    )
    return trials, column((torch.full_like(p.edits, KINDS.index(p.kind)) for p in parts), -1)
