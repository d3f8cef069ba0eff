"""Cuts a call into passes that fit the memory budget, and picks how each is run."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil

import torch
from tqdm.auto import tqdm

from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.twin import Twin
from lmc_interp.descriptions.view import View
from lmc_interp.engine.blocks import blocks_around
from lmc_interp.engine.budget import budget_in_numbers, may_cut_batches
from lmc_interp.engine.call_pass import run_call
from lmc_interp.engine.hooks import Recorded
from lmc_interp.engine.passes import AnswerLogits, Outcome, Pass, Shortcuts
from lmc_interp.engine.place import Place
from lmc_interp.engine.resumed_pass import run_resumed
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.shortcuts import shortcuts_of
from lmc_interp.engine.tree_pass import run_tree
from lmc_interp.engine.variant import Variant, joined_masks, masked_weights, merged_edits

# Each token of a tree gathers its own keys, which stops paying on long queries.
LONGEST_SHARED_QUERY = 32
# Resuming takes a call for each layer, which pays from this many tokens times d_model².
LEAST_RESUMED_WORK = 2**20
# Every pass computes the baseline again, so it should serve at least this many variants.
VARIANTS_PER_BASELINE = 48
PROGRESS_DELAY_SECONDS = 2


@dataclass(frozen=True, eq=False)
class Piece:
    """The outcome of one pass: some consecutive variants on some consecutive queries."""

    variants: slice
    rows: Rows
    logits: AnswerLogits | None
    recorded: Recorded


def execute(
    view: View,
    queries: Queries,
    variants: Iterable[Variant],
    n_variants: int,
    record: list[Place],
    *,
    needs_logits: bool = True,
    most_variants: int | None = None,
    gradients: bool = False,
) -> Iterator[Piece]:
    """Run every variant on every query. A batch of variants is finished before the next starts."""
    shortest = int(queries.lengths.min())
    for place in record:
        place.check(queries, shortest)
    capacity = _rows_per_pass(view, queries, record)
    wanted = max(VARIANTS_PER_BASELINE, capacity // len(queries))
    most = min(most_variants or n_variants, capacity, wanted)
    index, first = torch.arange(len(queries), device=view.device), 0
    total = n_variants * len(queries)
    with tqdm(
        total=total,
        unit="run",
        delay=PROGRESS_DELAY_SECONDS,
        leave=False,
        disable=n_variants == 1 and total <= capacity,  # One pass has no progress to show.
    ) as progress:
        for batch in _batches(view, variants, ceil(n_variants / ceil(n_variants / most))):
            for variant in batch:
                variant.check(queries, shortest)
                check_outer_edits(view, variant)
            whole = _needs_plain_calls(view, batch[0]) and not may_cut_batches()
            parts = index.chunk(1 if whole else ceil(len(queries) / (capacity // len(batch))))
            with _twin_for(view, batch[0]) as twin:
                for part in parts:
                    rows, donated = Rows.of(queries, part), run_donors(view, batch, part)
                    job = Pass(view, twin, rows, batch, record, donated, needs_logits)
                    yield Piece(slice(first, first + len(batch)), rows, *run_pass(job, gradients))
                    progress.update(len(batch) * len(part))
            first += len(batch)


def run_pass(job: Pass, gradients: bool = False) -> Outcome:
    """The one way in which the library runs a model: sweeps, donors and the editors' fitting."""
    view, rows = job.view, job.rows
    shortcuts = Shortcuts() if _needs_plain_calls(view, job.variants[0]) else shortcuts_of(view)
    places = job.record + [a.place for variant in job.variants for a in variant.all_actions]
    fits_a_tree = rows.width <= LONGEST_SHARED_QUERY and not any("key" in p.axes for p in places)
    work = len(rows) * rows.width * view.description.d_model**2
    with torch.set_grad_enabled(gradients):
        if shortcuts.shares_tokens and fits_a_tree:
            return run_tree(job)
        if (
            shortcuts.resumes
            and len(job.variants) > 1
            and not job.record
            and work >= LEAST_RESUMED_WORK
        ):
            return run_resumed(job, shortcuts)
        return run_call(job, shortcuts)


@torch.no_grad()
def run_donors(view: View, variants: list[Variant], index: torch.Tensor | None = None) -> Recorded:
    """What the actions' donors hold at the actions' places, for some rows or for all."""
    wanted: dict[Queries, list[Place]] = {}
    for action in dict.fromkeys(a for variant in variants for a in variant.all_actions):
        if action.donors is not None:
            wanted.setdefault(action.donors, []).append(action.place)
    donated: Recorded = {}
    for donors, places in wanted.items():
        everyone = torch.arange(len(donors), device=view.device)
        rows, plain = Rows.of(donors, everyone if index is None else index), Variant()
        with _twin_for(view, plain) as twin:
            _, recorded = run_pass(Pass(view, twin, rows, [plain], places, {}, needs_logits=False))
        donated |= {place: values[0] for place, values in recorded.items()}
    return donated


def check_outer_edits(view: View, variant: Variant) -> None:
    """Refuse an edit that conflicts with one of an `applied` block around the call."""
    if outer := [each for block in blocks_around(view) for each in block.variant.interventions]:
        merged_edits(view, (each.retargeted for each in outer + variant.all_interventions))


@contextmanager
def _twin_for(view: View, variant: Variant) -> Iterator[Twin]:
    """A twin with the variant's lesions, and those of any `applied` block around the call."""
    masks = joined_masks([variant.all_masks, *(b.variant.masks for b in blocks_around(view))])
    if not masks:
        yield view.plain_twin
        return
    with torch.no_grad():
        twin = view.twin(masked_weights(view, masks))
    try:
        yield twin
    finally:
        twin.discard()


def _needs_plain_calls(view: View, variant: Variant) -> bool:
    """Whether code that is not ours will see the activations, and expects one row per query."""
    return (
        view.is_observed
        or view.description.mixes_rows
        or any(block.variant.actions for block in blocks_around(view))
        or any(action.needs_whole_batch for action in variant.all_actions)
    )


def _batches(view: View, variants: Iterable[Variant], size: int) -> Iterator[list[Variant]]:
    """Runs of variants that can share passes."""
    batch: list[Variant] = []
    for variant in variants:
        alone = bool(variant.masks) or _needs_plain_calls(view, variant)
        if batch and (alone or len(batch) == size):
            yield batch
            batch = []
        if alone:
            yield [variant]
        else:
            batch.append(variant)
    if batch:
        yield batch


def _rows_per_pass(view: View, queries: Queries, record: list[Place]) -> int:
    description, width = view.description, queries.tokens.shape[1]
    recorded = sum(torch.Size(size or width for size in p.axes.values()).numel() for p in record)
    in_attention = 6 * description.d_model + 3 * description.n_heads * width
    unembeds_all = _needs_plain_calls(view, Variant()) or not shortcuts_of(view).unembeds_answers
    widest = max(description.widest, in_attention, description.d_vocab if unembeds_all else 0)
    per_row = width * (widest + 6 * description.d_model + recorded) + description.d_vocab
    # The allocator holds on to about as much again as is in use.
    return max(1, budget_in_numbers(view) // (2 * per_row))
