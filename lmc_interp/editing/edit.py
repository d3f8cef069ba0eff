"""Edits as values: one that acts, and a collection of alternatives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn, overload

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from lmc_interp.counting import Rate
from lmc_interp.data.facts import Fact
from lmc_interp.descriptions.description import Description
from lmc_interp.descriptions.view import View
from lmc_interp.engine.intervention import Intervention, Weights
from lmc_interp.interventions.deltas import WeightDelta


def retargets(facts: Sequence[Fact], tails: Sequence[str]) -> dict[tuple[str, str], str]:
    """The new tail of each fact's head and relation."""
    return {(fact.head, fact.relation): tail for fact, tail in zip(facts, tails, strict=True)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Edit(WeightDelta):
    """A change of weights that gives facts new tails, with one rank-one term per fact.

    `edit.at(step=0)`, `edit.at(pos=1)` or `edit.at(scale=2)` gives a restricted or stronger one.

    Attributes:
        to: The new tails.
        aliases: Other spellings of each, which count as the new tail too.
        strengths: Each fact's α. It is 0 where no strength that was searched succeeded.
        succeeded: Whether each direct query gave its new tail when the edit was made.
        is_routed: Whether the matrix that it changes has experts.
    """

    facts: tuple[Fact, ...]
    to: tuple[str, ...]
    aliases: tuple[tuple[str, ...], ...]
    strengths: Float[Tensor, " fact"]
    succeeded: Bool[Tensor, " fact"]
    is_routed: bool

    def __repr__(self) -> str:
        options = {"step": self.step, "layer": self.layer, "pos": self.pos}
        shown = "".join(f", only at {name}={v}" for name, v in options.items() if v is not None)
        shown += f", scaled by {self.scale}" if self.scale != 1 else ""
        if len(self.facts) > 1:
            return f"Edit({len(self.facts):,} facts together, direct {self.direct}{shown})"
        terms = self.terms
        matrix = {"mlp": "MLP", "memory": "the memory"}[terms.component]
        matrix = f"expert {int(terms.experts)}" if self.is_routed else matrix
        count = int(terms.keys.count_nonzero())
        rows = "1 row" if count == 1 else f"{count} rows"
        return (
            f"Edit({self.facts[0]} -> {self.to[0]}: {rows} of {matrix}, "
            f"key at layer {int(terms.layers)}, strength {float(self.strengths):.3g}"
            f"{'' if self.succeeded else ', FAILED'}{shown})"
        )

    @property
    def direct(self) -> Rate:
        """How many direct queries gave their new tail when the edit was made."""
        return Rate.of(self.succeeded.numpy())

    @property
    def table(self) -> pd.DataFrame:
        """Each fact with its new tail, site, strength and success."""
        terms = self.terms
        return pd.DataFrame(
            {
                "fact": self.facts,
                "to": self.to,
                "component": terms.component,
                "layer": terms.layers.numpy(),
                "expert": terms.experts.numpy() if self.is_routed else None,
                "strength": self.strengths.numpy(),
                "succeeded": self.succeeded.numpy(),
            }
        )

    @property
    def retargeted(self) -> Mapping[tuple[str, str], str]:
        if self.term_of_query is not None:  # Alternatives never meet in one query.
            return {}
        return retargets(self.facts, self.to)

    def bake(self, view: View, weights: Weights) -> Weights:
        if not self.strengths.any():
            raise ValueError(f"{self!r} reached direct success at no strength: nothing to bake.")
        return super().bake(view, weights)

    def part(self, indices: Sequence[int]) -> Edit:
        """The terms of some of the facts."""
        chosen = torch.tensor(indices, dtype=torch.long)
        return replace(
            self,
            terms=self.terms[chosen],
            facts=tuple(self.facts[i] for i in indices),
            to=tuple(self.to[i] for i in indices),
            aliases=tuple(self.aliases[i] for i in indices),
            strengths=self.strengths[chosen],
            succeeded=self.succeeded[chosen],
        )


@dataclass(frozen=True, eq=False)
class Edits(Intervention):
    """Alternative edits of one fact each, made and judged alone. Index it to get one.

    A sweep goes through them with `over={"edit": ALL}`.
    """

    stacked: Edit

    def __len__(self) -> int:
        return len(self.stacked.facts)

    @overload
    def __getitem__(self, index: int) -> Edit: ...
    @overload
    def __getitem__(self, index: slice) -> Edits: ...
    def __getitem__(self, index: int | slice) -> Edit | Edits:
        chosen = range(len(self))[index]
        return (
            Edits(self.stacked.part(chosen))
            if isinstance(chosen, range)
            else self.stacked.part([chosen])
        )

    def __iter__(self) -> Iterator[Edit]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"Edits({len(self):,} alternatives, direct {self.direct})"

    def _repr_html_(self) -> str:
        shown = self.table.astype({"fact": str}).to_html(max_rows=6, float_format="{:.3g}".format)
        return f"<p>{self!r}</p>{shown}"

    @property
    def direct(self) -> Rate:
        """How many of the edits reached direct success when they were made."""
        return self.stacked.direct

    @property
    def table(self) -> pd.DataFrame:
        """Each fact with its new tail, site, strength and success."""
        return self.stacked.table

    def at(self, **values: Any) -> Intervention:
        """With `edit=i`, that edit; otherwise all of them, restricted or scaled alike."""
        if "edit" in values:
            return self[values.pop("edit")].at(**values)
        return Edits(self.stacked.at(**values))  # type: ignore[arg-type]

    def every(self, description: Description, axis: str) -> Sequence[Any] | None:
        return range(len(self)) if axis == "edit" else self.stacked.every(description, axis)

    @property
    def retargeted(self) -> NoReturn:
        raise ValueError(
            f"These {len(self):,} edits are alternatives, each made to act alone. Pick one with "
            "`edits[i]`, sweep over 'edit', or make one edit of them all with `edit_jointly`."
        )
