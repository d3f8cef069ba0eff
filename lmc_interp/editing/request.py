"""Which facts are to get which tails."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.data.graph import Fact
from lmc_interp.data.queries import Queries
from lmc_interp.editing.edit import Edit, retargets
from lmc_interp.engine.intervention import merged_edits
from lmc_interp.engine.metrics import prediction
from lmc_interp.engine.sweep import score_own
from lmc_interp.interventions.deltas import Origin, Terms


@dataclass(frozen=True, eq=False)
class Request:
    """Facts of a model's graph, each with a new tail.

    Attributes:
        rows: Where the facts stand in the graph's `triples`.
    """

    model: Transformer
    facts: tuple[Fact, ...]
    to: tuple[str, ...]
    rows: Int[Tensor, " fact"]
    queries: Queries
    targets: Int[Tensor, " fact"]

    @classmethod
    def of(
        cls, model: Transformer, facts: Fact | Iterable[Fact], to: str | Iterable[str]
    ) -> Request:
        """Check what was asked for. A single new tail serves for all the facts."""
        kg = model.graph
        listed = (facts,) if isinstance(facts, Fact | str) else tuple(facts)
        rows = kg.rows_of(listed)
        if not isinstance(to, Iterable):
            raise TypeError(f"`to` is the name of an entity, or a list of names, not {to!r}.")
        tails = (to,) * len(listed) if isinstance(to, str) else tuple(to)
        if len(tails) != len(listed):
            raise ValueError(f"There are {len(tails)} new tails for {len(listed)} facts.")
        targets = torch.tensor([kg.vocab.entity(tail) for tail in tails])
        for row in (targets == kg.triples[rows, 2]).nonzero()[:1, 0].tolist():
            raise ValueError(f"'{listed[row]}' already has that tail. Choose another entity.")
        merged_edits(model, [retargets(listed, tails)])
        return cls(model, listed, tails, rows, Queries(kg.triples[rows, :2], kg), targets)

    @cached_property
    def directions(self) -> Float[Tensor, "fact d_model"]:
        """The unit vectors from the old answers' embeddings to the new tails' (Eq. 4).

        The old answer is the model's own. Where that is not the fact's tail, as after other
        edits, pushing away from the tail would leave the real rival alone and need a huge write.
        """
        answers = score_own(self.model, self.queries, metric=prediction()).long()
        answers = answers.where(answers != self.targets, self.queries.answers)
        embeddings = self.model.W_E.detach()
        precise = torch.promote_types(embeddings.dtype, torch.float32)
        new, old = (embeddings[ids].to("cpu", precise) for ids in (self.targets, answers))
        return F.normalize(new - old, dim=1)

    def edit(self, terms: Terms, strengths: Tensor, succeeded: Tensor) -> Edit:
        """The edit that these terms make."""
        return Edit(
            origin=Origin.of(self.model),
            terms=terms,
            facts=self.facts,
            to=self.to,
            strengths=strengths,
            succeeded=succeeded,
        )
