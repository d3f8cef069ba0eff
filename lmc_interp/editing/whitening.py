"""Keys that steer clear of what other facts show to the same matrix."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.backends.native import Backend
from lmc_interp.data.queries import QueriesLike
from lmc_interp.engine.intervention import Cell
from lmc_interp.engine.planner import execute, own_batches
from lmc_interp.localization.locate import KEY_COMPONENTS, Keys
from lmc_interp.sites import Site

# As a share of the second moment's mean diagonal.
RIDGE = 0.01


def whitened(
    model: Transformer, keys: Keys, preserve: QueriesLike | None
) -> Float[Tensor, "fact hidden"]:
    """C⁻¹h for each key h, in float64.

    C is the second moment of the gate-weighted hidden vectors that the preserved queries, by
    default all atomic facts, give that key's expert or MLP at that key's layer and position.
    """
    matrices, which = torch.column_stack([keys.layers, keys.experts]).unique(
        dim=0, return_inverse=True
    )
    preserved = model.graph.split("atomic") if preserve is None else preserve
    result = keys.hidden.double().clone()
    with own_batches():
        moments = _second_moments(model, keys, matrices, preserved)
    for number, moment in enumerate(moments):
        # An expert that no preserved query reaches has nothing to avoid.
        moment.diagonal().add_(RIDGE * moment.diagonal().mean() or 1.0)
        result[which == number] = torch.linalg.solve(moment, result[which == number].T).T
    return result


def _second_moments(
    model: Transformer, keys: Keys, matrices: Int[Tensor, "matrix 2"], preserved: QueriesLike
) -> Float[Tensor, "matrix hidden hidden"]:
    backend, width = Backend(model), keys.hidden.shape[1]
    places = {
        layer: [
            backend.places(Site(name, layer=layer, pos=keys.pos))[0]
            for name in KEY_COMPONENTS[keys.component]
        ]
        for layer in matrices[:, 0].unique().tolist()
    }
    moments = torch.zeros(len(matrices), width, width, dtype=torch.float64)
    record = [place for listed in places.values() for place in listed]
    for piece in execute(
        backend, backend.queries(preserved), [Cell()], 1, record, needs_logits=False
    ):
        for moment, (layer, expert) in zip(moments, matrices.tolist(), strict=True):
            hidden, *routing = (piece.recorded[place][0, :, 0] for place in places[layer])
            if routing:
                ids, weights = routing
                hidden = hidden[ids == expert] * weights[ids == expert][:, None]
            hidden = hidden.to(keys.hidden.dtype)
            moment += (hidden.T @ hidden).cpu()
    return moments
