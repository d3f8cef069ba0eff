"""The passes that come before a pass: those of its actions' donors."""

from collections.abc import Iterable, Sequence
from functools import reduce

import torch

from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.engine.donation import Donated, Donation
from lmc_interp.engine.passes import Pass
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.running import batches, run_pass, twin_for, usable_shortcuts
from lmc_interp.engine.variant import PLAIN, Variant

# By the model, the queries and the baseline that they share, and then by variant.
Grouped = dict[tuple[View, Queries | None, Variant | None], dict[Variant, list[Donation]]]


def grouped_donations(variants: Iterable[Variant]) -> Grouped:
    """Donations from the same queries share their passes, as the variants of a sweep do."""
    grouped: Grouped = {}
    actions = (action for variant in variants for action in variant.all_actions)
    for donation in dict.fromkeys(a.donation for a in actions if a.donation is not None):
        key = donation.view, donation.queries, donation.variant.common
        grouped.setdefault(key, {}).setdefault(donation.variant, []).append(donation)
    return grouped


@torch.no_grad()
def run_donors(
    variants: Sequence[Variant], rows: Rows | None, most_rows: int | None = None
) -> Donated:
    """What the variants' actions need for these rows, or without rows for all their donors.

    Args:
        most_rows: How many rows one call may have, if not all of them under every variant.
    """
    donated: Donated = {}
    for (view, queries, _), by_variant in grouped_donations(variants).items():
        donors, at_once = _rows_of_donors(queries, rows), len(by_variant)
        if most_rows is not None and not usable_shortcuts(view, PLAIN).resumes:
            at_once = max(1, most_rows // len(donors))
        for batch in batches(view, by_variant, at_once):
            donations = [(n, d) for n, variant in enumerate(batch) for d in by_variant[variant]]
            places = list(dict.fromkeys(place for _, d in donations for place in d.places))
            theirs = run_donors(batch, donors, most_rows)
            with twin_for(view, batch[0]) as twin:
                job = Pass(view, twin, donors, batch, places, theirs, False, most_rows=most_rows)
                _, recorded = run_pass(job)
            for number, donation in donations:  # A query is zero at the places of other queries.
                donated[donation] = reduce(
                    torch.add, (recorded[p][number] for p in donation.places)
                )
    return donated


def _rows_of_donors(donors: Queries | None, rows: Rows | None) -> Rows:
    if donors is None:
        if rows is None:
            raise ValueError(
                "`patch_path` has to run the queries themselves first, which `applied` cannot. "
                "Give it to `run`, `score`, `sweep` or `generate`."
            )
        return rows.continued(rows.continuation, n_cached=0) if rows.n_cached else rows
    if rows is None:
        return Rows.of(donors, torch.arange(len(donors)))
    return Rows.of(donors, rows.index, trimmed=rows.is_trimmed)
