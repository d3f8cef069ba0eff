"""Per-query measures of a run, which a sweep can take a piece at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from lmc_interp.data.queries import Queries, require_in_vocabulary, token_tensor
from lmc_interp.descriptions.view import View
from lmc_interp.engine.result import Result
from lmc_interp.engine.run import run
from lmc_interp.errors import require_one_each

# Queries stand for their true answers or, without a graph, the model's own; a result stands
# for its predictions.
Answers = Queries | Result | str | Sequence[str] | int | Tensor | None
Tokens = Int[Tensor, " query"]


@dataclass(frozen=True, eq=False)
class Metric:
    """A function of a result and of some answer tokens for each of its queries."""

    name: str
    measure: Callable[..., Shaped[Tensor, " query"]]
    answers: tuple[Answers, ...] = ()

    def __repr__(self) -> str:
        return f"Metric({self.name!r})"

    def tokens(self, view: View, queries: Queries) -> list[Tokens]:
        """The answers as token ids, one per query."""
        return [answer_tokens(view, queries, answers) for answers in self.answers]


def correct() -> Metric:
    """Whether the prediction is the graph's answer."""
    return Metric("correct", _predicts, (None,))


def flips_to(answers: Answers) -> Metric:
    """Whether the prediction is these answers; for donor queries, the donors' answers."""
    return Metric("flipped", _predicts, (answers,))


def changes_from(answers: Answers = None) -> Metric:
    """Whether the prediction is anything but these answers, by default the graph's."""
    return Metric("changed", lambda result, tokens: ~_predicts(result, tokens), (answers,))


def probability(of: Answers = None) -> Metric:
    """The probability of these answers, by default the graph's, over the whole vocabulary."""
    return Metric("probability", _probability, (of,))


def logit_diff(of: Answers, minus: Answers = None) -> Metric:
    """The logit of some answers less that of others, by default the graph's."""
    return Metric("logit difference", _logit_diff, (of, minus))


def prediction() -> Metric:
    """The predicted token's id."""
    return Metric("prediction", lambda result: result.predictions)


def _predicts(result: Result, tokens: Tokens) -> Tensor:
    return result.predictions == tokens


def _logit(result: Result, tokens: Tokens) -> Float[Tensor, " query"]:
    return result.answer_logits.gather(1, tokens[:, None])[:, 0].double()


def _probability(result: Result, tokens: Tokens) -> Float[Tensor, " query"]:
    logits = result.answer_logits
    precise = torch.promote_types(logits.dtype, torch.float32)
    return logits.softmax(dim=1, dtype=precise).gather(1, tokens[:, None])[:, 0]


def _logit_diff(result: Result, of: Tokens, minus: Tokens) -> Float[Tensor, " query"]:
    return _logit(result, of) - _logit(result, minus)


def answer_tokens(view: View, queries: Queries, answers: Answers) -> Tokens:
    """The token id that `answers` stands for in each query, on the model's device."""
    if isinstance(answers, Queries) and not view.task.knows_answers:
        answers = run(view, answers)
    if answers is None:
        tokens = view.task.true_answers(queries)
    elif isinstance(answers, Queries):
        tokens = view.task.true_answers(view.task.queries(answers))
    elif isinstance(answers, Result):
        view.task.queries(answers.queries)
        tokens = answers.predictions
    elif isinstance(answers, Tensor | int):
        tokens = torch.as_tensor(answers)
    else:
        names = [answers] * len(queries) if isinstance(answers, str) else list(answers)
        require_one_each(len(names), "answers", len(queries))
        tokens = view.task.tokens(names, queries)
    if tokens.ndim > 1:
        raise ValueError(f"Answers are one token per query, not shape {list(tokens.shape)}.")
    tokens = tokens.expand(len(queries)) if tokens.ndim == 0 else tokens
    require_one_each(len(tokens), "answers", len(queries))
    require_in_vocabulary(token_tensor(tokens, None), view.description.d_vocab)
    return tokens.to(view.device, torch.long)
