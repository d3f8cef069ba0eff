"""What a run gives back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.backends.place import Place
from lmc_interp.counting import Rate
from lmc_interp.data.queries import Queries
from lmc_interp.data.search import matching
from lmc_interp.errors import unknown
from lmc_interp.sites import PerQuery, Site, as_site


@dataclass(frozen=True, eq=False)
class Result:
    """The model's answers to queries, and any recorded sites: `result[site]`.

    A recording has the axes [query, layer, pos, features]. It lacks the layer axis if the site
    is one hook point, and any axis that the site gives as a single number or per query.
    """

    queries: Queries
    answer_logits: Float[Tensor, "query d_vocab"]
    recorded: Mapping[Site, Tensor] = field(default_factory=dict)

    def __getitem__(self, site: Site | str) -> Tensor:
        if as_site(site) not in self.recorded:
            raise KeyError(str(unknown("recorded site", site, self.recorded)))
        return self.recorded[as_site(site)]

    def __repr__(self) -> str:
        return f"Result({self.queries!r}, recorded={list(self.recorded)})"

    @cached_property
    def predictions(self) -> Int[Tensor, " query"]:
        """The top token, among entities for compositions and among all for atomic ones."""
        logits, kg = self.answer_logits, self.queries.kg
        if kg is None:
            return logits.max(dim=1).indices
        best, entity = logits[:, : kg.vocab.n_entities].max(dim=1)
        rival, other = logits[:, kg.vocab.n_entities :].max(dim=1)
        is_atomic = self.queries.lengths.to(logits.device) <= 2
        return torch.where(is_atomic & (rival > best), other + kg.vocab.n_entities, entity)

    @property
    def names(self) -> list[str]:
        """The predictions by name."""
        return self.queries.like(self.predictions[:, None]).text

    @property
    def correct(self) -> Bool[Tensor, " query"]:
        """Whether each prediction is the graph's answer, or one of its several."""
        return self.predictions == self.likeliest(known_answers(self.queries))

    def likeliest(self, answers: Int[Tensor, " query"]) -> Int[Tensor, " query"]:
        """The graph's answers, with the model's favourite where a fact has several tails."""
        kg, logits = self.queries.kg, self.answer_logits
        answers = answers.to(logits.device)
        if kg is None or not kg.has_several_tails:
            return answers
        first = self.queries.like(self.queries.tokens.cpu()).facts_used[:, -1]
        query, rows = matching(first, kg.first_rows)
        query, tails = query.to(answers), kg.triples[rows, 2].to(answers)
        right = torch.full_like(logits, -torch.inf).index_put_((query, tails), logits[query, tails])
        return right.max(dim=1).indices

    @property
    def accuracy(self) -> Rate:
        """How many predictions are the graph's answer."""
        return Rate.of(self.correct.cpu().numpy())


def known_answers(queries: Queries) -> Int[Tensor, " query"]:
    """The graph's answers. A query that has none is an error."""
    answers = queries.like(queries.tokens.cpu()).answers
    for row in (answers < 0).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"No graph gives an answer to {queries[row].text[0]!r}, so name the token to score."
        )
    return answers


def layers_per_query(places: Sequence[Place]) -> int:
    """At how many of a site's places each query has it."""
    return sum(place.queries is None or bool(place.queries[0]) for place in places)


def kept_axes(places: Sequence[Place]) -> list[bool]:
    """Which of [layer, pos, *features] a recording of these places has."""
    place = places[0]
    single = {
        axis for axis, index in place.site.indices.items() if isinstance(index, int | PerQuery)
    }
    listed = any(isinstance(index, tuple) for index in (place.site.step, place.site.layer))
    several_layers = listed or layers_per_query(places) > 1
    return [several_layers, *(axis not in single for axis in ("pos", *place.axes))]


def assemble(places: Sequence[Place], recorded: Mapping[Place, Tensor]) -> Tensor:
    """One site's recording, [cell, query, ...], from the recordings of its places."""
    layers = torch.stack([recorded[place] for place in places], dim=2)
    if places[0].queries is not None:  # Each query is zero at all but its own layers.
        layers = layers.unflatten(2, (-1, layers_per_query(places))).sum(dim=2)
    return layers.squeeze(tuple(2 + i for i, kept in enumerate(kept_axes(places)) if not kept))
