"""In which directions a change of an activation harms a language model's ordinary predictions.

A write meant for one key reaches every other token a little, and with hundreds of writes that adds
up. The plain gradient of a fact's loss points where the model is most sensitive in any text, so it
gives the values whose leaks do the most harm. Divided by the Fisher matrix of ordinary text, it
points where this fact is sensitive and other text is not.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.description import Point
from lmc_interp.descriptions.view import View
from lmc_interp.editing.perplexity import log_probability_of_rests
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.gradients import Leaves, Tap, backpropagated
from lmc_interp.engine.measuring import Measuring
from lmc_interp.engine.place import Place
from lmc_interp.engine.variant import Variant
from lmc_interp.sites import Site

Square = Float[Tensor, "d_model d_model"]

# As a share of the Fisher matrix's mean diagonal entry.
RIDGE = 0.3


def fisher_matrix(view: View, point: Point, blocks: Queries) -> Square:
    """The sum of g gᵀ over tokens, where g is the gradient of their text's log probability.

    First tokens are left out, since their residual is unlike any other.
    """
    place, width = Place(Site(point.name), point).with_answers, view.description.d_model
    take = Measuring(view, blocks[:, :1], [log_probability_of_rests(blocks.tokens)])
    leaves: Leaves = []
    total = torch.zeros(width, width, device=view.device)
    with own_batches():
        tapped = Variant(actions=[Tap(place, leaves)])
        for _, targets, gradients in backpropagated(view, take, tapped, leaves):
            later = gradients[targets.position(place) > 0].float()
            total.addmm_(later.T, later)
    return total.cpu()


def preconditioner(fisher: Square) -> Square:
    """What a gradient is multiplied by. Only the direction of the product counts."""
    scaled = fisher / fisher.diagonal().mean().clamp(min=torch.finfo(fisher.dtype).tiny)
    return torch.linalg.inv(scaled + RIDGE * torch.eye(len(fisher)))
