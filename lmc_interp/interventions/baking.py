"""Making weight changes permanent, in a copy."""

from dataclasses import replace

import torch

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.backends.native import Backend
from lmc_interp.engine.intervention import Intervention, flatten, merged_edits


def bake(model: Transformer, *interventions: Intervention) -> Transformer:
    """A new model, without hooks, whose weights hold these edits and lesions.

    As in `run`, lesions come first and edits are added on top.
    """
    model, listed = Backend(model).model, flatten(interventions)
    tails = merged_edits(model, (intervention.retargeted for intervention in listed))
    edits = tuple((*query, tail) for query, tail in tails.items())
    with torch.inference_mode(False), torch.no_grad():
        weights = model.copy_weights()
        for intervention in listed:
            weights |= intervention.substitute(model, weights)
        for intervention in listed:
            weights |= intervention.bake(model, weights)
        history = replace(model.history, edits=edits)
        return Transformer(model.config, model.kg, weights=weights, history=history)
