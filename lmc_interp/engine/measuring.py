"""Taking metrics of variants."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.engine.answers import answers_to
from lmc_interp.engine.budget import budget_in_numbers
from lmc_interp.engine.continuations import Continuations
from lmc_interp.engine.metrics import Metric, correct
from lmc_interp.engine.planner import Piece, execute
from lmc_interp.engine.result import Result
from lmc_interp.engine.run import Sites, all_places, answers_of_facts, places_by_site, whole_results
from lmc_interp.engine.variant import Variant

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
        for piece in execute(view, queries, variants, n_variants, [], continuations=take.fed):
            values[:, piece.variants, piece.rows.index.cpu()] = take.of_piece(piece)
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

    Attributes:
        goes_by_parts: Whether all are built in. Those take any of the queries at a time.
        fed: What must follow the queries, for the answers of several tokens.
    """

    def __init__(self, view: View, queries: Queries, metrics: Sequence[MetricLike]) -> None:
        self.view, self.queries, self.metrics = view, queries, metrics
        self.goes_by_parts = all(isinstance(metric, Metric) for metric in metrics)
        self.answers = [
            [answers_to(view, queries, given) for given in metric.answers]
            if isinstance(metric, Metric)
            else []
            for metric in metrics
        ]
        unnamed = [] if self.goes_by_parts else answers_of_facts(view, queries)
        self.fed = Continuations.of([*unnamed, *(each for own in self.answers for each in own)])

    def __call__(self, result: Result, index: Tensor | None = None) -> Float[Tensor, "metric row"]:
        """The metrics of a result that holds these of the queries, or else all."""
        taken, index = [], None if index is None else index.cpu()
        for metric, answers in zip(self.metrics, self.answers, strict=True):
            function = metric.measure if isinstance(metric, Metric) else metric
            returned = function(result, *(result.verdict(each, index) for each in answers))
            if isinstance(returned, Metric):
                raise TypeError(f"Call the metric to make it: {function.__name__}(...).")
            values = torch.as_tensor(returned)
            if values.shape != (len(result.queries),):
                raise ValueError(
                    f"A metric must give one number per query, shape [{len(result.queries)}], "
                    f"not {list(values.shape)}. Average afterwards, with grid.mean('query')."
                )
            taken.append(values.cpu().double())
        return torch.stack(taken)

    def of_piece(self, piece: Piece) -> Float[Tensor, "metric variant row"]:
        """The metrics of each variant of a piece."""
        assert piece.logits is not None
        count, rows = len(piece.logits), piece.rows
        queries = self.queries
        if self.goes_by_parts:
            queries = queries.like(rows.queries.tokens.repeat(count, 1))
        logits = piece.logits.flatten(end_dim=1)
        later = None if piece.later is None else piece.later.flatten(end_dim=1)
        result = Result(self.view.task, queries, logits, {}, self.fed, later)
        return self(result, rows.index.repeat(count)).unflatten(1, (count, -1))
