"""Cuts a call into passes that fit the memory budget."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from math import ceil

from tqdm.auto import tqdm

from lmc_interp.data.answers import NO_TOKEN
from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.engine.blocks import blocks_around
from lmc_interp.engine.budget import may_cut_batches
from lmc_interp.engine.continuations import Continuations, Later, split_logits
from lmc_interp.engine.donors import run_donors
from lmc_interp.engine.hooks import Recorded
from lmc_interp.engine.passes import AnswerLogits, Outcome, Pass
from lmc_interp.engine.place import Place
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.running import (
    batches,
    needs_plain_calls,
    run_pass,
    twin_for,
)
from lmc_interp.engine.sizing import PassSize
from lmc_interp.engine.variant import Variant, merged_edits

# Every pass computes the baseline again, so it should serve at least this many variants.
VARIANTS_PER_BASELINE = 48
PROGRESS_DELAY_SECONDS = 2


@dataclass(frozen=True, eq=False)
class Piece:
    """The outcome of some consecutive variants on some of the queries.

    Attributes:
        logits: At each query's answer position.
        later: What the model made of the later tokens of long answers, if there were any.
    """

    variants: slice
    rows: Rows
    logits: AnswerLogits | None
    recorded: Recorded
    later: Later | None = None


def execute(
    view: View,
    queries: Queries,
    variants: Iterable[Variant],
    n_variants: int,
    record: list[Place],
    *,
    continuations: Continuations | None = None,
    needs_logits: bool = True,
    most_variants: int | None = None,
    gradients: bool = False,
    keeps_queries_together: bool = False,
    in_any_order: bool = False,
) -> Iterator[Piece]:
    """Run every variant on every query. A batch of variants is finished before the next starts.

    Queries come in order if anything is recorded, unless they may come `in_any_order`. Each pass
    is then only as wide as it needs to be, and so are its recordings.
    """
    for place in record:
        place.check(queries)
    if continuations is not None:
        continuations.check(view.description, queries)
    variants = iter(variants)
    leading = next(variants)
    n_fed = continuations.width if continuations else 0
    size = PassSize(view, leading, record, n_fed, n_fed, gradients)
    capacity = size.most_rows(queries.tokens.shape[1])
    wanted = max(VARIANTS_PER_BASELINE, capacity // len(queries))
    most = min(most_variants or n_variants, capacity, wanted)
    first, total = 0, n_variants * len(queries)
    with tqdm(
        total=total,
        unit="run",
        delay=PROGRESS_DELAY_SECONDS,
        leave=False,
        disable=n_variants == 1 and total <= capacity,  # One pass has no progress to show.
    ) as progress:
        evenly = ceil(n_variants / ceil(n_variants / most))
        for batch in batches(view, chain([leading], variants), evenly):
            for variant in batch:
                check_variant(view, variant, queries)
            is_watched = needs_plain_calls(view, batch[0]) and not may_cut_batches()
            with twin_for(view, batch[0], gradients) as twin:
                whole, in_order = is_watched or keeps_queries_together, record and not in_any_order
                for rows in size.parts(queries, batch, whole=whole, in_order=bool(in_order)):
                    job = Pass(view, twin, rows, batch, record, {}, needs_logits)
                    numbers = slice(first, first + len(batch))
                    if continuations is None:
                        yield Piece(numbers, rows, *_with_donors(job, gradients))
                    else:
                        yield _continued(numbers, job, continuations, gradients, is_watched)
                    progress.update(len(batch) * len(rows))
            first += len(batch)


def check_variant(view: View, variant: Variant, queries: Queries) -> None:
    """Refuse a variant that does not fit the queries, or an `applied` block around the call."""
    variant.check(queries)
    check_outer_edits(view, variant)


def check_outer_edits(view: View, variant: Variant) -> None:
    """Refuse an edit that conflicts with one of an `applied` block around the call."""
    if outer := [each for block in blocks_around(view) for each in block.variant.interventions]:
        merged_edits(view, (each.retargeted for each in outer + variant.all_interventions))


def _with_donors(job: Pass, gradients: bool) -> Outcome:
    return run_pass(replace(job, donated=run_donors(job.variants, job.rows)), gradients)


def _continued(
    numbers: slice, job: Pass, continuations: Continuations, gradients: bool, is_watched: bool
) -> Piece:
    """One pass for each query's first long answer, another for those that have a second, and so on.

    The first of them gives the answer position's logits too, unless somebody looks at its
    activations. Then the queries run alone as well, and last, so that a hook is left with those.
    """
    rows, logits, later = job.rows, None, []
    for turn, answers in enumerate(continuations.of_rows(rows)):
        has_one = answers[:, 0] != NO_TOKEN
        [own] = (has_one | is_watched | (turn == 0)).nonzero(as_tuple=True)
        some = Rows.of(rows.source, rows.index[own], trimmed=rows.is_trimmed)
        forced = replace(job, rows=some.continued(continuations.fed(answers[own])), record=[])
        scored, _ = _with_donors(forced, gradients)
        assert scored is not None
        first, judged = split_logits(scored, forced.rows, answers[own])
        logits = first if turn == 0 else logits
        later.append(judged.new_zeros(len(judged), len(rows), 2).index_add(1, own, judged))
    recorded: Recorded = {}
    if logits is None or is_watched or job.record:
        logits, recorded = _with_donors(job, gradients)
    assert logits is not None
    return Piece(numbers, rows, logits, recorded, continuations.later(later, logits))
