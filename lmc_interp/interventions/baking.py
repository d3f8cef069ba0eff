"""Making weight changes permanent, in a copy."""

import torch

from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.intervention import Intervention, flatten
from lmc_interp.engine.variant import changed_weights, joined_changes, merged_edits


def bake(model: Model, *interventions: Intervention) -> Model:
    """Write edits and lesions into weights, to save them or to use them elsewhere.

    As in `run`, lesions come first and edits are added on top.

    Returns:
        A new model of the same kind, without hooks.
    """
    view, listed = view_of(model), flatten(interventions)
    view.description.require("weights")
    tails = merged_edits(view, (intervention.retargeted for intervention in listed))
    with torch.inference_mode(False), torch.no_grad():
        masks = joined_changes(intervention.weight_changes(view) for intervention in listed)
        changed = changed_weights(view, masks)
        for intervention in listed:
            changed |= intervention.bake(view, changed)
        return view.with_weights(changed, tuple((*query, tail) for query, tail in tails.items()))
