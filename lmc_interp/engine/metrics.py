"""Per-query measures of a run, which a sweep can take a piece at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from lmc_interp.engine.answers import AnswersLike
from lmc_interp.engine.verdict import Verdict


@dataclass(frozen=True, eq=False)
class Metric:
    """A measure that can be taken of any part of the queries at a time.

    Attributes:
        measure: A function of the predicted tokens, and of a `Verdict` on each of `answers`. If it
            needs "logits", a function of a `Result`.
        needs: How much it looks at: only a "difference" of scores, the "top" token, a
            "probability", or all the "logits".
    """

    name: str
    measure: Callable[..., Shaped[Tensor, " query"]]
    answers: tuple[AnswersLike, ...] = ()
    needs: Literal["difference", "top", "probability", "logits"] = "logits"

    def __repr__(self) -> str:
        return f"Metric({self.name!r})"


def correct() -> Metric:
    """Ask whether the model gives the true answer: the graph's, or a fact's tail.

    Returns:
        A yes-or-no metric.
    """
    return Metric("correct", _says, (None,), "top")


def flips_to(answers: AnswersLike) -> Metric:
    """Ask whether the model gives these answers; for donor queries, the donors' answers.

    Returns:
        A yes-or-no metric.
    """
    return Metric("flipped", _says, (answers,), "top")


def changes_from(answers: AnswersLike = None) -> Metric:
    """Ask whether the model gives anything but these answers, by default the true ones.

    Returns:
        A yes-or-no metric.
    """
    return Metric("changed", lambda top, verdict: ~_says(top, verdict), (answers,), "top")


def probability(of: AnswersLike = None) -> Metric:
    """Measure how likely these answers are, with all their tokens; by default the true ones.

    Returns:
        A metric.
    """
    return Metric("probability", lambda _, verdict: verdict.score.exp(), (of,), "probability")


def log_probability(of: AnswersLike = None) -> Metric:
    """Measure the logarithm of `probability`.

    Returns:
        A metric.
    """
    return Metric("log probability", lambda _, verdict: verdict.score, (of,), "probability")


def logit_diff(of: AnswersLike, minus: AnswersLike = None) -> Metric:
    """Measure the logit of some answers less that of others, by default the true ones.

    For answers of several tokens it is the difference of their log probabilities.

    Returns:
        A metric.
    """
    return Metric("logit difference", lambda _, a, b: a.score - b.score, (of, minus), "difference")


def prediction() -> Metric:
    """Ask which token the model predicts.

    Returns:
        A metric that gives the token's id.
    """
    return Metric("prediction", lambda top: top, (), "top")


def _says(top: Int[Tensor, " query"], verdict: Verdict) -> Bool[Tensor, " query"]:
    return verdict.is_said(top)
