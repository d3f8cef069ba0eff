"""Which facts are to get which tails."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.data.answers import Answers
from lmc_interp.data.facts import Fact, listed_facts
from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.editing.edit import Edit, retargets
from lmc_interp.editing.fork import Fork
from lmc_interp.engine.answers import aliases_in
from lmc_interp.engine.metrics import prediction
from lmc_interp.engine.sweep import score_in_parts
from lmc_interp.engine.variant import merged_edits
from lmc_interp.interventions.deltas import Origin, Terms
from lmc_interp.interventions.directions import output_directions
from lmc_interp.localization.keys import Keys, read_keys
from lmc_interp.sites import Site, as_site

# One for all facts, or one for each. A list in place of one is a tail and then its aliases.
Tails = str | Iterable[str | Sequence[str]]


@dataclass(frozen=True, eq=False)
class Request:
    """Facts of a model, each with a new tail.

    Attributes:
        names: Each new tail, and then its aliases.
        old: The tokens of the present tails.
        new: Those of the new ones.
    """

    view: View
    facts: tuple[Fact, ...]
    names: tuple[tuple[str, ...], ...]
    queries: Queries
    old: Answers
    new: Answers

    @classmethod
    def of(cls, model: Model, facts: Fact | Iterable[Fact], to: Tails) -> Request:
        """Check what was asked for. A single new tail serves for all the facts."""
        view, listed = view_of(model), listed_facts(facts)
        queries = view.task.queries(listed)
        if not isinstance(to, Iterable):
            raise TypeError(f"`to` is the name of an entity, or a list of names, not {to!r}.")
        tails = [to] * len(listed) if isinstance(to, str) else list(to)
        if len(tails) != len(listed):
            raise ValueError(f"There are {len(tails)} new tails for {len(listed)} facts.")
        names = tuple(tuple(aliases_in(tail)) for tail in tails)
        old = view.task.answers([fact.answers for fact in listed], queries)
        request = cls(view, listed, names, queries, old, view.task.new_tails(names, queries))
        for fact, olds, news in zip(listed, old.tolist(), request.new.tolist(), strict=True):
            if any(each[: len(new)] == new for each in olds[:1] for new in news) or news[0] in olds:
                raise ValueError(f"'{fact}' already has that tail. Choose another entity.")
        merged_edits(view, [retargets(listed, request.to)])
        return request

    @property
    def to(self) -> tuple[str, ...]:
        """The new tails."""
        return tuple(names[0] for names in self.names)

    @cached_property
    def fork(self) -> Fork:
        """Where each new tail parts from the old one."""
        return Fork.of(self.queries, self.old.main, self.new.main)

    @property
    def targets(self) -> Int[Tensor, " fact"]:
        """Each new tail's first token that is not the old one's. A graph's has no other."""
        return self.fork.new

    @cached_property
    def rows(self) -> Int[Tensor, " fact"]:
        """Where the facts stand in the graph's `triples`."""
        return self.view.task.graph.find(*self.queries.tokens.T)

    def keys(self, at: Site | str | None) -> Keys:
        """What the direct queries show to the matrix at a site; without `pos`, at the fork."""
        if at is not None and as_site(at).pos is not None:
            return read_keys(self.view, self.queries, at, self.old.first_tokens)
        return read_keys(self.view, self.fork.queries, at, self.fork.old)

    @cached_property
    def directions(self) -> Float[Tensor, "fact d_model"]:
        """The unit vectors from the old answers' embeddings to the new tails' (Eq. 4).

        The old answer is the model's own. Where that is not the fact's tail, as after other
        edits, pushing away from the tail would leave the real rival alone and need a huge write.
        """
        view, fork = self.view, self.fork
        answers = score_in_parts(view, fork.queries, metric=prediction()).long()
        answers = answers.where(answers != fork.new, fork.old)
        new, old = (output_directions(view, fork.queries, ids) for ids in (fork.new, answers))
        old = old * (answers != fork.new).to(old)[:, None]  # The new tail only adds to the old.
        precise = torch.promote_types(new.dtype, torch.float32)
        new, old = new.to("cpu", precise), old.to("cpu", precise)
        return F.normalize(new - old, dim=1)

    def edit(self, terms: Terms, strengths: Tensor, succeeded: Tensor) -> Edit:
        """The edit that these terms make."""
        matrices = self.view.description.matrices[terms.component]
        return Edit(
            origin=Origin.of(self.view),
            terms=terms,
            facts=self.facts,
            to=self.to,
            aliases=tuple(names[1:] for names in self.names),
            strengths=strengths,
            succeeded=succeeded,
            is_routed=matrices[int(terms.layers[0])].ids is not None,
        )
