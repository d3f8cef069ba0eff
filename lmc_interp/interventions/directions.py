"""The direction in the residual stream that stands for an answer."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.lens import lens_places, lens_readings
from lmc_interp.engine.planner import execute
from lmc_interp.engine.variant import Variant
from lmc_interp.sites import Site, per_query


def output_directions(
    view: View, queries: Queries, tokens: Int[Tensor, " query"]
) -> Float[Tensor, "query d_model"]:
    """Each token's row of the unembedding, without the final gain.

    Where a projection or a whole head lies between the residual and the unembedding, as in
    OPT-350m or ALBERT, those rows are in another space. The gradient of the token's logit, at the
    query's last residual, then stands in.
    """
    if (name := view.description.unembedding) is not None:
        weight = view.weight(name)
        return weight[tokens.to(weight.device)]
    site = Site("resid", layer=-1, pos=per_query(view.task.answer_positions(queries)))
    [place], directions = lens_places(view, site), []
    with own_batches(), torch.inference_mode(False), torch.enable_grad():
        for piece in execute(view, queries, [Variant()], 1, [place], needs_logits=False):
            rows, resid = piece.rows, piece.recorded[place].clone().requires_grad_()
            [[logits]] = lens_readings(view, site, rows, resid)
            own = logits.gather(1, tokens[rows.index, None].to(logits.device))
            directions.append(torch.autograd.grad(own.sum(), resid)[0][0].sum(dim=1))
    return torch.cat(directions)
