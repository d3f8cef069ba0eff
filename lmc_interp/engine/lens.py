"""Recorded residuals as logits."""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from lmc_interp.descriptions.view import View
from lmc_interp.devices import sent
from lmc_interp.engine.budget import budget_in_numbers
from lmc_interp.engine.digest import Digest, Digested
from lmc_interp.engine.place import Place
from lmc_interp.engine.resolve import places_of
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.running import usable_shortcuts
from lmc_interp.engine.variant import PLAIN
from lmc_interp.sites import Site

_READINGS_AT_ONCE = 2048


def lens_places(view: View, site: Site) -> list[Place]:
    """What to record in order to read a residual site through the lens."""
    view.description.require("lens")
    return places_of(view.description, site.at(pos=None) if view.description.has_coda else site)


def lens_readings(
    view: View, site: Site, rows: Rows, recorded: Float[Tensor, "layer row column d_model"]
) -> Iterator[Float[Tensor, "reading row d_vocab"]]:
    """The logits at each layer and, within it, at each of the site's positions; some at a time."""
    if view.description.has_coda:
        columns = places_of(view.description, site)[0].positions(rows).clamp(min=0)
        columns = columns - rows.lengths[:, None]
        for resid in recorded:
            yield _through_coda(view, rows, resid, columns).transpose(0, 1)
        return
    # A softmax over the logits takes as much again, and so may the allocator.
    at_once = max(1, budget_in_numbers(view) // (4 * len(rows) * view.description.d_vocab))
    for some in recorded.transpose(1, 2).flatten(end_dim=1).split(at_once):
        yield view.lens(some.reshape(-1, 1, some.shape[-1])).view(len(some), len(rows), -1)


def lens_digests(
    view: View,
    site: Site,
    rows: Rows,
    recorded: Float[Tensor, "layer row column d_model"],
    digest: Digest,
) -> Digested:
    """The digest of each of `lens_readings`, one row after the other."""
    description = view.description
    narrows = digest.is_narrow and usable_shortcuts(view, PLAIN).narrows_head
    if not narrows or description.has_coda:
        readings = lens_readings(view, site, rows, recorded)
        return torch.cat(
            [digest[rows.index.repeat(len(r))].of(r.flatten(end_dim=1)) for r in readings]
        )
    parts = []
    layers_at_once = max(1, _READINGS_AT_ONCE // recorded.shape[1:3].numel())
    for resid in recorded.transpose(1, 2).split(layers_at_once):
        own = digest[rows.index.repeat(resid.shape[:2].numel())]
        with own.narrowing(view.plain_twin, description):
            logits = view.lens(resid.reshape(-1, 1, resid.shape[-1]))
        parts.append(own.of_own_tokens(logits[:, 0]))
    return torch.cat(parts)


def _through_coda(
    view: View, rows: Rows, resid: Float[Tensor, "row pos d_model"], columns: Tensor
) -> Float[Tensor, "row column d_vocab"]:
    """Layers that follow the loop attend, so they need each query whole, and without padding."""
    logits = resid.new_empty(*columns.shape, view.description.d_vocab)
    for length in rows.lengths.unique().tolist():
        [own] = (rows.lengths == length).nonzero(as_tuple=True)
        tokens = sent(rows.queries.tokens[own, -length:], resid.device)
        whole = view.lens(resid[own, -length:], tokens)
        logits[own] = whole[torch.arange(len(own))[:, None], columns[own]]
    return logits
