"""Running queries under interventions."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lmc_interp.data.answers import Answers
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.devices import sent
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.continuations import Continuations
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
        queries: Strings, facts, chains or chat messages; token ids, alone or as a tokenizer gives
            them with their mask; or `Queries`. Lengths may differ.
        interventions: Weight changes act first. The rest follow in forward order, and in this
            order where they meet at one site. Donors run without any of them.
        record: Sites to keep, after the interventions have acted. Read them as `result[site]`.

    Returns:
        A `Result`, with the answers, their logits and any recordings.
    """
    view = view_of(model)
    checked, sites = view.task.queries(queries), places_by_site(view, record)
    variant = Variant.bind(view, interventions)
    fed = Continuations.of(answers_of_facts(view, checked))
    pieces = execute(view, checked, [variant], 1, all_places(sites), continuations=fed)
    return next(whole_results(view, checked, pieces, sites, fed))


def record(
    model: Model, queries: QueriesLike, sites: Sites, *interventions: Intervention
) -> list[Tensor]:
    """One recording per site, as `run` would give them. The pass ends at the last of the sites."""
    parts = list(record_in_parts(model, queries, sites, *interventions))
    return [torch.cat(recording) for recording in zip(*parts, strict=True)]


def record_in_parts(
    model: Model, queries: QueriesLike, sites: Sites, *interventions: Intervention
) -> Iterator[list[Tensor]]:
    """`record`, for as many queries at a time as fit the budget."""
    view = view_of(model)
    checked, by_site = view.task.queries(queries), places_by_site(view, sites)
    variant = Variant.bind(view, interventions)
    for piece in execute(view, checked, [variant], 1, all_places(by_site), needs_logits=False):
        yield [assemble(places, piece.recorded)[0] for places in by_site.values()]


def differentiable_run(
    model: Model, queries: QueriesLike, *interventions: Intervention, answers: Answers | None = None
) -> Result:
    """`run`, with gradients to the tensors that the interventions hold. It can judge `answers`."""
    view = view_of(model)
    checked, variant = view.task.queries(queries), Variant.bind(view, interventions)
    fed = None if answers is None else Continuations.of([answers])
    pieces = execute(view, checked, [variant], 1, [], continuations=fed, gradients=True)
    with own_batches(), torch.enable_grad():
        return next(whole_results(view, checked, pieces, {}, fed))


def answers_of_facts(view: View, queries: Queries) -> list[Answers]:
    """The true answers if they may be long, since `Result.correct` then needs them fed."""
    return [view.task.true_answers(queries)] if queries.origins and queries.have_answers else []


def places_by_site(view: View, sites: Sites) -> dict[Site, list[Place]]:
    """The places of each site."""
    listed = [sites] if isinstance(sites, Site | str) else sites
    return {as_site(site): places_of(view.description, site) for site in listed}


def all_places(sites: dict[Site, list[Place]]) -> list[Place]:
    """The places of all sites."""
    return [place for places in sites.values() for place in places]


def whole_results(
    view: View,
    queries: Queries,
    pieces: Iterable[Piece],
    sites: dict[Site, list[Place]],
    continuations: Continuations | None,
) -> Iterator[Result]:
    """A result for each variant, as soon as all its queries have run."""
    wholes: list[Tensor] = []
    n_done = 0
    for piece in pieces:
        assert piece.answers is not None
        later = piece.answers[..., :0] if piece.later is None else piece.later
        parts = [piece.answers, later, *(assemble(own, piece.recorded) for own in sites.values())]
        if len(piece.rows) == len(queries) and not piece.rows.is_trimmed:
            wholes = parts
        else:
            wholes = wholes or [p.new_empty(len(p), len(queries), *p.shape[2:]) for p in parts]
            for whole, part in zip(wholes, parts, strict=True):
                whole.index_copy_(1, sent(piece.rows.index, part.device), part)
        n_done += len(piece.rows)
        if n_done == len(queries):
            for logits, later, *recordings in zip(*wholes, strict=True):
                recorded = dict(zip(sites, recordings, strict=True))
                yield Result(view.task, queries, logits, recorded, continuations, later)
            wholes, n_done = [], 0
