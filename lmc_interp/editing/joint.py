"""One edit that holds many facts."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from lmc_interp.data.facts import Fact
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.descriptions.views import Model
from lmc_interp.editing.edit import Edit, retargets
from lmc_interp.editing.refining import refined
from lmc_interp.editing.request import Request
from lmc_interp.editing.strength import check_overshoot, warn_of_failures
from lmc_interp.editing.whitening import whitened
from lmc_interp.engine.metrics import Metric, flips_to, probability
from lmc_interp.engine.sweep import score_in_parts
from lmc_interp.engine.variant import merged_edits
from lmc_interp.errors import require_count
from lmc_interp.interventions.deltas import Terms
from lmc_interp.localization.keys import Keys
from lmc_interp.sites import Site

WANTED_PROBABILITY = 0.9
# Strengths start at this share of the residual's length, and grow at most 70-fold.
FIRST_STRENGTH, GROWTH, MOST_ROUNDS = 1 / 8, 1.25, 19
# Keeps the weights small when a matrix gets more edits than it has rows.
DAMPING = 0.1
MOST_COMPOSITIONS = 8000


def edit_jointly(
    model: Model,
    facts: Iterable[Fact],
    to: str | Iterable[str],
    *,
    key_at: Site | str | None = None,
    preserve: QueriesLike | None = None,
    overshoot: float = 1.3,
    refine: int = 4,
) -> Edit:
    """Give many facts new tails with one change of weights.

    Each expert, or the MLP, gets C⁻¹Kᵀ(KC⁻¹Kᵀ)⁻¹ αD, with the inverse slightly damped: K holds
    its facts' gate-weighted keys, D their directions, and C is as in `edit_whitened`. Each fact's
    α is raised until its direct query gives the new tail a probability of 0.9. Gradient steps
    then turn the keys away from the other answers that this moves.

    Args:
        model: The model, which is untouched.
        facts: Facts of its graph. One that is given two tails is an error.
        to: The new tail of each, or one for all.
        key_at: As in `edit_row`. Of several MLPs, all facts use the median of their own.
        preserve: The queries whose answers should stay; by default the atomic facts and a sample
            of the training compositions.
        overshoot: Multiplies all the strengths that were found.
        refine: The most rounds of gradient steps; 0 for the closed form alone.
    """
    check_overshoot(overshoot)
    require_count("refine", refine, least=0)
    asked = Request.of(model, facts, to)
    merged_edits(
        asked.view,
        (retargets([f], [tail]) for f, tail in zip(asked.facts, asked.to, strict=True)),
    )
    distinct = dict(zip(asked.facts, asked.to, strict=True))
    request = Request.of(asked.view, distinct, distinct.values())
    keys = request.keys(key_at)
    if len(keys.layers.unique()) > 1:
        common = Site(keys.component, layer=int(keys.layers.median()), pos=keys.pos)
        keys = request.keys(common)
    kg = request.view.task.graph
    preserved = _trained_on(kg) if preserve is None else kg.queries(preserve)
    write_keys = _dual_keys(keys, whitened(request.view, keys, preserved)).to(keys.hidden)
    unit = Terms(keys.component, keys.layers, keys.experts, write_keys, request.directions)

    def direct(strengths: Tensor, metric: Metric) -> Tensor:
        trial = request.edit(unit.scaled(strengths), strengths, strengths > 0)
        return score_in_parts(request.view, request.queries, trial, metric=metric)

    strengths = FIRST_STRENGTH * keys.resid_norms
    for _ in range(MOST_ROUNDS):
        too_weak = direct(strengths, probability(request.targets)) < WANTED_PROBABILITY
        if not too_weak.any():
            break
        strengths = strengths.where(~too_weak, strengths * GROWTH)
    hopeless = direct(strengths, flips_to(request.targets)) == 0
    # Their writes have grown large, and would only do harm.
    strengths = strengths * overshoot * ~hopeless
    edit = request.edit(unit.scaled(strengths), strengths, ~hopeless)
    edit = refined(edit, request, keys, preserved, refine)
    succeeded = score_in_parts(
        request.view, request.queries, edit, metric=flips_to(request.targets)
    ).bool()
    warn_of_failures(succeeded, "`edit.table` says which.", stacklevel=3)
    return replace(edit, succeeded=succeeded)


def _trained_on(kg: KnowledgeGraph) -> Queries:
    train = kg.split("train")
    sample = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))
    return kg.split("atomic") + train[sample[:MOST_COMPOSITIONS].sort().values]


def _dual_keys(keys: Keys, whitened: Float[Tensor, "fact hidden"]) -> Float[Tensor, "fact hidden"]:
    """For each fact, a key that its own hidden vector meets and the other edited ones do not."""
    gates = keys.weights[:, None].double()
    seen, result = keys.hidden * gates, whitened * gates
    for expert in keys.experts.unique():
        own = keys.experts == expert
        overlaps = result[own] @ seen[own].T
        overlaps.diagonal().mul_(1 + DAMPING).clamp_(min=1e-30)
        result[own] = torch.linalg.solve(overlaps, result[own])
    return result
