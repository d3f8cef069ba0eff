"""Running queries under interventions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lmc_interp.backends.base import Backend, Model
from lmc_interp.backends.choice import backend_of
from lmc_interp.backends.place import Place
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.engine.intervention import Cell, Intervention
from lmc_interp.engine.planner import Piece, execute
from lmc_interp.engine.result import Result, assemble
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
    backend = backend_of(model)
    checked, sites = backend.queries(queries), places_by_site(backend, record)
    cell = Cell.bind(backend, interventions)
    pieces = execute(backend, checked, [cell], 1, all_places(sites))
    return next(whole_results(checked, pieces, sites))


def record(
    model: Model, queries: QueriesLike, sites: Sites, *interventions: Intervention
) -> list[Tensor]:
    """One recording per site, as `run` would give them. The pass ends at the last of the sites."""
    backend = backend_of(model)
    checked, by_site = backend.queries(queries), places_by_site(backend, sites)
    cell = Cell.bind(backend, interventions)
    pieces = execute(backend, checked, [cell], 1, all_places(by_site), needs_logits=False)
    parts = [[assemble(places, p.recorded)[0] for places in by_site.values()] for p in pieces]
    return [torch.cat(recording) for recording in zip(*parts, strict=True)]


def places_by_site(backend: Backend, sites: Sites) -> dict[Site, list[Place]]:
    """The places of each site."""
    listed = [sites] if isinstance(sites, Site | str) else sites
    return {as_site(site): backend.places(site) for site in listed}


def all_places(sites: dict[Site, list[Place]]) -> list[Place]:
    """The places of all sites."""
    return [place for places in sites.values() for place in places]


def whole_results(
    queries: Queries, pieces: Iterable[Piece], sites: dict[Site, list[Place]]
) -> Iterator[Result]:
    """A result for each cell, as soon as all its queries have run."""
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
                yield Result(queries, logits, dict(zip(sites, recorded, strict=True)))
            wholes = []
