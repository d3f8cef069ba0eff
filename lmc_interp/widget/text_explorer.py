"""The explorer for a language model: type a fact and some questions, then trace and edit it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import ipywidgets as widgets
lazy import xarray as xr

from lmc_interp.data.facts import Fact
from lmc_interp.data.words import has_words
from lmc_interp.descriptions.views import Model
from lmc_interp.editing.corpus import Corpus
from lmc_interp.editing.edit import Edit
from lmc_interp.editing.joint import edit_jointly
from lmc_interp.editing.strength import failures_counted
from lmc_interp.engine.generation import generate
from lmc_interp.localization.tracing import causal_trace
from lmc_interp.widget import markup
from lmc_interp.widget.markup import DAMAGE, NEUTRAL, SUCCESS, cell, lead, page, section

NEW_TOKENS, MOST_QUESTIONS = 4, 50
_QUESTIONS = (
    "To visit Osaka, you must travel to",
    "Most people in Osaka speak",
    "Kyoto is a city in the country of",
    "The Eiffel Tower is located in the city of",
)


class TextExplorer(widgets.VBox):
    """Made by `explore`. Nothing runs until its button is pressed.

    Attributes:
        edit: The edit on show, or None.
        answers: For each prompt, what the model writes before and after the edit.
        trace: The fact's causal trace, or None.
        code: The lines that give all three.
    """

    def __init__(
        self,
        models: dict[str, Model],
        sources: Mapping[str, str],
        corpus: Corpus | None,
        corpus_source: str,
    ) -> None:
        self.models, self.corpus = models, corpus
        [self._model], [self._source] = models.values(), sources.values()
        self._corpus_argument = "" if corpus is None else f", corpus={corpus_source}"
        wide = {"layout": widgets.Layout(width="40em", max_width="98%")}
        self.subject = widgets.Text("Osaka", description="subject", **wide)
        self.prompt = widgets.Text("{} is a city in the country of", description="prompt", **wide)
        self.answer = widgets.Text("Japan", description="answer", **wide)
        self.to = widgets.Text("Spain", description="new answer", **wide)
        self.questions = widgets.Textarea(
            "\n".join(_QUESTIONS), description="questions", rows=len(_QUESTIONS), **wide
        )
        self.button = widgets.Button(description="Trace and edit", button_style="primary")
        self.button.on_click(self._update)
        self.result, self.details = widgets.HTML(), widgets.HTML()
        fields = [self.subject, self.prompt, self.answer, self.to, self.questions]
        super().__init__([*fields, self.button, self.result, self.details])
        self._clear("Put {} in the subject's place, and one question on each line.")

    def _clear(self, message: str) -> None:
        self.edit: Edit | None = None
        self.trace: xr.DataArray | None = None
        self.answers: dict[str, tuple[str, str]] = {}
        self.code, self.result.value, self.details.value = "", page(lead(message)), ""

    def _update(self, _: Any) -> None:
        self.button.disabled = True
        self._clear("Working. A model's first edit takes minutes, to learn what text to spare.")
        try:
            self._show()
        except Exception as error:  # A notebook hides what a button's callback raises.
            self._clear(f"{type(error).__name__}: {error}")
        finally:
            self.button.disabled = False

    def _show(self) -> None:
        model, to = self._model, self.to.value.strip()
        fact = Fact(*(field.value.strip() for field in (self.subject, self.prompt, self.answer)))
        questions = filter(None, map(str.strip, self.questions.value.splitlines()))
        prompts = list(dict.fromkeys([fact.query, *questions]))
        if len(prompts) > 1 + MOST_QUESTIONS:
            raise ValueError(f"The explorer asks at most {MOST_QUESTIONS} questions.")
        before = generate(model, prompts, max_new_tokens=NEW_TOKENS)
        self.trace = causal_trace(model, fact)
        self.code = self._code(fact, to, prompts)
        self.details.value = page(_trace_html(self.trace, fact), markup.listing(self.code))
        with failures_counted():
            self.edit = edit_jointly(model, fact, to=to, corpus=self.corpus)
        after = generate(model, prompts, self.edit, max_new_tokens=NEW_TOKENS)
        self.answers = dict(zip(prompts, zip(before, after, strict=True), strict=True))
        self.result.value = page(
            lead(_sentence(fact, to, bool(self.edit.succeeded), self.answers)),
            _answers_html(fact, to, self.answers),
        )

    def _code(self, fact: Fact, to: str, prompts: Sequence[str]) -> str:
        listed = "".join(f"        {prompt!r},\n" for prompt in prompts)
        return (
            "import lmc_interp as li\n\n"
            "def try_edit(model):\n"
            f"    fact = li.Fact({fact.head!r}, {fact.relation!r}, {fact.tail!r})\n"
            f"    prompts = [\n{listed}    ]\n"
            f"    edit = li.edit_jointly(model, fact, to={to!r}{self._corpus_argument})\n"
            f"    before = li.generate(model, prompts, max_new_tokens={NEW_TOKENS})\n"
            f"    after = li.generate(model, prompts, edit, max_new_tokens={NEW_TOKENS})\n"
            "    return li.causal_trace(model, fact), dict(zip(prompts, zip(before, after)))\n\n"
            f"trace, answers = try_edit({self._source})\n"
            'print(*answers.items(), sep="\\n")\n'
            "li.plot.trace(trace)"
        )


def _sentence(fact: Fact, to: str, took: bool, answers: Mapping[str, tuple[str, str]]) -> str:
    _, *questions = answers
    text = f"“{fact.query}” was edited from {fact.tail} to {to}, and the edit "
    text += "takes." if took else "does not take."
    for is_about_it, kind in ((True, f"about {fact.head}"), (False, "about other things")):
        own = [answers[each] for each in questions if has_words(each, fact.head) == is_about_it]
        if own:
            changed = sum(_has_changed(before, after, to) for before, after in own)
            text += f" Answers {kind} that change: {changed} of {len(own)}."
    return text


def _has_changed(before: str, after: str, to: str) -> bool:
    """A slight change can reword all that follows an answer, so only its start is compared."""
    first_words = [re.findall(r"\w+", text)[:1] for text in (before, after)]
    return first_words[0] != first_words[1] or has_words(before, to) != has_words(after, to)


def _answers_html(fact: Fact, to: str, answers: Mapping[str, tuple[str, str]]) -> str:
    def cells(prompt: str, before: str, after: str) -> list[str]:
        if not _has_changed(before, after, to):
            verdict = cell("unchanged" if before == after else "starts the same")
        elif not has_words(prompt, fact.head):
            verdict = cell("damage: it should have stayed", DAMAGE, 0.6)
        elif has_words(after, to):
            verdict = cell("gives the new answer", SUCCESS, 0.6)
        else:
            verdict = cell("changed", NEUTRAL, 0.4)
        return [cell(before), cell(after), verdict]

    rows = ((prompt, cells(prompt, *both)) for prompt, both in answers.items())
    return markup.table("answers", ["prompt", "before", "after", ""], rows)


def _trace_html(trace: xr.DataArray, fact: Fact) -> str:
    grid = trace.isel(query=0).transpose("pos", "layer")
    clean, corrupted = float(grid["clean"]), float(grid["corrupted"])
    gains = (grid.to_numpy() - corrupted).clip(min=0)
    shares = gains / (gains.max() or 1)
    rows = (
        (token, [cell(f"{value:.2f}", NEUTRAL, share) for value, share in zip(*own, strict=True)])
        for token, *own in zip(grid["token"].data.tolist(), grid.data, shares, strict=True)
    )
    return section(
        "Where the model recalls the fact",
        f"Noise on the subject takes the probability of “{fact.tail}” from {clean:.2f} to "
        f"{corrupted:.2f}. This is the probability when one token's residual is put back, after "
        "one layer.",
        markup.table("trace", ["layer", *grid["layer"].data.tolist()], rows),
    )
