"""Which facts are to get which tails."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.backends.base import Backend, Model
from lmc_interp.backends.choice import backend_of
from lmc_interp.data.facts import Fact, listed_facts
from lmc_interp.data.queries import Queries
from lmc_interp.editing.edit import Edit, retargets
from lmc_interp.engine.intervention import merged_edits
from lmc_interp.engine.metrics import prediction
from lmc_interp.engine.sweep import score_own
from lmc_interp.interventions.deltas import Origin, Terms
from lmc_interp.localization.locate import Keys, read_keys
from lmc_interp.sites import Site


@dataclass(frozen=True, eq=False)
class Request:
    """Facts of a model, each with a new tail.

    Attributes:
        answers: The tokens of their present tails.
        targets: Those of the new ones.
    """

    backend: Backend
    facts: tuple[Fact, ...]
    to: tuple[str, ...]
    queries: Queries
    answers: Int[Tensor, " fact"]
    targets: Int[Tensor, " fact"]

    @classmethod
    def of(cls, model: Model, facts: Fact | Iterable[Fact], to: str | Iterable[str]) -> Request:
        """Check what was asked for. A single new tail serves for all the facts."""
        backend, listed = backend_of(model), listed_facts(facts)
        queries = backend.asking(listed)
        if not isinstance(to, Iterable):
            raise TypeError(f"`to` is the name of an entity, or a list of names, not {to!r}.")
        tails = (to,) * len(listed) if isinstance(to, str) else tuple(to)
        if len(tails) != len(listed):
            raise ValueError(f"There are {len(tails)} new tails for {len(listed)} facts.")
        answers = backend.tokens([fact.tail for fact in listed], queries)
        if (kg := backend.kg) is None:
            targets = backend.tokens(tails, queries)
        else:
            targets = torch.tensor([kg.vocab.entity(tail) for tail in tails])
            for row in (kg.find_single(*queries.tokens.T) < 0).nonzero()[:1, 0].tolist():
                raise ValueError(
                    f"{listed[row].query!r} has several tails, so no one of them can be edited. "
                    "`sample_edits` draws single-valued facts."
                )
        for row in (targets == answers).nonzero()[:1, 0].tolist():
            raise ValueError(f"'{listed[row]}' already has that tail. Choose another entity.")
        merged_edits(backend, [retargets(listed, tails)])
        return cls(backend, listed, tails, queries, answers, targets)

    @property
    def model(self) -> Model:
        """The model to edit."""
        return self.backend.model

    @cached_property
    def rows(self) -> Int[Tensor, " fact"]:
        """Where the facts stand in the graph's `triples`."""
        return self.backend.graph.find(*self.queries.tokens.T)

    def keys(self, at: Site | str | None) -> Keys:
        """What the direct queries show to the matrix at a site."""
        return read_keys(self.model, self.queries, at, self.answers)

    @cached_property
    def directions(self) -> Float[Tensor, "fact d_model"]:
        """The unit vectors from the old answers' embeddings to the new tails' (Eq. 4).

        The old answer is the model's own. Where that is not the fact's tail, as after other
        edits, pushing away from the tail would leave the real rival alone and need a huge write.
        """
        answers = score_own(self.model, self.queries, metric=prediction()).long()
        answers = answers.where(answers != self.targets, self.answers)
        embeddings = self.backend.unembedding
        precise = torch.promote_types(embeddings.dtype, torch.float32)
        new, old = (embeddings[ids].to("cpu", precise) for ids in (self.targets, answers))
        return F.normalize(new - old, dim=1)

    def edit(self, terms: Terms, strengths: Tensor, succeeded: Tensor) -> Edit:
        """The edit that these terms make."""
        return Edit(
            origin=Origin.of(self.backend),
            terms=terms,
            facts=self.facts,
            to=self.to,
            strengths=strengths,
            succeeded=succeeded,
        )
