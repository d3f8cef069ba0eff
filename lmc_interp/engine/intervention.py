"""What an intervention is, and what it becomes once it meets a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.architectures.weights import Weights
from lmc_interp.backends.base import Backend
from lmc_interp.backends.place import Activations, Place
from lmc_interp.backends.rows import Rows
from lmc_interp.data.queries import Queries
from lmc_interp.errors import unknown
from lmc_interp.sites import AXES, Site


@dataclass(frozen=True, eq=False)
class Targets:
    """The tokens that an action changes in one pass.

    Attributes:
        row: Each token's query, counted within `rows`.
        column: Which of the place's selected positions it is.
        token: Where it lies in the activation, with batch and position flattened.
    """

    rows: Rows
    row: Int[Tensor, " token"]
    column: Int[Tensor, " token"]
    token: Int[Tensor, " token"]

    @property
    def query(self) -> Int[Tensor, " token"]:
        """Each token's query, counted within the whole call."""
        return self.rows.index[self.row]

    def gather(self, activation: Tensor) -> Activations:
        """These tokens of a [batch, pos, ...] tensor."""
        return activation.flatten(end_dim=1).index_select(0, self.token)


@dataclass(frozen=True, eq=False)
class Firing:
    """One call of a hooked module, as an action sees it.

    Attributes:
        inputs: The module's arguments.
        output: Its output, after the hooks and actions that come before this one.
        donated: The place's activations in the action's donors, as [row, column, ...].
    """

    inputs: tuple[Tensor, ...]
    output: Tensor
    donated: Tensor | None


@dataclass(frozen=True, eq=False)
class Action:
    """A change at one hook point. The optional methods tell the planner what it may skip."""

    place: Place

    needs_whole_batch: ClassVar[bool] = False

    def change(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        """The new values of the place's selected features at the target tokens."""
        raise NotImplementedError

    def check(self, queries: Queries) -> None:
        """Refuse queries that the action's own data does not fit."""

    @property
    def donors(self) -> Queries | None:
        """Queries to run first, without interventions, for `Firing.donated`."""
        return None

    @property
    def needs_positions(self) -> bool:
        """Whether it matters where in its query a token stands."""
        return True

    def variants(self, rows: Rows) -> Int[Tensor, " row"] | None:
        """Queries with the same number are changed alike. None says that all are."""
        return rows.index if self.place.is_per_query else None

    def idle(self, rows: Rows) -> Bool[Tensor, "row column"] | None:
        """Where the action changes nothing unless something upstream has."""
        return None

    def only_through(self, rows: Rows) -> Int[Tensor, "row n"] | None:
        """If set, the action changes only tokens that are routed to one of these experts."""
        return self.place.experts(rows.index) if self.place.selects_slots else None


@dataclass(frozen=True, eq=False)
class Intervention:
    """An immutable description of a change. It does nothing until it is run, applied or baked."""

    settings: ClassVar[tuple[str, ...]] = ()

    def actions(self, backend: Backend) -> list[Action]:
        """Its changes to activations."""
        return []

    def substitute(self, backend: Backend, weights: Weights) -> Weights:
        """Replacements for some of the weights."""
        return {}

    def bake(self, backend: Backend, weights: Weights) -> Weights:
        """Weights to put in place of some of these, so that a model holds the change for good."""
        raise ValueError(f"{self!r} changes activations, not weights, so it cannot be baked.")

    @property
    def retargeted(self) -> Mapping[tuple[str, str], str]:
        """The new tail of each head and relation that it edits."""
        return {}

    @property
    def axes(self) -> tuple[str, ...]:
        """The names that `at` takes, and so that a sweep can go over."""
        has_site = any(member.name == "site" for member in fields(self))
        return (*(("site", "component", *AXES) if has_site else ()), *self.settings)

    def at(self, **values: Any) -> Intervention:
        """A copy with other values on some of its axes: `swap.at(step=2)`."""
        for name in values.keys() - self.axes:
            raise unknown(f"axis of {type(self).__name__}:", name, self.axes)
        settings = {name: values.pop(name) for name in self.settings if name in values}
        if values:
            site = values.pop("site", None) or self.site  # type: ignore[attr-defined]
            settings["site"] = (site if isinstance(site, Site) else Site(site)).at(**values)
        return replace(self, **settings)

    def every(self, axis: str) -> Sequence[Any] | None:
        """What `ALL` means on one of its own settings, if it means anything."""
        return None


@dataclass(frozen=True, eq=False)
class Cell:
    """Interventions that act together, bound to a model.

    Attributes:
        common: What acts first, in every cell of a sweep. Cells share the run under it alone.
    """

    interventions: list[Intervention] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    weights: Weights = field(default_factory=dict)
    common: Cell | None = None

    @classmethod
    def bind(cls, backend: Backend, interventions: Any, common: Cell | None = None) -> Cell:
        """Resolve every site and draw every mask. The model is not touched."""
        listed, under = flatten(interventions), common or cls()
        merged_edits(backend, (each.retargeted for each in under.interventions + listed))
        weights: dict[str, Tensor] = {}
        with torch.no_grad():
            for intervention in listed:
                weights |= intervention.substitute(backend, {**under.weights, **weights})
        actions = [action for each in listed for action in each.actions(backend)]
        return cls(listed, actions, weights, common)

    @property
    def all_actions(self) -> list[Action]:
        """The common actions, and then its own."""
        return self.actions if self.common is None else self.common.actions + self.actions

    @property
    def all_weights(self) -> Weights:
        """The common substitutes for weights, and its own."""
        return self.weights if self.common is None else {**self.common.weights, **self.weights}

    @property
    def is_undisturbed(self) -> bool:
        """Donors run without interventions, so under any other even an equal donor differs."""
        return not self.all_weights and (self.common is None or not self.common.actions)

    def check(self, queries: Queries, shortest: int) -> None:
        """Refuse queries on which an action could not fire."""
        for action in self.all_actions:
            action.place.check(queries, shortest)
            action.check(queries)

    def variants(self, rows: Rows) -> Int[Tensor, " row"]:
        """Queries of one length with the same number are changed alike."""
        given = [v for action in self.actions if (v := action.variants(rows)) is not None]
        if not given:
            return torch.zeros_like(rows.index)
        return given[0] if all(v is given[0] or v.equal(given[0]) for v in given) else rows.index


def flatten(given: Any) -> list[Intervention]:
    """The interventions in an intervention, None, or any nesting of lists of them."""
    if isinstance(given, Intervention):
        return [given]
    if given is None:
        return []
    if isinstance(given, list | tuple):
        return [intervention for item in given for intervention in flatten(item)]
    hint = " A site only says where: try `patch(site, ...)`." if isinstance(given, Site) else ""
    raise TypeError(f"Expected an intervention, not {type(given).__name__}.{hint}")


def merged_edits(
    backend: Backend, retargets: Iterable[Mapping[tuple[str, str], str]]
) -> dict[tuple[str, str], str]:
    """The model's baked edits together with further ones. A conflict is an error."""
    baked = {(head, relation): tail for head, relation, tail in backend.baked_edits}
    edits = dict(baked)
    for retargeted in retargets:
        for query, tail in retargeted.items():
            if query in baked:
                raise ValueError(
                    f"This model already holds an edit of {' '.join(query)!r}, to "
                    f"{baked[query]!r}. Edit the original model instead."
                )
            if edits.setdefault(query, tail) != tail:
                raise ValueError(
                    f"Two edits conflict: {' '.join(query)!r} goes to both {edits[query]!r} and "
                    f"{tail!r}."
                )
    return edits
