"""Cuts a call into passes that fit the memory budget."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import ceil

from tqdm.auto import tqdm

from lmc_interp.data.answers import NO_TOKEN
from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.devices import sent
from lmc_interp.engine.blocks import blocks_around
from lmc_interp.engine.budget import may_cut_batches
from lmc_interp.engine.continuations import Continuations, Later, split_answers, with_later_tokens
from lmc_interp.engine.digest import Digest
from lmc_interp.engine.donors import run_donors
from lmc_interp.engine.hooks import Recorded
from lmc_interp.engine.passes import Outcome, Pass, PassAnswers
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

PROGRESS_DELAY_SECONDS = 2


@dataclass(frozen=True, eq=False)
class Piece:
    """The outcome of some consecutive variants on some of the queries.

    Attributes:
        answers: The logits at each query's answer position, or their digest.
        later: What the model made of the later tokens of long answers, if there were any.
    """

    variants: slice
    rows: Rows
    answers: PassAnswers | None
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
    digest: Digest | None = None,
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
    n_kept = None if digest is None else 1 + digest.tokens.shape[1]
    size = PassSize(view, leading, record, n_fed, n_fed, gradients, n_kept=n_kept)
    size = size.resuming(queries) if n_variants > 1 else size
    most = min(most_variants or n_variants, size.most_variants(queries))
    first, total, in_order = 0, n_variants * len(queries), bool(record) and not in_any_order
    is_one_pass = n_variants == 1 and total <= size.most_rows(queries.tokens.shape[1])
    with tqdm(
        total=total, unit="run", delay=PROGRESS_DELAY_SECONDS, leave=False, disable=is_one_pass
    ) as progress:
        evenly = ceil(n_variants / ceil(n_variants / most))
        for batch in batches(view, chain([leading], variants), evenly):
            for variant in batch:
                check_variant(view, variant, queries)
            is_watched = needs_plain_calls(view, batch[0]) and not may_cut_batches()
            with twin_for(view, batch[0], gradients) as twin:
                whole = is_watched or keeps_queries_together
                for rows, most_rows in size.parts(queries, batch, whole=whole, in_order=in_order):
                    n_runs, numbers = len(batch) * len(rows), slice(first, first + len(batch))
                    job = replace(
                        Pass(view, twin, rows, batch, record, {}, needs_logits),
                        digest=None if digest is None else digest[rows.index],
                        most_rows=most_rows,
                        advance=partial(_advance, progress, progress.n + n_runs),
                    )
                    if continuations is None:
                        yield Piece(numbers, rows, *_with_donors(job, gradients))
                    else:
                        yield _continued(numbers, job, continuations, gradients, is_watched)
                    job.advance(n_runs)
            first += len(batch)


def _advance(progress: tqdm, end: int, count: int) -> None:
    """A pass with long answers runs its rows more than once, and must not go past its share."""
    progress.update(min(count, end - progress.n))


def check_variant(view: View, variant: Variant, queries: Queries) -> None:
    """Refuse a variant that does not fit the queries, or an `applied` block around the call."""
    variant.check(queries)
    check_outer_edits(view, variant)


def check_outer_edits(view: View, variant: Variant) -> None:
    """Refuse an edit that conflicts with one of an `applied` block around the call."""
    if outer := [each for block in blocks_around(view) for each in block.variant.interventions]:
        merged_edits(view, (each.retargeted for each in outer + variant.all_interventions))


def _with_donors(job: Pass, gradients: bool) -> Outcome:
    donated = run_donors(job.variants, job.rows, job.most_rows)
    return run_pass(replace(job, donated=donated), gradients)


def _continued(
    numbers: slice, job: Pass, continuations: Continuations, gradients: bool, is_watched: bool
) -> Piece:
    """One pass for each query's first long answer, another for those that have a second, and so on.

    The first of them gives the answer position's logits too, unless somebody looks at its
    activations. Then the queries run alone as well, and last, so that a hook is left with those.
    """
    rows, at_answer, later = job.rows, None, []
    for turn, answers in enumerate(continuations.of_rows(rows)):
        has_one = answers[:, 0] != NO_TOKEN
        [own] = (has_one | is_watched | (turn == 0)).nonzero(as_tuple=True)
        some = Rows.of(rows.source, rows.index[own], trimmed=rows.is_trimmed)
        some, answers = some.continued(continuations.fed(answers[own])), answers[own]
        digest = None if job.digest is None else with_later_tokens(job.digest[own], some, answers)
        found, _ = _with_donors(replace(job, rows=some, record=[], digest=digest), gradients)
        assert found is not None
        first, judged = split_answers(found, some, answers, is_digested=digest is not None)
        at_answer = first if turn == 0 else at_answer
        zeros = judged.new_zeros(len(judged), len(rows), 2)
        later.append(zeros.index_add(1, sent(own, judged.device), judged))
    recorded: Recorded = {}
    if at_answer is None or is_watched or job.record:
        at_answer, recorded = _with_donors(job, gradients)
    assert at_answer is not None
    return Piece(numbers, rows, at_answer, recorded, continuations.later(later, at_answer))
