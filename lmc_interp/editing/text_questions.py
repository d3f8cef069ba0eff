"""The prompts that test edits of a language model. The published measures count them all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from numbers import Integral

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.data.answers import NO_TOKEN, Answers
from lmc_interp.data.facts import SLOT
from lmc_interp.data.queries import QueriesLike
from lmc_interp.data.words import has_words
from lmc_interp.descriptions.view import View
from lmc_interp.editing.cases import Case, Cases, TextProbes
from lmc_interp.editing.request import Request
from lmc_interp.editing.trials import WHOLE_EDIT, Acting, Replies, Trials, joined
from lmc_interp.engine.answers import aliases_in
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.generation import generate
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.measuring import measure
from lmc_interp.engine.metrics import flips_to, log_probability, prediction
from lmc_interp.engine.sweep import score_in_parts
from lmc_interp.engine.variant import Variant

Probes = Cases | Case | TextProbes | Sequence[TextProbes] | None
# Probes, with the numbers of the edited facts that they test and the new tail that they expect.
_Probed = tuple[tuple[int, ...], tuple[str, ...], TextProbes]


@dataclass(frozen=True)
class _Prompt:
    """One row of the trials. The wordings of one question share its number."""

    kind: str
    edits: tuple[int, ...]
    text: str
    old: Sequence[str]
    new: Sequence[str]
    question: int
    place: str | None = None


class TextQuestions:
    """Each fact's own prompt, and its probes.

    Args:
        took: Whether each fact's edit succeeded.
        joint: Whether the facts were edited together.
        new_tokens: For how many tokens free generation may put off an answer.
    """

    def __init__(
        self,
        request: Request,
        took: Bool[Tensor, " edit"],
        *,
        joint: bool,
        probes: Probes,
        unrelated: int | QueriesLike,
        new_tokens: int,
    ) -> None:
        self.request, self.new_tokens, task = request, new_tokens, request.view.task
        prompts = list(_prompts(request, _cases(request, probes, joint)))
        self.splits: Sequence[str] = sorted(
            {prompt.place for prompt in prompts if prompt.place is not None}
        )
        queries, by_kind = task.queries([prompt.text for prompt in prompts]), {}
        for kind in dict.fromkeys(prompt.kind for prompt in prompts):
            rows, own = zip(*((n, p) for n, p in enumerate(prompts) if p.kind == kind), strict=True)
            columns = {
                "prompt": rows,
                "question": [prompt.question for prompt in own],
                "split": [self.splits.index(p.place) if p.place else -1 for p in own],
            }
            others_failed = torch.tensor([not took[list(p.edits[1:])].all() for p in own])
            by_kind[kind] = Trials(
                torch.tensor([prompt.edits[0] for prompt in own]),
                queries[list(rows)],
                {"another of its edits failed": others_failed},
                {name: torch.tensor(values) for name, values in columns.items()},
            )
        parts = list(by_kind.items())
        if not isinstance(unrelated, Integral):  # There is no graph to draw them from.
            others = task.queries(unrelated)  # type: ignore[arg-type]
            owners = torch.tensor([WHOLE_EDIT]) if joint else torch.arange(len(request.facts))
            repeated = others[torch.arange(len(others)).repeat(len(owners))]
            parts.append(
                ("unrelated 1-hop", Trials(owners.repeat_interleave(len(others)), repeated))
            )
        self.trials = joined(parts)
        self._has_answers = ~self.trials.are("unrelated 1-hop")
        self._asked = [
            prompts[n] for n in self.trials.columns["prompt"][self._has_answers].tolist()
        ]
        self._queries = self.trials.queries[self._has_answers]
        self._old = task.answers([prompt.old for prompt in self._asked], self._queries)
        self._new = task.answers([prompt.new for prompt in self._asked], self._queries)
        self._forgets = request.forgets[self.trials.edits[self._has_answers]]
        self.long_names: Mapping[int, str] = {}
        self._old_ids, self._new_ids = self._numbered(self._old, self._new)
        self.trials.columns["expected"][self._has_answers] = self._new_ids.where(~self._forgets, -1)

    def before(self, view: View, wanted: Bool[Tensor, " trial"]) -> Replies:
        return self._replies(lambda _: [])

    def after(self, acting: Acting, wanted: Bool[Tensor, " trial"], before: Replies) -> Replies:
        replies = self._replies(acting)
        replies.columns["generated"] = self._for_all(self._generated(acting), torch.nan)
        return replies

    def _replies(self, acting: Acting) -> Replies:
        """A margin is the new answer's lead over the old, in log probability for each token."""
        view, trials, has_answers = self.request.view, self.trials, self._has_answers
        old, new = self._old.main, self._new.main
        metrics = [
            prediction(),
            flips_to(self._old),
            flips_to(self._new),
            log_probability(old),
            log_probability(new),
        ]
        variant = Variant.bind(view, acting(trials.edits[has_answers]))
        with own_batches():
            top, is_old, is_new, of_old, of_new = measure(
                view, self._queries, [variant], 1, metrics
            )[:, 0]
        said = self._new_ids.where(is_new > 0, self._old_ids.where(is_old > 0, top.long()))
        said = self._for_all(said, -1)
        if not has_answers.all():
            said[~has_answers] = self._unrelated_answers(acting(trials.edits[~has_answers]))
        is_replaced = self._old_ids != self._new_ids
        margins = (of_new / _lengths(new) - of_old / _lengths(old)).where(is_replaced, torch.nan)
        by_margin = (trials.are("paraphrase") | trials.are("neighbour"))[has_answers]
        is_wrong = torch.where(
            by_margin, margins >= 0, (is_old == 0) & (is_replaced | self._forgets)
        )
        return Replies(
            said, self._for_all(is_wrong, False), {"margin": self._for_all(margins, torch.nan)}
        )

    def _unrelated_answers(self, changes: Sequence[Intervention]) -> Int[Tensor, " unrelated"]:
        view, queries = self.request.view, self.trials.queries[~self._has_answers]
        if changes:
            return score_in_parts(view, queries, *changes, metric=prediction()).long()
        # Each alternative is asked the same prompts, and the unedited model needs each only once.
        distinct, places = queries.tokens.unique(dim=0, return_inverse=True)
        return score_in_parts(view, queries.like(distinct), metric=prediction()).long()[places]

    def _generated(self, acting: Acting) -> Float[Tensor, " asked"]:
        """Whether what the model writes holds the new answer, or lacks a forgotten one."""
        view, outcomes = self.request.view, torch.full((len(self._asked),), torch.nan)
        if not self.new_tokens or not view.description.is_causal:
            return outcomes
        is_asked, lengths = (
            ~self.trials.are("neighbour")[self._has_answers],
            _lengths(self._new.main),
        )
        edits = self.trials.edits[self._has_answers]
        for length in lengths[is_asked].unique().tolist():
            [rows] = (is_asked & (lengths == length)).nonzero(as_tuple=True)
            queries = self._queries[rows]
            room = (view.description.most_tokens or torch.inf) + 1 - int(queries.lengths.max())
            with own_batches():
                texts = generate(
                    view,
                    queries,
                    *acting(edits[rows]),
                    max_new_tokens=int(min(length + self.new_tokens - 1, room)),
                )
            for row, text in zip(rows.tolist(), texts, strict=True):
                is_there = any(has_words(text, name) for name in self._asked[row].new)
                outcomes[row] = is_there != self._forgets[row]
        return outcomes

    def _for_all(self, values: Tensor, elsewhere: float) -> Tensor:
        whole = values.new_full(self._has_answers.shape, elsewhere)
        return whole.masked_scatter(self._has_answers, values)

    def _numbered(self, *sets: Answers) -> list[Int[Tensor, " asked"]]:
        """Each main answer as its token or, if it has several, as a number past the vocabulary."""
        numbers: dict[tuple[int, ...], int] = {}
        d_vocab = self.request.view.description.d_vocab

        def number(tokens: tuple[int, ...]) -> int:
            return (
                tokens[0]
                if len(tokens) == 1
                else numbers.setdefault(tokens, d_vocab + len(numbers))
            )

        numbered = [
            torch.tensor([number(tokens) for [tokens] in answers.main.tolist()]) for answers in sets
        ]
        decode = self._queries.tokenizer.decode
        self.long_names = {number: decode(tokens) for tokens, number in numbers.items()}
        return numbered


