"""Per-query measures of a run, which a sweep can take a piece at a time."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Bool, Shaped
from torch import Tensor

from lmc_interp.engine.answers import AnswersLike
from lmc_interp.engine.result import Result
from lmc_interp.engine.verdict import Verdict


@dataclass(frozen=True, eq=False)
class Metric:
    """A function of a result, and of its `Verdict` on each of some sets of answers."""

    name: str
    measure: Callable[..., Shaped[Tensor, " query"]]
    answers: tuple[AnswersLike, ...] = ()

    def __repr__(self) -> str:
        return f"Metric({self.name!r})"


def correct() -> Metric:
    """Whether the model gives the true answer: the graph's, or a fact's tail."""
    return Metric("correct", _says, (None,))


def flips_to(answers: AnswersLike) -> Metric:
    """Whether the model gives these answers; for donor queries, the donors' answers."""
    return Metric("flipped", _says, (answers,))


def changes_from(answers: AnswersLike = None) -> Metric:
    """Whether the model gives anything but these answers, by default the true ones."""
    return Metric("changed", lambda result, verdict: ~_says(result, verdict), (answers,))


def probability(of: AnswersLike = None) -> Metric:
    """The probability of these answers, by default the true ones, with all their tokens."""
    return Metric("probability", lambda _, verdict: verdict.probability, (of,))


def log_probability(of: AnswersLike = None) -> Metric:
    """The logarithm of `probability`."""
    return Metric("log probability", lambda _, verdict: verdict.log_probability, (of,))


def logit_diff(of: AnswersLike, minus: AnswersLike = None) -> Metric:
    """The logit of some answers less that of others, by default the true ones.

    For answers of several tokens it is the difference of their log probabilities.
    """
    return Metric("logit difference", lambda _, a, b: a.logit - b.logit, (of, minus))


def prediction() -> Metric:
    """The predicted token's id."""
    return Metric("prediction", lambda result: result.predictions)


def _says(result: Result, verdict: Verdict) -> Bool[Tensor, " query"]:
    return verdict.is_said(result.predictions)
