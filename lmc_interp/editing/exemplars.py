"""The joint edit of a model with a graph. Its values come from facts that have the new tails.

A push along an entity's embedding changes the direct answer, but later layers have never seen such
a residual, and with many edits the second hop fails. So a fact's residual is moved from the mean
of those facts that have its old tail to the mean of those that have its new one.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from lmc_interp.editing.edit import Edit
from lmc_interp.editing.moments import second_moments
from lmc_interp.editing.readings import read_wordings
from lmc_interp.editing.refining import refined
from lmc_interp.editing.request import Request
from lmc_interp.editing.spreading import Spared, least_squares_keys
from lmc_interp.editing.wordings import Wordings
from lmc_interp.editing.write_sites import WriteSite
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.metrics import probability
from lmc_interp.engine.run import record
from lmc_interp.engine.sweep import score_in_parts
from lmc_interp.interventions.deltas import Terms
from lmc_interp.sites import Site

OVERSHOOT = 1.3
WANTED_PROBABILITY = 0.9
GROWTH, MOST_ROUNDS = 1.25, 12
# All tokens of the preserved queries, at every use of the matrix, count as this many keys for
# each of the graph's facts.
BACKGROUND_KEYS_PER_FACT = 0.25


def edit_by_exemplars(
    request: Request, at: WriteSite, spared: Spared, overshoot: float | None, refine: int
) -> Edit:
    """Each fact's write is raised until its direct query is sure of the new tail."""
    if len(at.layers) > 1:
        raise ValueError(f"On a graph, the default method writes to one layer, not {at.layers}.")
    view, [layer], earlier = request.view, at.layers, spared.earlier
    wordings = Wordings.of(view, request.facts, at.site, ())
    reading = read_wordings(view, wordings, at.component, layer, at.target, earlier)
    keys = _write_keys(request, at, spared, reading)
    layers = torch.full_like(reading.experts, layer)
    unit = Terms(at.component, layers, reading.experts, keys, _values(request, at))
    strengths, sure = torch.ones(len(unit)).to(keys), probability(request.new)
    for _ in range(MOST_ROUNDS):
        trial = request.edit(unit.scaled(strengths), strengths)
        too_weak = (
            score_in_parts(view, request.queries, *earlier, trial, metric=sure) < WANTED_PROBABILITY
        )
        if not too_weak.any():
            break
        strengths = strengths.where(~too_weak, strengths * GROWTH)
    # The writes of those that fail have grown large, and would only do harm.
    hopeless = ~request.succeeds(*earlier, request.edit(unit.scaled(strengths), strengths))
    strengths = strengths * (OVERSHOOT if overshoot is None else overshoot) * ~hopeless
    edit = request.edit(unit.scaled(strengths), strengths)
    return refined(edit, request, reading, spared, refine)


def _write_keys(request, at, spared, reading):
    view, preserved = request.view, spared.preserved

    [layer] = at.layers
    kept = None
    direct = preserved[preserved.lengths == 2]
    if spared.facts:
        direct = direct + view.task.queries([(f.head, f.relation) for f in spared.facts])
    if len(direct):
        kept = second_moments(
            view,
            at.component,
            at.layers,
            view.task.queries(direct),
            *spared.earlier,
            pos=at.site.pos,
        )[layer]
    if len(preserved):
        background = (
            second_moments(
                view,
                at.component,
                at.layers,
                view.task.queries(preserved),
                *spared.earlier,
                every_use=True,
            )[layer]
            / preserved.lengths.sum()
        )
    weight = BACKGROUND_KEYS_PER_FACT * len(view.task.graph.triples)
    return least_squares_keys(reading.keys, reading, background, kept, weight)


def _values(request: Request, at: WriteSite) -> Float[Tensor, "fact d_model"]:
    """Where an entity is no fact's tail, Eq. 4's direction stands in."""
    view, kg = request.view, request.view.task.graph
    site, tails = Site("resid", layer=at.layers[0], pos=at.site.pos), kg.triples[:, 2]
    with own_batches():
        [states], [own] = (record(view, q, site) for q in (kg.split("atomic"), request.queries))
    states, own = (x.to("cpu", request.directions.dtype) for x in (states, own))
    counts = tails.bincount(minlength=kg.vocab.n_entities)[:, None]
    means = states.new_zeros(len(counts), states.shape[1]).index_add(0, tails, states) / counts
    old, new = request.old.first_tokens, request.new.first_tokens
    values = means[new] - means[old].where(request.replaces[:, None] & (counts[old] > 0), own)
    return values.where(counts[new] > 0, request.directions * own.norm(dim=1, keepdim=True) / 2)
