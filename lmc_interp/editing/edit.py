"""Edits as values: one that acts, and a collection of alternatives."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, overload

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.counting import Rate
from lmc_interp.data.facts import Fact, listed_facts
from lmc_interp.data.search import matching
from lmc_interp.descriptions.description import Description
from lmc_interp.descriptions.view import View
from lmc_interp.engine.intervention import (
    Intervention,
    Retargets,
    WeightChange,
    WeightChanges,
    Weights,
)
from lmc_interp.interventions.deltas import Terms, WeightDelta

# The new tail of a fact that is to be forgotten.
FORGOTTEN = ""


def retargets(facts: Sequence[Fact], tails: Sequence[str]) -> Retargets:
    """The old and the new tail of each fact's head and relation."""
    return {(f.head, f.relation): (f.tail, new) for f, new in zip(facts, tails, strict=True)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Edit(WeightDelta):
    """A change of weights that gives facts new tails. It lists them in the order of their edits.

    `edit.at(step=0)`, `edit.at(pos=1)` or `edit.at(scale=2)` gives a restricted or stronger one.

    Attributes:
        to: The new tails; "" for a fact that is forgotten.
        aliases: Other spellings of each, which count as the new tail too.
        strengths: Each fact's α, or the length of its fitted value. It is 0 where no strength
            that was searched succeeded, and NaN where a fact has no write of its own.
        succeeded: Whether each direct query gave its new tail when the edit was made.
        owners: The fact that each rank-one term belongs to.
        dense: What is added to whole parameters, by name, as fine-tuning does it.
        is_routed: Whether the matrix that its terms change has experts.
    """

    facts: tuple[Fact, ...]
    to: tuple[str, ...]
    aliases: tuple[tuple[str, ...], ...]
    strengths: Float[Tensor, " fact"]
    succeeded: Bool[Tensor, " fact"]
    owners: Int[Tensor, " term"]
    dense: Weights = field(default_factory=dict)
    is_routed: bool

    def __repr__(self) -> str:
        options = {"step": self.step, "layer": self.layer, "pos": self.pos}
        shown = "".join(f", only at {name}={v}" for name, v in options.items() if v is not None)
        shown += f", scaled by {self.scale:g}" if self.scale != 1 else ""
        if len(self.facts) != 1:
            return f"Edit({len(self.facts):,} facts together, direct {self.direct}{shown})"
        return (
            f"Edit({self.facts[0]} -> {self.to[0] or 'forgotten'}: {self._written}"
            f"{'' if self.succeeded else ', FAILED'}{shown})"
        )

    @property
    def _written(self) -> str:
        terms = self.terms
        if self.dense or not len(terms):
            return f"{len(self.dense):,} changed weights"
        matrix = {"mlp": "MLP", "memory": "the memory"}[terms.component]
        if len(terms) > 1:
            return f"{matrix} at layers {terms.layers.tolist()}"
        matrix = f"expert {int(terms.experts)}" if self.is_routed else matrix
        count = int(terms.keys.count_nonzero())
        rows = "1 row" if count == 1 else f"{count} rows"
        strength = float(self.strengths)
        return f"{rows} of {matrix}, key at layer {int(terms.layers)}, strength {strength:.3g}"

    @property
    def direct(self) -> Rate:
        """How many direct queries gave their new tail when the edit was made."""
        return Rate.of(self.succeeded.numpy())

    @property
    def names(self) -> tuple[tuple[str, ...], ...]:
        """Each new tail, and then its aliases."""
        return tuple((to, *aliases) for to, aliases in zip(self.to, self.aliases, strict=True))

    @property
    def table(self) -> pd.DataFrame:
        """Each fact with its new tail, site, strength and success. Of several sites, the last."""
        terms = self.terms
        sites = pd.DataFrame(
            {
                "component": terms.component,
                "layer": terms.layers.numpy(),
                "expert": terms.experts.numpy() if self.is_routed else None,
            }
        )
        sites = sites.groupby(self.owners.numpy()).last().reindex(range(len(self.facts)))
        facts = {
            "fact": [str(fact) for fact in self.facts],
            **{
                part: [getattr(fact, part) for fact in self.facts]
                for part in ("head", "relation", "tail")
            },
        }
        table = pd.concat([pd.DataFrame(facts).assign(to=self.to), sites], axis=1)
        return table.assign(strength=self.strengths.numpy(), succeeded=self.succeeded.numpy())

    @property
    def retargeted(self) -> Retargets:
        if self.term_of_query is not None:  # Alternatives never meet in one query.
            return {}
        return retargets(self.facts, self.to)

    def weight_changes(self, view: View) -> WeightChanges:
        if not self.dense:
            return {}
        self.origin.check(view)
        view.description.require("weights")
        self.require_unrestricted("This edit changes whole weights, so it acts everywhere.")
        shapes = {name: w.shape for name, w in view.root.named_parameters(remove_duplicate=False)}
        for name, added in self.dense.items():
            if shapes.get(name) != added.shape:
                raise ValueError(f"This edit was made for another model: this one has no {name}.")
        scale = self.scale
        return {
            n: WeightChange(added=d if scale == 1 else scale * d) for n, d in self.dense.items()
        }

    def bake(self, view: View, weights: Weights) -> Weights:
        if len(self.facts) and not self.strengths.any():
            raise ValueError(f"{self!r} reached direct success at no strength: nothing to bake.")
        return super().bake(view, weights)

    def without(self, facts: Fact | Iterable[Fact]) -> Edit:
        """This edit with some of its facts undone. The others keep their writes."""
        numbers, undone = {(f.head, f.relation): n for n, f in enumerate(self.facts)}, set()
        for fact in listed_facts(facts):
            number = numbers.get((fact.head, fact.relation))
            if number is None:
                raise ValueError(f"This edit does not change '{fact}'.")
            if not (self.owners == number).any():
                raise ValueError(f"'{fact}' has no write of its own. Edit it back, with `after=`.")
            undone.add(number)
        return self.part([number for number in range(len(self.facts)) if number not in undone])

    def strengthened(self, factors: Float[Tensor, " fact"]) -> Edit:
        """Each fact's writes times its factor."""
        terms = self.terms.scaled(factors[self.owners])
        return replace(self, terms=terms, strengths=self.strengths * factors)

    def part(self, indices: Sequence[int]) -> Edit:
        """Some of the facts, with their terms."""
        chosen = torch.tensor(indices, dtype=torch.long)
        owners, terms = matching(chosen, self.owners)
        return replace(
            self,
            terms=self.terms[terms],
            owners=owners,
            facts=tuple(self.facts[i] for i in indices),
            to=tuple(self.to[i] for i in indices),
            aliases=tuple(self.aliases[i] for i in indices),
            strengths=self.strengths[chosen],
            succeeded=self.succeeded[chosen],
        )

    def then(self, later: Edit) -> Edit:
        """One edit that holds this one, and then one that was made on top of it."""
        self.require_unrestricted("A restricted edit cannot be built on.")
        dense = {name: self.scale * added for name, added in self.dense.items()}
        return replace(
            later,
            terms=Terms.joined([self.terms.scaled(self.scale), later.terms]),
            owners=torch.cat([self.owners, later.owners + len(self.facts)]),
            dense=dense | {name: added + dense.get(name, 0) for name, added in later.dense.items()},
            facts=self.facts + later.facts,
            to=self.to + later.to,
            aliases=self.aliases + later.aliases,
            strengths=torch.cat([self.strengths, later.strengths]),
            succeeded=torch.cat([self.succeeded, later.succeeded]),
            is_routed=self.is_routed or later.is_routed,
        )

    def require_unrestricted(self, complaint: str) -> None:
        """Raise this complaint if it acts only at some steps, layers or positions."""
        if any(index is not None for index in (self.step, self.layer, self.pos)):
            raise ValueError(complaint)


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
        shown = self.table.drop(columns=["head", "relation", "tail"]).to_html(
            max_rows=6, float_format="{:.3g}".format
        )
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
