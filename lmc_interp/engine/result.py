"""What a run gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.counting import Rate
from lmc_interp.data.queries import Queries
from lmc_interp.engine.continuations import Continuations, Later
from lmc_interp.engine.place import Place
from lmc_interp.engine.verdict import Verdict
from lmc_interp.errors import unknown
from lmc_interp.sites import Site, as_site, is_single
from lmc_interp.tasks.task import Task


@dataclass(frozen=True, eq=False)
class Result:
    """The model's answers to queries, and any recorded sites: `result[site]`.

    A recording has the axes [query, layer, pos, features]. It lacks the layer axis if the site
    is one hook point, and any axis that the site gives as a single number or per query.
    """

    task: Task
    queries: Queries
    answer_logits: Float[Tensor, "query d_vocab"]
    recorded: Mapping[Site, Tensor] = field(default_factory=dict)
    continuations: Continuations | None = None
    later: Later | None = None

    def __getitem__(self, site: Site | str) -> Tensor:
        if as_site(site) not in self.recorded:
            raise KeyError(str(unknown("recorded site", site, self.recorded)))
        return self.recorded[as_site(site)]

    def __repr__(self) -> str:
        return f"Result({self.queries!r}, recorded={list(self.recorded)})"

    @cached_property
    def predictions(self) -> Int[Tensor, " query"]:
        """The top token, on the CPU. For a graph's compositions, it is the top entity."""
        return self.task.predictions(self.queries, self._checked_logits).cpu()

    @property
    def names(self) -> list[str]:
        """The predictions by name."""
        return self.queries.like(self.predictions[:, None]).text

    @property
    def correct(self) -> Bool[Tensor, " query"]:
        """Whether the model gives each query's true answer, or one of its several. On the CPU."""
        answers, later = self.task.true_answers(self.queries), None
        if self.continuations and self.later is not None:
            require_numbers(self.later.flatten(start_dim=1), self.queries)
            later = self.continuations.of_answers(self.later.cpu(), answers, answers.numbers)
        first = answers.tokens[answers.numbers, 0]
        return Verdict(first, torch.zeros(first.shape), later).is_said(self.predictions)

    @cached_property
    def _checked_logits(self) -> Float[Tensor, "query d_vocab"]:
        require_numbers(self.answer_logits, self.queries)
        return self.answer_logits

    @property
    def accuracy(self) -> Rate:
        """How many queries get their true answer."""
        return Rate.of(self.correct.numpy())


def require_numbers(
    scores: Float[Tensor, "query n"], queries: Queries, index: Int[Tensor, " query"] | None = None
) -> None:
    """Refuse logits that have overflowed, since the top one of those would be token 0.

    Args:
        index: Which of the queries the scores are of, if not all.
    """
    is_broken = ~(scores.detach().amax(dim=1) < torch.inf)
    if is_broken.any():
        row = int(is_broken.byte().argmax())
        query = queries[row if index is None else index[row]]
        raise FloatingPointError(
            f"The logits for {query.longest} are NaN or infinite. An intervention may be too large "
            "for the model's dtype: make it smaller, or load the model in float32."
        )


def layers_per_query(places: Sequence[Place]) -> int:
    """At how many of a site's places each query has it."""
    return sum(place.queries is None or bool(place.queries[0]) for place in places)


def kept_axes(places: Sequence[Place]) -> list[bool]:
    """Which of [layer, pos, *features] a recording of these places has."""
    place = places[0]
    single = {axis for axis, index in place.site.indices.items() if is_single(index)}
    listed = any(isinstance(index, tuple) for index in (place.site.step, place.site.layer))
    several_layers = listed or layers_per_query(places) > 1
    return [several_layers, *(axis not in single for axis in ("pos", *place.axes))]


def assemble(places: Sequence[Place], recorded: Mapping[Place, Tensor]) -> Tensor:
    """One site's recording, [variant, query, ...], from the recordings of its places."""
    layers = torch.stack([recorded[place] for place in places], dim=2)
    if places[0].queries is not None:  # Each query is zero at all but its own layers.
        layers = layers.unflatten(2, (-1, layers_per_query(places))).sum(dim=2)
    return layers.squeeze(tuple(2 + i for i, kept in enumerate(kept_axes(places)) if not kept))
