"""The hooks that carry out actions and record places, in any layout of the tokens."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from lmc_interp.architectures.hook_names import position_axis
from lmc_interp.backends.base import Hook
from lmc_interp.backends.place import Place
from lmc_interp.backends.rows import Rows
from lmc_interp.engine.intervention import Action, Firing, Targets

# Where the token at each position of each query lies in a flattened activation.
Slots = Int[Tensor, "cell row pos"]
Recorded = dict[Place, Tensor]


def padded_slots(is_token: Bool[Tensor, "row pos"], width: int) -> Int[Tensor, "row pos"]:
    """The slots of a padded batch whose longest query has `width` tokens."""
    columns = (~is_token).byte().argsort(dim=1, stable=True)
    return columns[:, :width] + torch.arange(len(columns)).to(columns)[:, None] * columns.shape[1]


def targets_of(
    rows: Rows,
    positions: Int[Tensor, "row column"],
    slots: Int[Tensor, "row pos"],
    among: Bool[Tensor, "row pos"] | None = None,
) -> Targets:
    """The tokens at these positions, or those of them that are also `among` certain tokens."""
    chosen = positions >= 0
    if among is not None:
        chosen = chosen & among.gather(1, positions.clamp(min=0))
    row, column = chosen.nonzero(as_tuple=True)
    return Targets(rows, row, column, slots[row, positions[row, column]])


def acting(work: list[tuple[Action, Targets]], donated: Recorded) -> list[tuple[str, Hook]]:
    """One hook per module, which carries out that module's actions in order."""
    by_module: dict[str, list[tuple[Action, Targets]]] = {}
    for action, targets in work:
        if len(targets.token):
            by_module.setdefault(action.place.module, []).append((action, targets))
    return [(name, partial(act, listed, donated)) for name, listed in by_module.items()]


def act(
    work: list[tuple[Action, Targets]],
    donated: Mapping[Place, Tensor],
    _: nn.Module,
    inputs: tuple[Any, ...],
    output: Tensor,
) -> Tensor:
    """The output of one module after its actions. The original is left as it was."""
    axis = position_axis(work[0][0].place.module)
    result = output.movedim(axis, 1).clone(memory_format=torch.contiguous_format)
    for action, targets in work:
        place, query = action.place, targets.query
        firing = Firing(inputs, result.movedim(1, axis), donated.get(place))
        old = targets.gather(result)
        new = place.put(old, action.change(place.take(old, query), targets, firing).to(old), query)
        if place.selects_slots:
            held = (targets.gather(inputs[1])[..., None] == place.experts(query)[:, None]).any(-1)
            new = new.where(held.view(*held.shape, *[1] * (old.ndim - 2)), old)
        if "key" in place.axes:  # Nothing may come to attend to padding.
            new = new.where(targets.rows.queries.is_token[targets.row, None], old)
        result.flatten(end_dim=1).index_copy_(0, targets.token, new)
    return result.movedim(1, axis)


def recording(place: Place, rows: Rows, slots: Slots, into: Recorded) -> tuple[str, Hook]:
    """A hook that keeps a copy of the place's selection, and no more."""

    def record(_: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        into[place] = read(place, output, rows, slots)

    return place.module, record


def read(place: Place, activation: Tensor, rows: Rows, slots: Slots) -> Tensor:
    """The place's selection as [cell, row, column, ...], with zeros where a column is empty."""
    if place.selects_slots:
        raise ValueError(
            f"{place.site} cannot be read, since a token may not be routed to that expert. "
            "Leave out `expert` to read every top-k slot."
        )
    positions = place.positions(rows)
    tokens = slots.gather(2, positions.clamp(min=0).expand(len(slots), -1, -1))
    flat = activation.detach().movedim(position_axis(place.module), 1).flatten(end_dim=1)
    queries = rows.index[:, None].expand(tokens.shape).flatten()
    values = place.take(flat.index_select(0, tokens.flatten()), queries).unflatten(0, tokens.shape)
    return values.masked_fill_((positions < 0).view(*positions.shape, *[1] * (flat.ndim - 1)), 0)
