"""Path patching: a change that goes from one node straight to another, and nowhere else.

It takes three runs of the queries. The first is plain, and records what every attention, MLP and
memory adds to the residual. In the second the sender is patched while all of those are held at
what was recorded, so that only the residual itself carries the change; there the receiver is
recorded. In the last, the receiver is patched with that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from lmc_interp.descriptions.description import Description, Point
from lmc_interp.descriptions.view import View
from lmc_interp.engine.action import Action, Firing, Targets
from lmc_interp.engine.donation import Donation
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.place import Activations, Place
from lmc_interp.engine.resolve import places_of
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.variant import Variant
from lmc_interp.errors import unknown
from lmc_interp.interventions.patching import Patch, Source, patch
from lmc_interp.interventions.replacing import Donate
from lmc_interp.sites import AXES, COMPONENTS, Site, as_site

Nodes = Site | str | Sequence[Site | str]

LOGITS = "logits"
_ATTN, _MLP, _MEMORY = (COMPONENTS[name] for name in ("attn", "mlp", "memory"))
# What each sublayer's output is the sum of. To send from one of those, they are held instead.
_PARTS = {_ATTN: COMPONENTS["head"], _MLP: COMPONENTS["neuron"], _MEMORY: COMPONENTS["expert"]}
_SENDERS = ("head", "attn", "neuron", "mlp", "expert", "memory", "embed", "pos_embed", "resid")
_INDICES = ("component", *AXES)


def patch_path(sender: Nodes, receiver: Nodes, source: Source) -> PathPatch:
    """Patch a sender, and let only a receiver see the change, straight through the residual.

    No head, MLP or memory between the two passes it on. What follows the receiver runs as usual.

    Args:
        sender: A site that writes to the residual, or a list of them: "head", "attn", "neuron",
            "mlp", "expert", "memory", the embeddings, or a residual itself.
        receiver: "logits", or any site or list of sites, such as a head's "q", "k" or "v", an
            "mlp" or a "router".
        source: The sender's new value, as for `patch`.

    Returns:
        An intervention.
    """
    return PathPatch(_listed(sender), _listed(receiver), patch("resid", source).source)


@dataclass(frozen=True, eq=False, repr=False)
class PathPatch(Intervention):
    """Made by `patch_path`.

    A sweep can go over "sender", "receiver" and "source"; over the sender's fields, as "layer" or
    "sender_layer"; and over the receiver's, as "receiver_layer" and so on.
    """

    senders: tuple[Site, ...]
    receivers: tuple[Site, ...]
    source: Source

    sees_the_others = True

    def __repr__(self) -> str:
        return f"patch_path({list(self.senders)}, {list(self.receivers)})"

    @property
    def axes(self) -> tuple[str, ...]:
        indices = (prefix + name for prefix in ("", "sender_", "receiver_") for name in _INDICES)
        return ("sender", "receiver", "source", *indices)

    def at(self, **values: Any) -> PathPatch:
        if strays := values.keys() - self.axes:
            raise unknown("axis of a path:", min(strays), self.axes)

        def moved(sites: Nodes, *prefixes: str) -> tuple[Site, ...]:
            own = {n: values[p + n] for p in prefixes for n in _INDICES if p + n in values}
            return tuple(site.at(**own) for site in _listed(sites))

        return PathPatch(
            moved(values.get("sender", self.senders), "", "sender_"),
            moved(values.get("receiver", self.receivers), "receiver_"),
            values.get("source", self.source),
        )

    def site_of_axis(self, axis: str) -> tuple[Site, str] | None:
        side, _, index = axis.rpartition("_")
        return (self.receivers if side == "receiver" else self.senders)[0], index

    def actions_among(self, view: View, others: Variant) -> list[Action]:
        key = ("path", self.senders, id(self.source), others)
        if view.memo.get("last path", [None])[0] != key:  # A sweep over receivers shares it.
            view.memo["last path"] = key, self.source, *self._sending(view, others)
        *_, sending, held_parts = view.memo["last path"]
        actions: list[Action] = []
        for receiver in self.receivers:
            if ("receiver", receiver, held_parts) not in view.memo:
                places = _receiving_places(view.description, receiver, held_parts)
                view.memo["receiver", receiver, held_parts] = places
            for place in view.memo["receiver", receiver, held_parts]:
                actions.append(_Receive(place, None, Donation(view, None, sending, (place,))))
                if receiver.component == LOGITS:  # It is read before a sender at the same point.
                    actions += [a for a in sending.actions if a.place.point is place.point]
        return actions

    def _sending(self, view: View, others: Variant) -> tuple[Variant, frozenset[str]]:
        """The second run, and the kinds of point that it holds in place of their sums."""
        actions = [a for site in self.senders for a in Patch(site, self.source).actions(view)]
        kinds = frozenset(action.place.point.kind for action in actions)
        for kind in kinds - {COMPONENTS[name] for name in _SENDERS}:
            if not kind.startswith("hook_resid"):
                raise ValueError(
                    f"A sender writes to the residual, which {kind} does not. Choose from: "
                    f"{', '.join(_SENDERS)}."
                )
        parts = kinds & {*_PARTS.values(), _MEMORY}
        if view.memo.get("last held", [None])[0] != (others, parts):
            view.memo["last held"] = (others, parts), _holding(view, others, parts)
        return Variant(actions=actions, common=view.memo["last held"][1]), parts


def _holding(view: View, others: Variant, parts: frozenset[str]) -> Variant:
    """The other interventions, with every sublayer held at what it gives under them alone."""
    description, held = view.description, []

    def recorded(layer: int, kind: str) -> Donation:
        place = Place(Site(kind), description.point(f"blocks.{layer}.{kind}")).with_answers
        return Donation(view, None, others, (place,))

    def hold(source: Donation) -> Action:
        return _Hold(source.places[0], None, source)

    for layer in range(description.n_layers):
        kinds = {kind: part if part in parts else kind for kind, part in _PARTS.items()}
        has_memory = f"blocks.{layer}.{_MEMORY}" in description.hook_names
        is_nested = has_memory and description.memory_is_in_mlp
        held += [hold(recorded(layer, kinds[_ATTN]))]
        held += [mlp := hold(recorded(layer, _MLP if is_nested else kinds[_MLP]))]
        if is_nested and parts.isdisjoint({_MEMORY, _PARTS[_MEMORY]}):
            continue
        if has_memory:
            held += [hold(recorded(layer, kinds[_MEMORY]))]
        if is_nested:  # The MLP is held as well, for its shared experts. It lets the change pass.
            memory = recorded(layer, _MEMORY)
            held += [_PassOn(mlp.place, None, memory, memory.places[0].point)]
    return Variant(others.interventions, others.actions + held, others.weight_changes)


def _receiving_places(description: Description, site: Site, parts: frozenset[str]) -> list[Place]:
    """They are read before they are held. A sum whose parts are held stands for those parts."""
    if site.component == LOGITS:
        if site.indices.keys() - {"pos"}:
            raise ValueError(f"The logits take no index but `pos`: {site}.")
        site = Site("resid", layer=-1, pos=site.pos)
    places = []
    for place in places_of(description, site):
        kind, layer = place.point.kind, place.point.layer
        if kind == _MLP and description.memory_is_in_mlp and parts & {_MEMORY, _PARTS[_MEMORY]}:
            raise ValueError(
                "On a path from experts, name the later experts as 'memory', not 'mlp'."
            )
        if _PARTS.get(kind) in parts:
            place = replace(place, point=description.point(f"blocks.{layer}.{_PARTS[kind]}"))
        places.append(replace(place.with_answers, is_read_first=True))
    return places


def _listed(nodes: Nodes) -> tuple[Site, ...]:
    listed = [nodes] if isinstance(nodes, Site | str) else nodes
    if not listed:
        raise ValueError("A path needs a sender and a receiver.")
    return tuple(map(as_site, listed))


@dataclass(frozen=True, eq=False)
class _Hold(Donate):
    @property
    def overwrites(self) -> bool:
        return True

    def idle(self, rows: Rows) -> Bool[Tensor, "row column"]:
        return torch.ones_like(self.place.positions(rows), dtype=torch.bool)


@dataclass(frozen=True, eq=False)
class _PassOn(_Hold):
    """Adds what an earlier point has gained over its recording."""

    earlier: Point

    @property
    def overwrites(self) -> bool:
        return False

    @property
    def reads(self) -> tuple[Point, ...]:
        return (self.earlier,)

    def new_values(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        now = targets.gather(firing.inputs[self.earlier])
        return old + (now - super().new_values(old, targets, firing))


@dataclass(frozen=True, eq=False)
class _Receive(Donate):
    def idle(self, rows: Rows) -> Bool[Tensor, "row column"]:
        return self.place.positions(rows) < self.source.variant.first_reached(rows)[:, None]
