"""Running queries under interventions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.place import Place
from lmc_interp.engine.planner import Piece, execute
from lmc_interp.engine.resolve import places_of
from lmc_interp.engine.result import Result, assemble
from lmc_interp.engine.variant import Variant
from lmc_interp.sites import Site, as_site

Sites = Site | str | Sequence[Site | str]


def run(
    model: Model, queries: QueriesLike, *interventions: Intervention, record: Sites = ()
) -> Result:
    """Run queries with all these interventions acting together, without gradients.

    Args:
        model: Left as it was, whatever happens.
        queries: A string, a list of strings, token ids or `Queries`; lengths may differ.
        interventions: Weight changes act first. The rest follow in forward order, and in this
            order where they meet at one site. Donors run without any of them.
        record: Sites to keep, after the interventions have acted. Read them as `result[site]`.
    """
    view = view_of(model)
    checked, sites = view.task.queries(queries), places_by_site(view, record)
    variant = Variant.bind(view, interventions)
    pieces = execute(view, checked, [variant], 1, all_places(sites))
    return next(whole_results(view, checked, pieces, sites))


def record(
    model: Model, queries: QueriesLike, sites: Sites, *interventions: Intervention
) -> list[Tensor]:
    """One recording per site, as `run` would give them. The pass ends at the last of the sites."""
    view = view_of(model)
    checked, by_site = view.task.queries(queries), places_by_site(view, sites)
    variant = Variant.bind(view, interventions)
    pieces = execute(view, checked, [variant], 1, all_places(by_site), needs_logits=False)
    parts = [[assemble(places, p.recorded)[0] for places in by_site.values()] for p in pieces]
    return [torch.cat(recording) for recording in zip(*parts, strict=True)]


def differentiable_logits(
    model: Model, queries: QueriesLike, *interventions: Intervention
) -> Float[Tensor, "query d_vocab"]:
    """The answer logits, with gradients to the tensors that the interventions hold."""
    view = view_of(model)
    variant = Variant.bind(view, interventions)
    pieces = execute(view, view.task.queries(queries), [variant], 1, [], gradients=True)
    with own_batches(), torch.enable_grad():
        return torch.cat([piece.logits[0] for piece in pieces if piece.logits is not None])


def places_by_site(view: View, sites: Sites) -> dict[Site, list[Place]]:
    """The places of each site."""
    listed = [sites] if isinstance(sites, Site | str) else sites
    return {as_site(site): places_of(view.description, site) for site in listed}


def all_places(sites: dict[Site, list[Place]]) -> list[Place]:
    """The places of all sites."""
    return [place for places in sites.values() for place in places]


def whole_results(
    view: View, queries: Queries, pieces: Iterable[Piece], sites: dict[Site, list[Place]]
) -> Iterator[Result]:
    """A result for each variant, as soon as all its queries have run."""
    wholes: list[Tensor] = []
    for piece in pieces:
        assert piece.logits is not None
        parts = [piece.logits, *(assemble(places, piece.recorded) for places in sites.values())]
        if len(piece.rows) == len(queries):
            wholes = parts
        else:
            wholes = wholes or [p.new_empty(len(p), len(queries), *p.shape[2:]) for p in parts]
            for whole, part in zip(wholes, parts, strict=True):
                whole[:, piece.rows.index] = part
        if piece.rows.index[-1] == len(queries) - 1:
            for logits, *recorded in zip(*wholes, strict=True):
                yield Result(view.task, queries, logits, dict(zip(sites, recorded, strict=True)))
            wholes = []
