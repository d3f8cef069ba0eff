"""The hooks that carry out actions and record places, in any layout of the tokens."""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.search import first_where
from lmc_interp.descriptions.attaching import CHANGES, READS, READS_FIRST, Hook
from lmc_interp.descriptions.description import Point
from lmc_interp.devices import sent, sent_like
from lmc_interp.engine.action import Action, Firing, Targets
from lmc_interp.engine.donation import Donated
from lmc_interp.engine.place import Activations, Place
from lmc_interp.engine.rows import Rows

# Where the token at each position of each query lies in an activation whose batch and position
# are flattened. This table is all that differs between a padded batch and a tree of tokens.
Offsets = Int[Tensor, "variant row pos"]
Recorded = dict[Place, Tensor]
Work = list[tuple[Action, Targets]]


def padded_offsets(is_token: Bool[Tensor, "row pos"], width: int) -> Int[Tensor, "row pos"]:
    """The offsets of a padded batch whose longest query has `width` tokens."""
    columns = (~is_token).byte().argsort(dim=1, stable=True)
    return columns[:, :width] + torch.arange(len(columns))[:, None] * columns.shape[1]


def targets_of(
    rows: Rows,
    positions: Int[Tensor, "row column"],
    offsets: Int[Tensor, "row pos"],
    among: Bool[Tensor, "row pos"] | None = None,
) -> Targets:
    """The tokens at these positions, or those of them that are also `among` certain tokens."""
    chosen = positions >= 0
    if among is not None:
        chosen = chosen & among.gather(1, positions.clamp(min=0))
    row, column = chosen.nonzero(as_tuple=True)
    return Targets(rows, row, column, offsets[row, positions[row, column]])


def work_of(
    actions: Iterable[Action],
    rows: Rows,
    offsets: Int[Tensor, "row pos"],
    among: Bool[Tensor, "row pos"] | None = None,
) -> Work:
    """Each action with its targets. Tokens in a cache have had their turn."""
    among = offsets >= 0 if rows.n_cached else among
    return [(a, targets_of(rows, a.place.positions(rows), offsets, among)) for a in actions]


def shared_work(
    actions: Iterable[Action], rows: Rows, chosen: Int[Tensor, " n"], offsets: Int[Tensor, "n pos"]
) -> Work:
    """`work_of` actions that all variants have, at once for a batch of these rows."""
    work = []
    for action in actions:
        positions = action.place.positions(rows)[chosen]
        found = targets_of(rows, positions, offsets, offsets >= 0 if rows.n_cached else None)
        work.append((action, Targets(rows, chosen[found.row], found.column, found.token)))
    return work


def acting(work: Work, donated: Donated, rank: int = CHANGES) -> list[Hook]:
    """A hook per point, which carries out its actions in order, and one per point they read."""
    by_point: dict[Point, Work] = {}
    read: dict[Point, None] = {}
    for action, targets in work:
        if len(targets.token):
            by_point.setdefault(action.place.point, []).append((action, targets))
            read |= dict.fromkeys(filter(None, (*action.reads, action.place.expert_ids)))
    inputs: dict[Point, Tensor] = {}
    hooks = [Hook(p, partial(_act, own, donated, inputs), rank) for p, own in by_point.items()]
    return hooks + [Hook(point, partial(inputs.__setitem__, point), READS) for point in read]


def _act(
    work: Work, donated: Donated, inputs: Mapping[Point, Tensor], activation: Tensor
) -> Tensor:
    """The activation at one point after its actions. The original is left as it was."""
    axis = work[0][0].place.point.position_axis
    result = activation.movedim(axis, 1).clone(memory_format=torch.contiguous_format)
    complaints: list[tuple[str, Tensor]] = []
    for action, targets in work:
        place = action.place
        given = None if action.donation is None else donated[action.donation]
        firing = Firing(inputs, result.movedim(1, axis), given, complaints)
        old = targets.gather(result)
        new = (_changed_keys if "key" in place.axes else _changed)(action, old, targets, firing)
        if place.expert_ids is not None:
            ids = (
                old if place.expert_ids is place.point else targets.gather(inputs[place.expert_ids])
            )
            experts = sent(place.experts(targets.query), ids.device)
            held = (ids[..., None] == experts[:, None]).any(dim=-1)
            new = new.where(held.view(*held.shape, *[1] * (old.ndim - 2)), old)
        result.flatten(end_dim=1).index_copy_(0, sent(targets.token, result.device), new)
    if (
        complaints
        and (found := first_where(torch.stack([c for _, c in complaints]).cpu())) is not None
    ):
        raise ValueError(complaints[found][0])
    return result.movedim(1, axis)


def _changed(action: Action, old: Activations, targets: Targets, firing: Firing) -> Activations:
    place, query = action.place, targets.query
    new = action.change(place.take(old, query), targets, firing)
    return place.put(old, sent_like(new, old), query)


def _changed_keys(action: Action, old: Activations, targets: Targets, firing: Firing) -> Tensor:
    """Nothing may come to attend to padding, or to a later token of an answer."""
    rows = targets.rows
    visible = rows.all_positions[targets.row] >= 0
    if action.place.covers_answers:
        last_key = targets.column.clamp(min=rows.width - 1)
        visible &= torch.arange(rows.all_width) <= last_key[:, None]
        new = _changed(action, old, targets, firing)
        visible = visible[:, None, -old.shape[-1] :]  # A cache may drop early keys.
        return new.where(sent(visible, old.device), old)
    own, later = old.tensor_split([rows.width], dim=-1)
    visible = sent(visible[:, None, : rows.width], old.device)
    return torch.cat([_changed(action, own, targets, firing).where(visible, own), later], dim=-1)


def recording(place: Place, rows: Rows, offsets: Offsets, into: Recorded) -> Hook:
    """A hook that keeps a copy of the place's selection, and no more."""
    rank = READS_FIRST if place.is_read_first else READS
    return Hook(place.point, lambda x: into.update({place: read(place, x, rows, offsets)}), rank)


def read(place: Place, activation: Tensor, rows: Rows, offsets: Offsets) -> Tensor:
    """The place's selection as [variant, row, column, ...], with zeros where a column is empty."""
    if place.expert_ids is not None:
        raise ValueError(
            f"{place.site} cannot be read, since a token may not be routed to that expert. "
            "Leave out `expert` to read every top-k slot, or use the site 'expert'."
        )
    positions = place.positions(rows)
    tokens = offsets.gather(2, positions.clamp(min=0).expand(len(offsets), -1, -1))
    flat = activation.detach().movedim(place.point.position_axis, 1).flatten(end_dim=1)
    queries = rows.index[:, None].expand(tokens.shape).flatten()
    values = flat.index_select(0, sent(tokens.flatten(), flat.device))
    values = place.take(values, queries).unflatten(0, tokens.shape)
    if (is_empty := positions < 0).any():
        values.masked_fill_(
            sent(is_empty, flat.device).view(*positions.shape, *[1] * len(place.axes)), 0
        )
    return values