def _lengths(answers: Answers) -> Int[Tensor, " answer"]:
    return (answers.tokens != NO_TOKEN).sum(dim=1)


def _cases(request: Request, probes: Probes, joint: bool) -> list[_Probed]:
    if not isinstance(probes, Cases | Case):
        listed = (
            [probes or TextProbes()] * len(request.facts)
            if isinstance(probes, TextProbes | None)
            else list(probes)
        )
        if len(listed) != len(request.facts):
            raise ValueError(
                f"There are {len(listed)} sets of probes for {len(request.facts)} edits."
            )
        return [((n,), request.names[n], own) for n, own in enumerate(listed)]
    numbers, found = {(f.head, f.relation): n for n, f in enumerate(request.facts)}, []
    for case in [probes] if isinstance(probes, Case) else probes:
        for fact in case.facts:
            if (fact.head, fact.relation) not in numbers:
                raise ValueError(f"The edit does not change '{fact}', which {case.name} tests.")
        if len(case.facts) > 1 and not joint:
            raise ValueError(f"{case.name} needs its {len(case.facts)} facts edited together.")
        edits = tuple(numbers[fact.head, fact.relation] for fact in case.facts)
        names = request.names[edits[0]]
        # An overruled case is still asked for its own tail, as it is in published figures.
        found.append(
            (edits, names if names[0] in (case.tails[0], "") else case.tails[:1], case.probes)
        )
    return found


def _prompts(request: Request, cases: list[_Probed]) -> Iterator[_Prompt]:
    questions = count()
    for number, (fact, names) in enumerate(zip(request.facts, request.names, strict=True)):
        new = fact.answers if request.forgets[number] else names
        yield _Prompt("direct", (number,), fact.query, fact.answers, new, next(questions))
    for edits, names, probes in cases:
        fact = request.facts[edits[0]]
        new = fact.answers if request.forgets[edits[0]] else names
        # Without two tails to compare, a neighbour can only be asked to keep its answer.
        of_neighbours = "neighbour" if request.replaces[edits[0]] else "unrelated 1-hop"
        kinds = (
            ("paraphrase", probes.paraphrases),
            (of_neighbours, probes.neighbours),
            ("unrelated 1-hop", probes.unrelated),
        )
        for kind, texts in kinds:
            for text in texts:
                yield _Prompt(
                    kind,
                    edits[:1],
                    text.replace(SLOT, fact.head),
                    fact.answers,
                    new,
                    next(questions),
                )
        for wordings, old, expected in probes.two_hop:
            answers, question = (aliases_in(old), aliases_in(expected)), next(questions)
            for text in [wordings] if isinstance(wordings, str) else wordings:
                yield _Prompt(
                    "probe", edits, text.replace(SLOT, fact.head), *answers, question, probes.place
                )
