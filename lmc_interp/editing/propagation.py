"""Whether an edit carries through compositions, and what else it moves (Appendix C.3)."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from jaxtyping import Int
from torch import Tensor

from lmc_interp.data.queries import QueriesLike
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.editing.corpus import Corpus
from lmc_interp.editing.edit import Edit, Edits, retargets
from lmc_interp.editing.graph_questions import GraphQuestions
from lmc_interp.editing.perplexity import perplexity_of
from lmc_interp.editing.report import Report
from lmc_interp.editing.request import Request
from lmc_interp.editing.text_questions import Probes, TextQuestions
from lmc_interp.editing.trials import Questions
from lmc_interp.engine.variant import merged_edits
from lmc_interp.errors import require_count
from lmc_interp.interventions.deltas import Terms


def propagation(
    model: Model,
    edit: Edit | Edits | Sequence[Edit],
    *,
    hop: int = 1,
    hops: int = 2,
    probes: Probes = None,
    shared_with: Iterable[Model] = (),
    only_correct: bool = True,
    only_direct: bool = True,
    unrelated: int | QueriesLike = 50,
    co_resident: bool = True,
    seed: int = 0,
    new_tokens: int = 6,
    text: Corpus | None = None,
    text_tokens: int = 1024,
) -> Report:
    """Measure whether an edit takes, whether 2-hop answers follow it, and what else moves.

    It takes one edit, several that act together, or many alternatives to judge one by one.

    In the gated measures, a probe counts only if the edit implies another answer to it, the model
    answered it and the edited fact correctly before, and the direct query now gives the new tail.
    `report.excluded` counts the rest.

    Args:
        model: The model that the edit was made for, not a copy with it baked in.
        edit: From any editor, or from `difference`. Those in a list act together.
        hop: Which hop of a graph's probes the edited fact is, counted from 1.
        hops: How many hops they have.
        probes: For a language model, `read_cases`'s cases, or `TextProbes` for each or for all.
        shared_with: Models that must also have been right before, for a probe set shared by all.
        only_correct: If False, facts and probes count even if they were answered wrongly before.
        only_direct: If False, queries count even if their edit did not take.
        unrelated: How many atomic and how many held-out 2-hop queries to draw, the same for every
            edit; or the queries themselves.
        co_resident: Also run every fact that shares the edited expert.
        seed: Draws the unrelated queries.
        new_tokens: In free generation, an answer must start within so many. 0 generates nothing.
        text: A corpus to take the perplexity on; by default text that the model writes.
        text_tokens: How much of it. 0 takes no perplexity.

    Returns:
        A `Report`, with each rate and each query.
    """
    require_count("new_tokens", new_tokens, least=0)
    require_count("text_tokens", text_tokens, least=0)
    view, edits = view_of(model), _listed(edit)
    request = _request_of(view, edits, are_alternatives=isinstance(edit, Edits))
    joint = not isinstance(edit, Edits) and len(request.facts) > 1

    def acting(owners: Int[Tensor, " trial"]) -> list[Edit]:
        return [replace(edits[0], term_of_query=owners)] if isinstance(edit, Edits) else edits

    took = request.succeeds(*acting(torch.arange(len(request.facts))))
    others, kg = [view_of(other) for other in shared_with if other is not model], request.queries.kg
    questions: Questions
    if kg is None:
        if (hop, hops) != (1, 2) or others:
            raise ValueError("hop, hops and shared_with need a graph. Give `probes` instead.")
        questions = TextQuestions(
            request, took, joint=joint, probes=probes, unrelated=unrelated, new_tokens=new_tokens
        )
    else:
        if probes is not None or text is not None:
            raise ValueError("`probes` and `text` are for language models; a graph gives its own.")
        if any(other.task.vocabulary.kg != kg for other in others):
            raise ValueError("Models can share a probe set only if they have the same graph.")
        routed = _routed_terms(edits, len(request.facts)) if co_resident else None
        questions = GraphQuestions(
            request,
            took & joint,
            joint=joint,
            hop=hop,
            hops=hops,
            unrelated=unrelated,
            routed=routed,
            seed=seed,
        )

    trials = questions.trials
    before = questions.before(view, trials.passing)
    if only_correct:
        scored = (trials.are("direct") | trials.are("probe")) & trials.passing
        elsewhere = torch.zeros_like(scored)
        for other in others:
            elsewhere |= questions.before(other, scored).is_wrong
        trials = trials.gated(
            {"wrong before": before.is_wrong, "wrong in a shared model": elsewhere}
        )
    trials = trials.gated_on_their_facts(~took & only_direct)
    after = questions.after(acting, trials.passing | trials.are("direct"), before)
    has_perplexity = kg is None and view.description.is_causal and not isinstance(edit, Edits)
    perplexity = (
        perplexity_of(view, edits, text, text_tokens) if has_perplexity and text_tokens else None
    )
    return Report.of(
        request.facts, questions, trials, {"before": before, "after": after}, perplexity
    )


def _listed(edit: Edit | Edits | Sequence[Edit]) -> list[Edit]:
    listed = (
        [edit.stacked] if isinstance(edit, Edits) else [edit] if isinstance(edit, Edit) else edit
    )
    if (
        not isinstance(listed, list | tuple)
        or not listed
        or not all(isinstance(e, Edit) for e in listed)
    ):
        raise TypeError(f"Expected an edit, or a list of edits to act together, not {edit!r}.")
    return list(listed)


def _request_of(view: View, edits: list[Edit], *, are_alternatives: bool) -> Request:
    """Refuses edits that were made for another model, or that are baked into this one."""
    facts = [fact for edit in edits for fact in edit.facts]
    if not facts:
        raise ValueError("This edit has no facts left to measure.")
    for edit in edits:
        edit.origin.check(view)
        merged_edits(view, [retargets(edit.facts, edit.to)])
    request = Request.of(view, facts, tuple(names for edit in edits for names in edit.names))
    return request if are_alternatives else request.distinct()


def _routed_terms(edits: list[Edit], n_facts: int) -> Terms | None:
    """Each fact's term, if all have just one, at one read of a memory with experts."""
    if not all(edit.is_routed for edit in edits):
        return None
    terms = Terms.joined([edit.terms for edit in edits])
    return terms if len(terms) == n_facts and len(terms.layers.unique()) == 1 else None
