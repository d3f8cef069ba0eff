"""Running one pass, in the way that saves the most."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from lmc_interp.descriptions.twin import Twin
from lmc_interp.descriptions.view import View
from lmc_interp.engine.blocks import blocks_around
from lmc_interp.engine.call_pass import run_call
from lmc_interp.engine.passes import Outcome, Pass, Shortcuts
from lmc_interp.engine.place import Place
from lmc_interp.engine.resumed_pass import run_resumed
from lmc_interp.engine.shortcuts import shortcuts_of
from lmc_interp.engine.tree_pass import run_tree
from lmc_interp.engine.variant import Variant, changed_weights, joined_changes

# Each token of a tree gathers its own keys, which stops paying on long queries.
LONGEST_SHARED_QUERY = 32
# Resuming takes a call for each layer, which pays from this many tokens times d_model².
LEAST_RESUMED_WORK = 2**20


def run_pass(job: Pass, gradients: bool = False) -> Outcome:
    """The one way in which the library runs a model: sweeps, donors, generation and fitting."""
    view, rows = job.view, job.rows
    shortcuts = usable_shortcuts(view, job.variants[0])
    places = job.record + [a.place for variant in job.variants for a in variant.all_actions]
    shares_a_baseline = len(job.variants) > 1 or job.kept is not None
    with torch.set_grad_enabled(gradients):
        if job.most_rows is not None and shortcuts.resumes and shares_a_baseline:
            return run_resumed(job, shortcuts)
        if _grows_a_tree(shortcuts, places, rows.all_width):
            return run_tree(job)
        if shares_a_baseline and will_resume(view, shortcuts, places, len(rows), rows.all_width):
            return run_resumed(job, shortcuts)
        return run_call(job, shortcuts)


def will_resume(
    view: View, shortcuts: Shortcuts, places: Sequence[Place], n_rows: int, width: int
) -> bool:
    """Whether resuming is the best way for several variants that hook these places."""
    is_worth_it = n_rows * width * view.description.d_model**2 >= LEAST_RESUMED_WORK
    return shortcuts.resumes and is_worth_it and not _grows_a_tree(shortcuts, places, width)


def _grows_a_tree(shortcuts: Shortcuts, places: Sequence[Place], width: int) -> bool:
    is_short = width <= LONGEST_SHARED_QUERY
    return shortcuts.shares_tokens and is_short and all("key" not in p.axes for p in places)


def usable_shortcuts(view: View, variant: Variant) -> Shortcuts:
    """The model's shortcuts, less those that somebody's code would notice."""
    if view.is_observed:
        return Shortcuts()
    own = shortcuts_of(view)
    if needs_plain_calls(view, variant):
        return Shortcuts(unembeds_answers=own.unembeds_answers, narrows_head=own.narrows_head)
    return own


@contextmanager
def twin_for(view: View, variant: Variant, gradients: bool = False) -> Iterator[Twin]:
    """A twin with the variant's changed weights, and those of any `applied` block around it."""
    masks = joined_changes(
        [variant.all_weight_changes, *(b.variant.weight_changes for b in blocks_around(view))]
    )
    if not masks:
        yield view.plain_twin
        return
    with torch.set_grad_enabled(gradients):
        twin = view.twin(changed_weights(view, masks))
    try:
        yield twin
    finally:
        twin.discard()


def needs_plain_calls(view: View, variant: Variant) -> bool:
    """Whether code that is not ours will see the activations, and expects one row per query."""
    return (
        view.is_observed
        or view.description.mixes_rows
        or any(block.variant.actions for block in blocks_around(view))
        or any(action.needs_whole_batch for action in variant.all_actions)
    )


def batches(view: View, variants: Iterable[Variant], size: int) -> Iterator[list[Variant]]:
    """Runs of variants that can share passes."""
    batch: list[Variant] = []
    for variant in variants:
        alone = bool(variant.weight_changes) or needs_plain_calls(view, variant)
        if batch and (alone or len(batch) == size):
            yield batch
            batch = []
        if alone:
            yield [variant]
        else:
            batch.append(variant)
    if batch:
        yield batch
