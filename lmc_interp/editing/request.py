"""Which facts are to get which tails."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.data.answers import Answers
from lmc_interp.data.facts import Fact, listed_facts
from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.editing.edit import FORGOTTEN, Edit, retargets
from lmc_interp.editing.fork import Fork
from lmc_interp.engine.answers import aliases_in
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.metrics import flips_to, prediction
from lmc_interp.engine.sweep import score_in_parts
from lmc_interp.engine.variant import merged_edits
from lmc_interp.interventions.deltas import Origin, Terms
from lmc_interp.interventions.directions import output_directions
from lmc_interp.localization.keys import Keys, read_keys
from lmc_interp.sites import Site, as_site

# One for all facts, or one for each. A list in place of one is a tail and then its aliases.
Tails = str | Iterable[str | Sequence[str]]
Names = tuple[tuple[str, ...], ...]


def tails_for(facts: Sequence[Fact], to: Tails) -> Names:
    """Each fact's new tail, and then its aliases."""
    if not isinstance(to, Iterable):
        raise TypeError(f"`to` is the name of an entity, or a list of names, not {to!r}.")
    tails = [to] * len(facts) if isinstance(to, str) else list(to)
    if len(tails) != len(facts):
        raise ValueError(f"There are {len(tails)} new tails for {len(facts)} facts.")
    names = tuple(tuple(aliases_in(tail)) for tail in tails)
    for fact, own in zip(facts, names, strict=True):
        if own[0] == FORGOTTEN:
            raise ValueError(f"The new tail of '{fact}' is empty. To remove a fact, use `forget`.")
    return names


@dataclass(frozen=True, eq=False)
class Request:
    """Facts of a model, each with a new tail.

    Attributes:
        facts: With the tails that the model is to lose. For a fact that was edited and baked,
            that is the baked one. A fact that is new to the model has its new tail.
        names: Each new tail, and then its aliases.
        old: The tokens of the present tails.
        new: Those of the new ones. For a fact that is to be forgotten, they are the old.
    """

    view: View
    facts: tuple[Fact, ...]
    names: Names
    queries: Queries
    old: Answers
    new: Answers

    @classmethod
    def of(cls, view: View, facts: Sequence[Fact], names: Names) -> Request:
        """Check what was asked for."""
        kg, baked = view.task.vocabulary.kg, {edit[:2]: edit[2] for edit in view.baked_edits}
        queries = view.task.queries(facts if kg is None else [(f.head, f.relation) for f in facts])
        if kg is not None:
            facts = _as_in_graph(view, facts, names, queries, baked)
        facts = tuple(
            replace(fact, tail=tail, aliases=())
            if (tail := baked.get((fact.head, fact.relation))) and tail != fact.tail
            else fact
            for fact in facts
        )
        wanted = [f.answers if n[0] == FORGOTTEN else n for f, n in zip(facts, names, strict=True)]
        old = view.task.answers([fact.answers for fact in facts], queries)
        return cls(view, facts, names, queries, old, view.task.new_tails(wanted, queries))

    @classmethod
    def of_changes(cls, model: Model, facts: Fact | Iterable[Fact], to: Tails) -> Request:
        """A request in which every fact gets another tail than it has."""
        listed = listed_facts(facts)
        request = cls.of(view_of(model), listed, tails_for(listed, to))
        answers = zip(request.facts, request.old.tolist(), request.new.tolist(), strict=True)
        for fact, olds, news in answers:
            if any(olds[0][: len(new)] == new for new in news) or news[0] in olds:
                raise ValueError(f"'{fact}' already has that tail. Choose another entity.")
        return request

    def distinct(self) -> Request:
        """The request with each fact once. One that is given two tails is an error."""
        pairs = list(zip(self.facts, self.names, strict=True))
        merged_edits(self.view, (retargets([fact], names[:1]) for fact, names in pairs))
        once = {(fact.head, fact.relation): (fact, names) for fact, names in pairs}
        if len(once) == len(pairs):
            return self
        facts, names = zip(*once.values(), strict=True)
        return Request.of(self.view, facts, names)

    @property
    def to(self) -> tuple[str, ...]:
        """The new tails."""
        return tuple(names[0] for names in self.names)

    @cached_property
    def forgets(self) -> Bool[Tensor, " fact"]:
        """Which facts are to be forgotten."""
        return torch.tensor([tail == FORGOTTEN for tail in self.to])

    @cached_property
    def replaces(self) -> Bool[Tensor, " fact"]:
        """Which facts go from one tail to another, and so are neither new nor to be forgotten."""
        pairs = zip(self.old.main.tolist(), self.new.main.tolist(), strict=True)
        return torch.tensor([old != new for old, new in pairs])

    def succeeds(self, *acting: Intervention) -> Bool[Tensor, " fact"]:
        """Whether each direct query gives its new tail, or no longer gives a forgotten one."""
        said = score_in_parts(self.view, self.queries, *acting, metric=flips_to(self.new))
        return said.bool() ^ self.forgets

    @cached_property
    def fork(self) -> Fork:
        """Where each new tail parts from the old one."""
        return Fork.of(self.queries, self.old.main, self.new.main)

    @cached_property
    def rows(self) -> Int[Tensor, " fact"]:
        """Where the facts stand in the graph's `triples`; -1 for new ones."""
        return self.view.task.graph.find(*self.queries.tokens.T)

    def keys(self, at: Site | str | None, **choice: Any) -> Keys:
        """What the direct queries show to the matrix at a site; without `pos`, at the fork."""
        if self.queries.kg is not None or (at is not None and as_site(at).pos is not None):
            return read_keys(self.view, self.queries, at, self.old.first_tokens, **choice)
        return read_keys(self.view, self.fork.queries, at, self.fork.old, **choice)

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

    def edit(self, terms: Terms, strengths: Tensor, succeeded: Tensor | None = None) -> Edit:
        """The edit that these terms make: one for each fact, or several such rounds."""
        matrices = self.view.description.matrices.get(terms.component, {})
        return Edit(
            origin=Origin.of(self.view),
            terms=terms,
            owners=torch.arange(len(terms)) % len(self.facts),
            facts=self.facts,
            to=self.to,
            aliases=tuple(names[1:] for names in self.names),
            strengths=strengths,
            succeeded=strengths > 0 if succeeded is None else succeeded,
            is_routed=bool(len(terms)) and matrices[int(terms.layers[0])].ids is not None,
        )


def _as_in_graph(
    view: View,
    facts: Sequence[Fact],
    names: Names,
    queries: Queries,
    baked: Mapping[tuple[str, str], str],
) -> list[Fact]:
    """The facts must be the graph's. One that is to be taught replaces any that the graph has."""
    kg = view.task.graph
    rows = kg.find(*queries.tokens.T).tolist()
    stated, found = [], []
    for fact, (tail, *_), row in zip(facts, names, rows, strict=True):
        is_baked = (fact.head, fact.relation) in baked
        if fact.tail != tail and not is_baked:
            stated.append(fact)
        found.append(kg.fact(row) if fact.tail == tail and row >= 0 and not is_baked else fact)
    if stated:
        kg.rows_of(stated)
    return found
