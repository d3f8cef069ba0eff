"""Recorded residuals as logits."""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from lmc_interp.descriptions.view import View
from lmc_interp.engine.budget import budget_in_numbers
from lmc_interp.engine.place import Place
from lmc_interp.engine.resolve import places_of
from lmc_interp.engine.rows import Rows
from lmc_interp.sites import Site


def lens_places(view: View, site: Site) -> list[Place]:
    """What to record in order to read a residual site through the lens."""
    view.description.require("lens")
    return places_of(view.description, site.at(pos=None) if view.description.has_coda else site)


def lens_readings(
    view: View, site: Site, rows: Rows, recorded: Float[Tensor, "layer row column d_model"]
) -> Iterator[Float[Tensor, "row d_vocab"]]:
    """The logits at each layer and, within it, at each of the site's positions."""
    if view.description.has_coda:
        columns = places_of(view.description, site)[0].positions(rows).clamp(min=0)
        columns = columns - rows.lengths[:, None]
        for resid in recorded:
            yield from _through_coda(view, rows, resid, columns).unbind(dim=1)
        return
    # A softmax over the logits takes as much again, and so may the allocator.
    at_once = max(1, budget_in_numbers(view) // (4 * len(rows) * view.description.d_vocab))
    for some in recorded.transpose(1, 2).flatten(end_dim=1).split(at_once):
        yield from view.lens(some.reshape(-1, 1, some.shape[-1])).view(len(some), len(rows), -1)


def _through_coda(
    view: View, rows: Rows, resid: Float[Tensor, "row pos d_model"], columns: Tensor
) -> Float[Tensor, "row column d_vocab"]:
    """Layers that follow the loop attend, so they need each query whole, and without padding."""
    logits = resid.new_empty(*columns.shape, view.description.d_vocab)
    for length in rows.lengths.unique().tolist():
        [own] = (rows.lengths == length).nonzero(as_tuple=True)
        whole = view.lens(resid[own, -length:], rows.queries.tokens[own, -length:])
        logits[own] = whole[torch.arange(len(own))[:, None], columns[own]]
    return logits
