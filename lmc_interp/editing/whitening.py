"""Keys that steer clear of what other facts show to the same matrix."""

from collections.abc import Mapping

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.data.queries import QueriesLike
from lmc_interp.descriptions.view import View
from lmc_interp.editing.background import Background
from lmc_interp.editing.moments import Moment, second_moments, with_ridge
from lmc_interp.localization.keys import Keys


def moments_to_spare(
    view: View, keys: Keys, preserve: QueriesLike | None, background: Background
) -> Mapping[int, Moment]:
    """C at the keys' layers.

    It is over the preserved queries: at the keys' position in a graph's, and at every position in
    text. By default those are all atomic facts, or the background text.
    """
    kg, layers = view.task.vocabulary.kg, keys.layers.unique().tolist()
    if preserve is None and kg is None:
        return background.covariances(view, keys.component, layers)
    preserved = view.task.graph.split("atomic") if preserve is None else view.task.queries(preserve)
    pos = None if kg is None else keys.pos
    return second_moments(view, keys.component, layers, preserved, pos=pos)


def whitened(
    seen: Float[Tensor, "fact key hidden"],
    layers: Int[Tensor, " fact"],
    experts: Int[Tensor, " fact"],
    moments: Mapping[int, Moment],
) -> Float[Tensor, "fact hidden"]:
    """For each fact alone, the u with the least uᵀCu that gives 1 at each of its keys but zeros.

    For a single key k that is C⁻¹k / (kᵀC⁻¹k).
    """
    sites, which = torch.column_stack([layers, experts]).unique(dim=0, return_inverse=True)
    dtype, seen = seen.dtype, seen.double()
    turned = torch.empty_like(seen)
    for number, (layer, expert) in enumerate(sites.tolist()):
        own = seen[which == number]
        solved = torch.linalg.solve(
            with_ridge(moments[layer][expert], torch.mean), own.flatten(end_dim=1).T
        )
        turned[which == number] = solved.T.reshape(own.shape)
    shares = torch.linalg.pinv(turned @ seen.mT).sum(dim=1, keepdim=True)
    return (shares @ turned)[:, 0].to(dtype)
