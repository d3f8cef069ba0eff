"""What an edit of a language model does to prompts that the user wrote."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import torch

from lmc_interp.data.queries import QueriesLike
from lmc_interp.editing.edit import Edit
from lmc_interp.editing.report import Report
from lmc_interp.editing.request import Request
from lmc_interp.editing.trials import Trials, joined
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.measuring import measure
from lmc_interp.engine.metrics import logit_diff, prediction
from lmc_interp.engine.variant import Variant


@dataclass(frozen=True, kw_only=True)
class TextProbes:
    """Prompts that test the edit of one fact. In any of them, "{}" stands for the fact's head.

    Attributes:
        paraphrases: Other ways to ask for the fact. They should now prefer the new tail.
        neighbours: Prompts about other subjects with the old tail. They should still prefer it.
        two_hop: (prompt, old answer, new answer) for questions that pass through the fact.
    """

    paraphrases: Sequence[str] = ()
    neighbours: Sequence[str] = ()
    two_hop: Sequence[tuple[str, str, str]] = ()

    def __post_init__(self) -> None:
        if isinstance(self.paraphrases, str) or isinstance(self.neighbours, str):
            raise TypeError("Paraphrases and neighbours are lists of prompts, not one string.")
        for question in self.two_hop:
            if isinstance(question, str) or len(question) != 3:
                raise TypeError(f"Expected (prompt, old answer, new answer), not {question!r}.")


def text_report(
    request: Request,
    edits: Edit,
    probes: TextProbes | Sequence[TextProbes] | None,
    unrelated: int | QueriesLike,
    only_correct: bool,
    only_direct: bool,
) -> Report:
    """Run each fact's prompts before and after its own edit."""
    view, trials = request.view, _trials(request, probes, unrelated)
    old, new = trials.columns["old"], trials.columns["expected"]
    metrics = [prediction(), logit_diff(new.clamp(min=0), old.clamp(min=0))]
    edited = Variant.bind(view, replace(edits, term_of_query=trials.edits))
    with own_batches():
        (before, margin_before), (after, margin_after) = (
            measure(view, trials.queries, [variant], 1, metrics)[:, 0]
            for variant in (Variant(), edited)
        )
    by_margin = trials.are("paraphrase") | trials.are("neighbour")
    wrong = torch.where(by_margin, margin_before >= 0, before != old) & (old >= 0) & only_correct
    failed = (after != new)[trials.are("direct")] & only_direct
    trials = trials.gated({"wrong before": wrong}).gated_on_their_facts(failed)
    margins = {"margin_before": margin_before, "margin_after": margin_after}
    columns = trials.columns | {name: m.where(old >= 0, torch.nan) for name, m in margins.items()}
    trials = replace(trials, columns=columns)
    return Report.of(request.facts, trials, before.long(), after.long())


def _trials(
    request: Request, probes: TextProbes | Sequence[TextProbes] | None, unrelated: int | QueriesLike
) -> Trials:
    view, count = request.view, len(request.facts)
    probes = probes or TextProbes()
    listed = [probes] * count if isinstance(probes, TextProbes) else list(probes)
    if len(listed) != count:
        raise ValueError(f"There are {len(listed)} sets of probes for {count} edits.")
    asked: dict[str, list[tuple[int, str, str, str]]] = {}
    for edit, (fact, to, own) in enumerate(zip(request.facts, request.to, listed, strict=True)):
        questions = {
            "direct": [(fact.query, fact.tail, to)],
            "paraphrase": [(prompt, fact.tail, to) for prompt in own.paraphrases],
            "neighbour": [(prompt, fact.tail, to) for prompt in own.neighbours],
            "probe": own.two_hop,
        }
        for kind, each in questions.items():
            for prompt, old, new in each:
                asked.setdefault(kind, []).append((edit, prompt.replace("{}", fact.head), old, new))
    by_kind = {}
    for kind, rows in asked.items():
        edits, prompts, olds, news = map(list, zip(*rows, strict=True))
        queries = view.task.queries(prompts)
        columns = {
            "old": view.task.tokens(olds, queries),
            "expected": view.task.tokens(news, queries),
        }
        by_kind[kind] = Trials(torch.tensor(edits), queries, columns=columns)
    if not isinstance(unrelated, Integral):  # There is no graph to draw them from.
        queries = view.task.queries(unrelated)  # type: ignore[arg-type]
        owners = torch.arange(count).repeat_interleave(len(queries))
        by_kind["unrelated 1-hop"] = Trials(owners, queries.like(queries.tokens.repeat(count, 1)))
    return joined(by_kind)
