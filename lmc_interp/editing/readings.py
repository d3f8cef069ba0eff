"""What the wordings of some facts show to the matrices that an edit writes to."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.descriptions.description import Component, Point
from lmc_interp.descriptions.view import View
from lmc_interp.editing.moments import (
    Moment,
    add_keys,
    key_places,
    no_moment,
    recorded,
    shown_in,
    uses_of,
)
from lmc_interp.editing.wordings import Wordings
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.place import Place
from lmc_interp.sites import Site, per_query


@dataclass(frozen=True, eq=False)
class Reading:
    """One layer's keys, on the CPU.

    Attributes:
        experts: The expert that gets the most routing weight from each fact's wordings.
        keys: That expert's hidden vector times its weight; zero where a wording misses it.
        states: The activation at a further point, at the same token.
        moment: That of all the wordings' tokens, at every use of the matrix, if it was asked for.
    """

    experts: Int[Tensor, " fact"]
    keys: Float[Tensor, "fact wording hidden"]
    states: Float[Tensor, "fact wording d_model"]
    moment: Moment | None


def read_wordings(
    view: View,
    wordings: Wordings,
    component: Component,
    layer: int,
    state: Point,
    in_force: Sequence[Intervention],
    *,
    with_moment: bool = False,
) -> Reading:
    """Everything comes from one pass, which ends at the last point that is needed."""
    matrices = view.description.matrices[component]
    pos, uses = per_query(wordings.positions.flatten()), uses_of(matrices, layer)
    at_key = key_places(matrices, [layer], pos)
    everywhere = key_places(matrices, uses if with_moment else [], None)
    at_state = Place(Site(state.name, pos=pos), state)
    moment = no_moment(view, matrices[layer]) if with_moment else None
    places, parts = [*at_key.values(), *everywhere.values(), at_state], []
    for piece in recorded(view, wordings.queries, places, in_force):
        shown = shown_in(piece, matrices[layer], at_key)
        found = (
            piece.rows.index,
            shown.hidden,
            shown.ids,
            shown.gates,
            piece.recorded[at_state][0, :, 0],
        )
        parts.append([each.cpu() for each in found])
        if moment is not None:
            for use in uses:
                add_keys(moment, shown_in(piece, matrices[use], everywhere))
    index, *columns = (torch.cat(column) for column in zip(*parts, strict=True))
    hidden, ids, gates, states = (
        c[index.argsort()].unflatten(0, (-1, wordings.n_each)) for c in columns
    )
    precise = torch.promote_types(hidden.dtype, torch.float32)
    gates = gates.to(precise)
    totals = gates.new_zeros(len(ids), int(ids.max()) + 1).scatter_add(
        1, ids.flatten(1), gates.flatten(1)
    )
    experts = totals.argmax(dim=1)
    keys = (hidden * (gates * (ids == experts[:, None, None]))[..., None]).sum(dim=2)
    return Reading(experts, keys, states.to(precise), moment)


def typical_sizes(wordings: Wordings, reading: Reading) -> Float[Tensor, " fact"]:
    """The length of each fact's state in its bare prompt, or behind a prefix if that is shifted."""
    lengths = reading.states.norm(dim=2)
    return lengths[:, -1].where(wordings.is_shifted[:, 0], lengths[:, 0])
