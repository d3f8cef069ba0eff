"""Which facts are to get which tails."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.data.facts import Fact, listed_facts
from lmc_interp.data.queries import Queries
from lmc_interp.data.search import first_where
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.editing.edit import Edit, retargets
from lmc_interp.engine.metrics import prediction
from lmc_interp.engine.sweep import score_in_parts
from lmc_interp.engine.variant import merged_edits
from lmc_interp.interventions.deltas import Origin, Terms
from lmc_interp.interventions.directions import output_directions
from lmc_interp.localization.keys import Keys, read_keys
from lmc_interp.sites import Site


@dataclass(frozen=True, eq=False)
class Request:
    """Facts of a model, each with a new tail.

    Attributes:
        answers: The tokens of their present tails.
        targets: Those of the new ones.
    """

    view: View
    facts: tuple[Fact, ...]
    to: tuple[str, ...]
    queries: Queries
    answers: Int[Tensor, " fact"]
    targets: Int[Tensor, " fact"]

    @classmethod
    def of(cls, model: Model, facts: Fact | Iterable[Fact], to: str | Iterable[str]) -> Request:
        """Check what was asked for. A single new tail serves for all the facts."""
        view, listed = view_of(model), listed_facts(facts)
        queries = view.task.asking(listed)
        if not isinstance(to, Iterable):
            raise TypeError(f"`to` is the name of an entity, or a list of names, not {to!r}.")
        tails = (to,) * len(listed) if isinstance(to, str) else tuple(to)
        if len(tails) != len(listed):
            raise ValueError(f"There are {len(tails)} new tails for {len(listed)} facts.")
        answers = view.task.tokens([fact.tail for fact in listed], queries)
        targets = view.task.new_tails(tails, queries)
        if (row := first_where(targets == answers)) is not None:
            raise ValueError(f"'{listed[row]}' already has that tail. Choose another entity.")
        merged_edits(view, [retargets(listed, tails)])
        return cls(view, listed, tails, queries, answers, targets)

    @cached_property
    def rows(self) -> Int[Tensor, " fact"]:
        """Where the facts stand in the graph's `triples`."""
        return self.view.task.graph.find(*self.queries.tokens.T)

    def keys(self, at: Site | str | None) -> Keys:
        """What the direct queries show to the matrix at a site."""
        return read_keys(self.view, self.queries, at, self.answers)

    @cached_property
    def directions(self) -> Float[Tensor, "fact d_model"]:
        """The unit vectors from the old answers' embeddings to the new tails' (Eq. 4).

        The old answer is the model's own. Where that is not the fact's tail, as after other
        edits, pushing away from the tail would leave the real rival alone and need a huge write.
        """
        answers = score_in_parts(self.view, self.queries, metric=prediction()).long()
        answers = answers.where(answers != self.targets, self.answers)
        new, old = (
            output_directions(self.view, self.queries, ids) for ids in (self.targets, answers)
        )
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
            strengths=strengths,
            succeeded=succeeded,
            is_routed=matrices[int(terms.layers[0])].ids is not None,
        )
