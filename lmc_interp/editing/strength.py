"""The search for an edit's strength. It never looks at a probe."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.data.facts import Fact
from lmc_interp.editing.bystanders import bystanders
from lmc_interp.editing.edit import Edit, Edits
from lmc_interp.editing.request import Request
from lmc_interp.engine.metrics import flips_to, prediction, probability
from lmc_interp.engine.sweep import score_in_parts
from lmc_interp.interventions.deltas import Origin, Terms, WeightDelta
from lmc_interp.localization.keys import Keys

Strength = float | Iterable[float] | None

# How far the edit moves the direct query's residual, as multiples of that residual's length.
RELATIVE_STRENGTHS = 2 ** (torch.arange(-8, 9) / 2)
STRENGTHS_PER_ROUND = 5
# What a joint edit's write gains in a round, as a share of itself.
GROWTH = 0.25


def alternatives(
    request: Request,
    keys: Keys,
    write_keys: Float[Tensor, "fact hidden"],
    strength: Strength,
    overshoot: float,
    given: Fact | Iterable[Fact],
) -> Edit | Edits:
    """Edits along these keys, each with its own strength: one if a single fact was given."""
    check_overshoot(overshoot)
    unit = Terms(keys.component, keys.layers, keys.experts, write_keys, request.directions)
    everyone = torch.arange(len(unit))
    if strength is None:
        moved_by_one = keys.weights * (write_keys * keys.hidden).sum(dim=1)
        grid = (keys.resid_norms / moved_by_one)[:, None] * RELATIVE_STRENGTHS
        grid = grid.nan_to_num(nan=0, posinf=0)  # A fact with no active unit cannot be edited.
    else:
        grid = _listed(strength).to(write_keys).expand(len(unit), -1)
    if isinstance(strength, Real):
        strengths, succeeded = grid[:, 0].clone(), _succeed(request, unit, everyone, grid)[:, 0]
    else:
        strengths, succeeded = _first_success(request, unit, grid)
        if overshoot > 1 and succeeded.any():
            strengths[succeeded] = _further(
                request, unit, everyone[succeeded], strengths, overshoot
            )
        warn_of_failures(
            succeeded, "No strength worked, so those edits change nothing.", stacklevel=4
        )
    edit = request.edit(unit.scaled(strengths), strengths, succeeded)
    return edit if isinstance(given, Fact) else Edits(edit)


def raised(
    edit: Edit,
    request: Request,
    earlier: Sequence[Edit],
    rounds: int,
    *,
    wanted: float | None = None,
    toward: Float[Tensor, "fact d_model"] | None = None,
) -> Edit:
    """A joint edit in which each fact's writes have grown for as long as it failed.

    Args:
        wanted: The probability that a new tail needs; by default it needs only to be said.
        toward: Each fact's direction to grow in, if not that of its values.
    """
    for _ in range(rounds):
        if wanted is None:
            too_weak = ~request.succeeds(*earlier, edit)
        else:
            metric = probability(request.new)
            too_weak = (
                score_in_parts(request.view, request.queries, *earlier, edit, metric=metric)
                < wanted
            )
        if not too_weak.any():
            break
        if toward is None:
            edit = edit.strengthened(1 + GROWTH * too_weak)
        else:
            values = edit.terms.values
            values = values + (GROWTH * too_weak * values.norm(dim=1))[:, None] * toward
            edit = replace(
                edit, terms=replace(edit.terms, values=values), strengths=values.norm(dim=1)
            )
    return edit


def check_overshoot(overshoot: float) -> None:
    """Refuse an overshoot that would weaken an edit."""
    if not 1 <= overshoot < torch.inf:
        raise ValueError(f"overshoot must be 1 or more, not {overshoot}.")


def warn_of_failures(succeeded: Bool[Tensor, " fact"], consequence: str, stacklevel: int) -> None:
    """Say how many facts did not take their new tail."""
    if not succeeded.all():
        warnings.warn(
            f"{int((~succeeded).sum()):,} of {len(succeeded):,} facts did not reach direct "
            f"success. {consequence}",
            stacklevel=stacklevel,
        )


@contextmanager
def failures_counted() -> Iterator[None]:
    """No warning of edits that do not take, for code that shows them as part of its result."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*did not reach direct success")
        yield


def _listed(strength: float | Iterable[float]) -> Float[Tensor, " strength"]:
    values = [float(v) for v in (strength if isinstance(strength, Iterable) else [strength])]
    if not values or not all(0 < value < torch.inf for value in values):
        raise ValueError(f"strength takes positive numbers, not {strength!r}.")
    return torch.tensor(sorted(values), dtype=torch.float64)


def _first_success(
    request: Request, unit: Terms, grid: Float[Tensor, "fact strength"]
) -> tuple[Float[Tensor, " fact"], Bool[Tensor, " fact"]]:
    strengths, succeeded = grid.new_zeros(len(grid)), torch.zeros(len(grid), dtype=torch.bool)
    # A pass costs about as much as a hundred queries, so few facts try all strengths at once.
    for tried in grid.split(max(STRENGTHS_PER_ROUND, 100 // len(grid)), dim=1):
        left = (~succeeded).nonzero()[:, 0]
        if len(left):
            found, first = _succeed(request, unit, left, tried[left]).max(dim=1)
            succeeded[left], strengths[left] = found, tried[left, first] * found
    return strengths, succeeded


def _further(
    request: Request,
    unit: Terms,
    facts: Int[Tensor, " n"],
    found: Float[Tensor, " fact"],
    overshoot: float,
) -> Float[Tensor, " n"]:
    """The furthest of three strengths that keeps the direct answer and moves no more bystanders."""
    view, tried = request.view, found[facts, None] * torch.tensor([overshoot, overshoot**0.5, 1])
    others = bystanders(view)
    before = score_in_parts(view, others, metric=prediction())
    terms = unit[facts.repeat_interleave(3)].scaled(tried.flatten())
    owners = torch.arange(len(terms)).repeat_interleave(len(others))
    delta = WeightDelta(origin=Origin.of(view), terms=terms, term_of_query=owners)
    after = score_in_parts(
        view, others.like(others.tokens.repeat(len(terms), 1)), delta, metric=prediction()
    )
    moved = after.view(len(facts), 3, -1) != before
    if others.kg is not None:  # A query that uses the edited fact is meant to move.
        moved &= (others.facts_used != request.rows[facts, None, None]).all(dim=2)[:, None]
    is_fine = moved.sum(dim=2) <= moved[:, 2:].sum(dim=2)
    is_fine[:, :2] &= _succeed(request, unit, facts, tried[:, :2])
    return tried.gather(1, is_fine.max(dim=1, keepdim=True).indices)[:, 0]


def _succeed(
    request: Request, unit: Terms, facts: Int[Tensor, " n"], strengths: Float[Tensor, "n strength"]
) -> Bool[Tensor, "n strength"]:
    """Whether each of these facts gives its new tail at each of its strengths."""
    rows = facts.repeat_interleave(strengths.shape[1])
    delta = WeightDelta(
        origin=Origin.of(request.view),
        terms=unit[rows].scaled(strengths.flatten()),
        term_of_query=torch.arange(len(rows)),
    )
    hits = score_in_parts(
        request.view, request.queries[rows], delta, metric=flips_to(request.new[rows])
    )
    return hits.view(strengths.shape).bool()
