"""Making weight changes permanent, in a copy."""

import torch
from torch import Tensor

from lmc_interp.backends.base import Model
from lmc_interp.backends.choice import backend_of
from lmc_interp.engine.intervention import Intervention, flatten, merged_edits


def bake(model: Model, *interventions: Intervention) -> Model:
    """A new model, without hooks, whose weights hold these edits and lesions.

    As in `run`, lesions come first and edits are added on top.
    """
    backend, listed = backend_of(model), flatten(interventions)
    tails = merged_edits(backend, (intervention.retargeted for intervention in listed))
    with torch.inference_mode(False), torch.no_grad():
        changed: dict[str, Tensor] = {}
        for intervention in listed:
            changed |= intervention.substitute(backend, changed)
        for intervention in listed:
            changed |= intervention.bake(backend, {**backend.weights, **changed})
        return backend.rebuilt(changed, tuple((*query, tail) for query, tail in tails.items()))
