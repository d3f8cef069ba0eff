"""Interventions that act together, bound to a model: one run, or one point of a sweep."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.engine.action import Action
from lmc_interp.engine.intervention import (
    Intervention,
    Retargets,
    WeightChange,
    WeightChanges,
    flatten,
)
from lmc_interp.engine.rows import Rows
from lmc_interp.modules import weight_at

# Few, since each may hold tensors as large as the model.
_MOST_SHARED = 4


@dataclass(frozen=True, eq=False)
class Variant:
    """Actions at hook points, and changes of whole weights.

    Attributes:
        common: What acts first in all variants of a sweep. They share the run under it alone.
    """

    interventions: list[Intervention] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    weight_changes: WeightChanges = field(default_factory=dict)
    common: Variant | None = None

    @classmethod
    def bind(cls, view: View, interventions: Any, common: Variant | None = None) -> Variant:
        """Resolve every site and draw every lesion."""
        listed = flatten(interventions)
        together = listed if common is None else common.interventions + listed
        merged_edits(view, (each.retargeted for each in together))
        if any(each.sees_the_others for each in together):
            return cls._with_others_in_view(view, together)
        masks = joined_changes(each.weight_changes(view) for each in listed)
        return cls(listed, [a for each in listed for a in each.actions(view)], masks, common)

    @classmethod
    def shared(cls, view: View, interventions: Sequence[Intervention]) -> Variant:
        """`bind`, but the same object as lately for the same interventions.

        The variants of a sweep then share a run under it.
        """
        if not interventions:
            return PLAIN
        recent, key = view.memo.setdefault("shared variants", {}), tuple(interventions)
        recent[key] = recent.pop(key, None) or cls.bind(view, key)
        if len(recent) > _MOST_SHARED:
            del recent[next(iter(recent))]
        return recent[key]

    @classmethod
    def _with_others_in_view(cls, view: View, together: list[Intervention]) -> Variant:
        """Those that depend on the run under the others act first, and the others on top."""
        others = cls.shared(view, [each for each in together if not each.sees_the_others])
        actions: list[Action] = []
        for each in (each for each in together if each.sees_the_others):
            own, taken = each.actions_among(view, others), {a.place.point for a in actions}
            if shared := taken.intersection(action.place.point for action in own):
                raise ValueError(
                    f"Two paths end at {shared.pop().name}, where one would undo the other. Give "
                    "all the senders to one `patch_path`."
                )
            actions += own
        return cls(together, actions + others.actions, others.weight_changes)

    @property
    def all_interventions(self) -> list[Intervention]:
        """The common interventions, and then its own."""
        return (
            self.interventions
            if self.common is None
            else self.common.interventions + self.interventions
        )

    @property
    def all_actions(self) -> list[Action]:
        """The common actions, and then its own."""
        return self.actions if self.common is None else self.common.actions + self.actions

    @property
    def all_weight_changes(self) -> WeightChanges:
        """The common changes of weights together with its own."""
        return (
            self.weight_changes
            if self.common is None
            else joined_changes([self.common.weight_changes, self.weight_changes])
        )

    def check(self, queries: Queries) -> None:
        """Refuse queries on which an action could not fire."""
        for action in self.all_actions:
            action.place.check(queries)
            action.check(queries)

    def reached(self, action: Action, rows: Rows) -> Bool[Tensor, "row column"]:
        """Which of an action's positions it can take away from the baseline, in a causal model.

        An action may be idle where its donor equals the query. Donors run undisturbed, so that
        holds only before the first position that the common interventions change.
        """
        positions, common = action.place.positions(rows), self.common or PLAIN
        idle = None if self.weight_changes or common.weight_changes else action.idle(rows)
        if idle is None:
            return positions >= 0
        return (positions >= 0) & ~(idle & (positions < common.first_reached(rows)[:, None]))

    def first_reached(self, rows: Rows) -> Int[Tensor, " row"]:
        """The first such position of any of its own actions; `all_width` if there is none."""
        if self not in rows.memo:
            first = torch.full_like(rows.index, rows.all_width)
            for action in self.actions:
                reached = action.place.positions(rows).where(
                    self.reached(action, rows), rows.all_width
                )
                first = first.minimum(reached.amin(dim=1))
            rows.memo[self] = first
        return rows.memo[self]

    def alike(self, rows: Rows) -> Int[Tensor, " row"]:
        """Queries of one length with the same number are changed alike."""
        if any(action.place.is_per_query for action in self.actions):
            return rows.index
        given = [numbers for action in self.actions if (numbers := action.alike(rows)) is not None]
        if not given:
            return torch.zeros_like(rows.index)
        return given[0] if all(n is given[0] or n.equal(given[0]) for n in given) else rows.index


PLAIN = Variant()


def joined_changes(several: Iterable[WeightChanges]) -> WeightChanges:
    """An entry is zeroed if any of them zeroes it, and gains what they all add."""
    joined: dict[str, WeightChange] = {}
    for changes in several:
        joined |= {n: joined[n] | each if n in joined else each for n, each in changes.items()}
    return joined


def changed_weights(view: View, changes: WeightChanges) -> dict[str, Tensor]:
    """Changed copies of some parameters."""
    return {name: change.of(weight_at(view.root, name)) for name, change in changes.items()}


def merged_edits(view: View, retargets: Iterable[Retargets]) -> dict[tuple[str, str], str]:
    """The tails that a model's baked edits and further ones give. A conflict is an error."""
    baked = {(head, relation): tail for head, relation, tail in view.baked_edits}
    edits: dict[tuple[str, str], str] = {}
    for retargeted in retargets:
        for query, (old, new) in retargeted.items():
            if query in baked and baked[query] != old and (baked[query] or not new):
                raise ValueError(
                    f"This model already holds an edit of {' '.join(query)!r}, to "
                    f"{baked[query]!r}, and this edit was not made for that. Make it anew."
                )
            if edits.setdefault(query, new) != new:
                raise ValueError(
                    f"Two edits conflict: {' '.join(query)!r} goes to both {edits[query]!r} and "
                    f"{new!r}."
                )
    return baked | edits
