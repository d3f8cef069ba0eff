"""What an edit of a language model does to prompts that the user wrote."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import torch
from torch import Tensor

from lmc_interp.data.answers import Answers
from lmc_interp.data.facts import SLOT
from lmc_interp.data.queries import QueriesLike
from lmc_interp.editing.edit import Edit
from lmc_interp.editing.report import Report
from lmc_interp.editing.request import Request
from lmc_interp.editing.trials import Trials, joined
from lmc_interp.engine.answers import aliases_in
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.measuring import measure
from lmc_interp.engine.metrics import flips_to, logit_diff, prediction
from lmc_interp.engine.variant import Variant

Answer = str | Collection[str]


@dataclass(frozen=True, kw_only=True)
class TextProbes:
    """Prompts that test the edit of one fact. In any of them, "{}" stands for the fact's head.

    Attributes:
        paraphrases: Other ways to ask for the fact. They should now prefer the new tail.
        neighbours: Prompts about other subjects with the old tail. They should still prefer it.
        two_hop: (prompt, old answer, new answer) for questions that pass through the fact. A set
            or a list in place of an answer gives its aliases.
    """

    paraphrases: Sequence[str] = ()
    neighbours: Sequence[str] = ()
    two_hop: Sequence[tuple[str, Answer, Answer]] = ()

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
    view, (trials, asked) = request.view, _trials(request, probes, unrelated)
    numbers = trials.columns["question"]
    has_answers = numbers >= 0
    old, new = (answers[numbers.clamp(min=0)] for answers in asked)
    long_names: dict[str, int] = {}
    old_ids, new_ids = (
        _numbered(request, answers, long_names).where(has_answers, -1) for answers in (old, new)
    )

    def run(variant: Variant) -> tuple[Tensor, Tensor, Tensor]:
        """Each query's answer, whether that is the old one, and the new one's lead over it."""
        metrics = [prediction(), flips_to(old), flips_to(new), logit_diff(new, old)]
        with own_batches():
            top, is_old, is_new, margin = measure(view, trials.queries, [variant], 1, metrics)[:, 0]
        said = old_ids.where(has_answers & (is_old > 0), top.long())
        said = new_ids.where(has_answers & (is_new > 0), said)
        return said, is_old > 0, margin.where(has_answers, torch.nan)

    before, was_old, margin_before = run(Variant())
    after, _, margin_after = run(Variant.bind(view, replace(edits, term_of_query=trials.edits)))
    by_margin = trials.are("paraphrase") | trials.are("neighbour")
    wrong = torch.where(by_margin, margin_before >= 0, ~was_old) & has_answers & only_correct
    failed = (after != new_ids)[trials.are("direct")] & only_direct
    trials = trials.gated({"wrong before": wrong}).gated_on_their_facts(failed)
    columns = {"expected": new_ids, "margin_before": margin_before, "margin_after": margin_after}
    trials = replace(trials, columns=trials.columns | columns)
    report = Report.of(request.facts, trials, before, after)
    return replace(report, long_names={number: name for name, number in long_names.items()})


def _numbered(request: Request, answers: Answers, long_names: dict[str, int]) -> Tensor:
    """Each main answer as its token or, if it has several, as a number past the vocabulary."""
    main, d_vocab = answers.main, request.view.description.d_vocab
    texts = request.queries.like(main.tokens).text
    return torch.tensor(
        [
            tokens[0]
            if len(tokens) == 1
            else long_names.setdefault(text, d_vocab + len(long_names))
            for [tokens], text in zip(main.tolist(), texts, strict=True)
        ]
    )


def _trials(
    request: Request, probes: TextProbes | Sequence[TextProbes] | None, unrelated: int | QueriesLike
) -> tuple[Trials, list[Answers]]:
    """The trials, and the old and the new answers of the questions that they point to."""
    task, count = request.view.task, len(request.facts)
    probes = probes or TextProbes()
    listed = [probes] * count if isinstance(probes, TextProbes) else list(probes)
    if len(listed) != count:
        raise ValueError(f"There are {len(listed)} sets of probes for {count} edits.")
    asked: list[tuple[str, int, str, list[str], list[str]]] = []
    for edit, (fact, to, own) in enumerate(zip(request.facts, request.names, listed, strict=True)):
        questions: dict[str, Sequence[tuple[str, Answer, Answer]]] = {
            "direct": [(fact.relation, fact.answers, to)],
            "paraphrase": [(prompt, fact.answers, to) for prompt in own.paraphrases],
            "neighbour": [(prompt, fact.answers, to) for prompt in own.neighbours],
            "probe": own.two_hop,
        }
        asked += [
            (kind, edit, prompt.replace(SLOT, fact.head), aliases_in(old), aliases_in(new))
            for kind, each in questions.items()
            for prompt, old, new in each
        ]
    kinds, edits, prompts, olds, news = zip(*asked, strict=True)
    queries, by_kind = task.queries(prompts), {}
    for kind in dict.fromkeys(kinds):
        own_rows = torch.tensor([row for row, each in enumerate(kinds) if each == kind])
        columns = {"question": own_rows}
        by_kind[kind] = Trials(torch.tensor(edits)[own_rows], queries[own_rows], columns=columns)
    if not isinstance(unrelated, Integral):  # There is no graph to draw them from.
        others = task.queries(unrelated)  # type: ignore[arg-type]
        owners = torch.arange(count).repeat_interleave(len(others))
        by_kind["unrelated 1-hop"] = Trials(owners, others[torch.arange(len(others)).repeat(count)])
    return joined(by_kind), [task.answers(names, queries) for names in (olds, news)]
