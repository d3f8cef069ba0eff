"""The joint edit of a model with a graph. Its values come from facts that have the new tails.

A push along an entity's embedding changes the direct answer, but later layers have never seen such
a residual, and with many edits the second hop fails. So a fact's residual is moved from the mean
of those facts that have its old tail to the mean of those that have its new one.
"""

from operator import itemgetter

import torch

from lmc_interp.descriptions.view import View
from lmc_interp.editing.edit import Edit
from lmc_interp.editing.fitting import Values
from lmc_interp.editing.moments import Moment, no_moment, second_moments
from lmc_interp.editing.readings import read_wordings
from lmc_interp.editing.refining import refined
from lmc_interp.editing.request import Request
from lmc_interp.editing.spreading import (
    BACKGROUND_KEYS_PER_FACT,
    Spared,
    covariances_of,
    least_squares_keys,
)
from lmc_interp.editing.strength import raised
from lmc_interp.editing.wordings import Wordings
from lmc_interp.editing.write_sites import WriteSite
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.run import record
from lmc_interp.interventions.deltas import Terms
from lmc_interp.sites import Site

OVERSHOOT = 1.2
# Writes grow first until their facts are this probable. To insist on that for long would move many
# other facts for the sake of a few. Those that are not even said then turn to Eq. 4's direction.
SURE, ROUNDS_UNTIL_SURE, ROUNDS_UNTIL_SAID = 0.9, 4, 12
# What another fact counts for beside an edited one. The next is tried if too many edits fail.
WEIGHTS_OF_OTHER_FACTS, ENOUGH_SUCCESS = (1, 0.1, 0.01, 0.001), 0.98


def edit_by_exemplars(
    request: Request, at: WriteSite, spared: Spared, overshoot: float | None, refine: int
) -> Edit:
    """Other facts are spared as much as still lets nearly all the edits take."""
    if len(at.layers) > 1:
        raise ValueError(f"On a graph, the default method writes to one layer, not {at.layers}.")
    view, [layer] = request.view, at.layers
    wordings = Wordings.of(view, request.facts, at.site, ())
    resid = view.description.point(f"blocks.{layer}.hook_resid_post")
    reading = read_wordings(view, wordings, at.component, layer, resid, spared.earlier)
    values, layers = (
        _between_exemplars(request, at, reading.states[:, 0]),
        torch.full_like(reading.experts, layer),
    )
    covariance, kept = covariances_of(view, at, spared)[layer], _moment_of_facts(view, at, spared)
    background = BACKGROUND_KEYS_PER_FACT * len(view.task.graph.triples)
    tried = []
    for weight in WEIGHTS_OF_OTHER_FACTS:
        keys = least_squares_keys(
            reading.keys, reading, covariance, weight * kept, weight * background
        )
        edit = request.edit(
            Terms(at.component, layers, reading.experts, keys, values), values.norm(dim=1)
        )
        edit = raised(edit, request, spared.earlier, ROUNDS_UNTIL_SURE, wanted=SURE)
        edit = raised(edit, request, spared.earlier, ROUNDS_UNTIL_SAID, toward=request.directions)
        # The writes of those that still fail have grown large, and would only do harm.
        edit = edit.strengthened(request.succeeds(*spared.earlier, edit) * (overshoot or OVERSHOOT))
        tried.append((request.succeeds(*spared.earlier, edit).double().mean(), edit))
        if tried[-1][0] >= ENOUGH_SUCCESS:
            break
    _, edit = max(tried, key=itemgetter(0))
    return refined(edit, request, reading, spared, refine)


def _moment_of_facts(view: View, at: WriteSite, spared: Spared) -> Moment:
    """That of the preserved facts and the earlier edits, where they are keyed."""
    assert spared.preserved is not None
    [layer], facts = at.layers, spared.preserved[spared.preserved.lengths == 2]
    if spared.facts:
        facts = facts + view.task.queries([(fact.head, fact.relation) for fact in spared.facts])
    if not facts:
        return no_moment(view, view.description.matrices[at.component][layer])
    return second_moments(
        view, at.component, [layer], view.task.queries(facts), *spared.earlier, pos=at.site.pos
    )[layer]


def _between_exemplars(request: Request, at: WriteSite, own: Values) -> Values:
    """A fact that is new starts from its own residual. For a tail that no fact has, Eq. 4's
    direction stands in.
    """
    view, kg = request.view, request.view.task.graph
    site, tails = Site("resid", layer=at.layers[0], pos=at.site.pos), kg.triples[:, 2]
    with own_batches():
        [states] = record(view, kg.split("atomic"), site)
    counts = tails.bincount(minlength=kg.vocab.n_entities)[:, None]
    means = own.new_zeros(len(counts), own.shape[1]).index_add(0, tails, states.to(own)) / counts
    old, new = request.old.first_tokens, request.new.first_tokens
    values = means[new] - means[old].where(request.replaces[:, None], own)
    return values.where(values.isfinite(), request.directions * own.norm(dim=1, keepdim=True) / 4)
