"""Taking metrics of variants."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.engine.answers import answers_to
from lmc_interp.engine.budget import budget_in_numbers
from lmc_interp.engine.continuations import Continuations, Later
from lmc_interp.engine.digest import SCORES, TOP, Digest, Digested
from lmc_interp.engine.metrics import Metric, correct
from lmc_interp.engine.planner import Piece, execute
from lmc_interp.engine.result import Result, require_numbers
from lmc_interp.engine.run import Sites, all_places, answers_of_facts, places_by_site, whole_results
from lmc_interp.engine.variant import Variant
from lmc_interp.engine.verdict import Verdict

MetricLike = Metric | Callable[[Result], Shaped[Tensor, " query"]]


def named_metrics(metric: MetricLike | Mapping[str, MetricLike] | None) -> dict[str, MetricLike]:
    """The metrics that a `metric` argument stands for."""
    if isinstance(metric, Mapping):
        return dict(metric)
    metric = correct() if metric is None else metric
    if not isinstance(metric, Metric) and not callable(metric):
        raise TypeError(f"A metric is like `correct()` or a function of a Result, not {metric!r}.")
    return {
        metric.name if isinstance(metric, Metric) else getattr(metric, "__name__", "metric"): metric
    }


def single_metric(metric: MetricLike) -> MetricLike:
    """A `metric` argument where a dict of several will not do."""
    if isinstance(metric, Mapping):
        raise TypeError("Gradients are taken of one metric at a time, not of a dict of them.")
    [checked] = named_metrics(metric).values()
    return checked


def measure(
    view: View,
    queries: Queries,
    variants: Iterable[Variant],
    n_variants: int,
    metrics: Sequence[MetricLike],
    record: Sites = (),
) -> Float[Tensor, "metric variant query"]:
    """Every metric of every variant and query."""
    sites = places_by_site(view, record)
    places = all_places(sites)
    take = Measuring(view, queries, metrics)
    values = torch.empty(len(metrics), n_variants, len(queries), dtype=torch.float64)
    if take.goes_by_parts:
        for piece in take.pieces(variants, n_variants):
            values[:, piece.variants, piece.rows.index] = take.of_piece(piece)
        return values
    # A user's function may rely on seeing all its queries at once, so few variants can wait for it.
    most = max(1, budget_in_numbers(view) // (len(queries) * view.description.d_vocab))
    pieces = execute(
        view, queries, variants, n_variants, places, continuations=take.fed, most_variants=most
    )
    for variant, result in enumerate(whole_results(view, queries, pieces, sites, take.fed)):
        values[:, variant] = take(result).detach()
    return values


class Measuring:
    """Metrics that have looked up their answers for a set of queries.

    Args:
        feeds: Whether the later tokens of long answers count too.

    Attributes:
        goes_by_parts: Whether all are built in. Those take any of the queries at a time.
        fed: What must follow the queries, for the answers of several tokens.
        digest: All that the metrics need of the logits, or None if some need them whole.
    """

    def __init__(
        self, view: View, queries: Queries, metrics: Sequence[MetricLike], *, feeds: bool = True
    ) -> None:
        self.view, self.queries, self.metrics = view, queries, metrics
        built_in = [metric for metric in metrics if isinstance(metric, Metric)]
        self.goes_by_parts = len(built_in) == len(metrics)
        self._answers = [answers_to(view, queries, given) for m in built_in for given in m.answers]
        unnamed = [] if self.goes_by_parts else answers_of_facts(view, queries)
        self.fed = Continuations.of([*unnamed, *self._answers]) if feeds else None
        needs = {metric.needs for metric in built_in} | (
            {"top", "probability"} if self.fed else set()
        )
        tokens = [answers.tokens[answers.numbers, 0] for answers in self._answers]
        self._digest = Digest(
            view.task,
            queries,
            torch.cat([queries.tokens[:, :0], *tokens], dim=1),
            needs_top="top" in needs,
            is_normalised="probability" in needs,
        )
        self.digest = self._digest if self.goes_by_parts and "logits" not in needs else None

    def pieces(
        self, variants: Iterable[Variant], n_variants: int, **options: Any
    ) -> Iterator[Piece]:
        """Run the variants for `of_piece`, with the options of `execute`."""
        options |= {"continuations": self.fed, "digest": self.digest}
        return execute(self.view, self.queries, variants, n_variants, [], **options)

    def of_piece(self, piece: Piece) -> Float[Tensor, "metric variant row"]:
        """The metrics of each variant of a piece."""
        assert piece.answers is not None
        count, found = len(piece.answers), piece.answers.flatten(end_dim=1)
        index = piece.rows.index.repeat(count)
        later = None if piece.later is None else piece.later.flatten(end_dim=1)
        if self.digest is not None:
            return self.of_digested(found, index, later).unflatten(1, (count, -1))
        queries = self._digest[index].queries if self.goes_by_parts else self.queries
        result = Result(self.view.task, queries, found, {}, self.fed, later)
        return self(result, index).unflatten(1, (count, -1))

    def __call__(self, result: Result, index: Tensor | None = None) -> Float[Tensor, "metric row"]:
        """The metrics of a result that holds these of the queries, or else all."""
        index = torch.arange(len(self.queries)) if index is None else index
        digested = self._digest[index].of(result.answer_logits)
        return self.of_digested(digested, index, result.later, result)

    def of_digested(
        self,
        digested: Digested,
        index: Int[Tensor, " row"],
        later: Later | None = None,
        result: Result | None = None,
    ) -> Float[Tensor, "metric row"]:
        """The metrics of these queries. Those that need all the logits get the result."""
        digested, later = digested.cpu().double(), None if later is None else later.cpu().double()
        if any(_is_digestible(metric) for metric in self.metrics):
            require_numbers(digested, self.queries, index)
        top, verdicts = digested[:, TOP].long(), self._verdicts(digested[:, SCORES], index, later)
        taken = []
        for metric in self.metrics:
            function: Any = metric.measure if isinstance(metric, Metric) else metric
            if isinstance(metric, Metric) and _is_digestible(metric):
                taken.append(function(top, *islice(verdicts, len(metric.answers))).double())
            else:
                taken.append(_one_each(function, result, len(index)))
        return torch.stack(taken)

    def _verdicts(
        self, scores: Float[Tensor, "row n"], index: Int[Tensor, " row"], later: Later | None
    ) -> Iterator[Verdict]:
        widths = [answers.most for answers in self._answers]
        for answers, own in zip(self._answers, scores.split(widths, dim=1), strict=True):
            numbers, rest = answers.numbers_of(index), None
            if self.fed is not None and later is not None:
                rest = self.fed.of_answers(later, answers, numbers)
            if rest is not None:
                require_numbers(rest.flatten(start_dim=1), self.queries, index)
            yield Verdict(answers.tokens[numbers, 0], own, rest)


def _is_digestible(metric: MetricLike) -> bool:
    return isinstance(metric, Metric) and metric.needs != "logits"


def _one_each(function: Callable[..., Any], result: Result | None, count: int) -> Tensor:
    returned = function(result)
    if isinstance(returned, Metric):
        raise TypeError(f"Call the metric to make it: {function.__name__}(...).")
    values = torch.as_tensor(returned)
    if values.shape != (count,):
        raise ValueError(
            f"A metric must give one number per query, shape [{count}], not "
            f"{list(values.shape)}. Average afterwards, with grid.mean('query')."
        )
    return values.cpu().double()
