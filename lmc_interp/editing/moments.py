"""Second moments of keys: what a value matrix is shown, and so what a change of it disturbs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.data.spans import Span
from lmc_interp.descriptions.description import Component, Matrix
from lmc_interp.descriptions.matrices import Shown, by_expert
from lmc_interp.descriptions.view import View
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.place import Place
from lmc_interp.engine.planner import Piece, execute
from lmc_interp.engine.variant import Variant
from lmc_interp.sites import Index, Site

# The sum of k kᵀ over tokens, where k is an expert's hidden vector times its routing weight.
Moment = Float[Tensor, "expert hidden hidden"]
# As a share of a moment's typical diagonal entry.
RIDGE = 0.01


def second_moments(
    view: View,
    component: Component,
    layers: Iterable[int],
    queries: Queries,
    *in_force: Intervention,
    pos: Index | Span = None,
    every_use: bool = False,
) -> dict[int, Moment]:
    """The moment of each layer's matrix, all from one pass.

    Args:
        every_use: Add what the other layers of a loop show to the same matrix.
    """
    matrices = view.description.matrices[component]
    uses = {n: uses_of(matrices, n) if every_use else [n] for n in layers}
    places = key_places(matrices, {use for own in uses.values() for use in own}, pos)
    moments = {layer: no_moment(view, matrices[layer]) for layer in uses}
    for piece in recorded(view, queries, list(places.values()), in_force):
        for layer, own in uses.items():
            for use in own:
                add_keys(moments[layer], shown_in(piece, matrices[use], places))
    return moments


def uses_of(matrices: Mapping[int, Matrix], layer: int) -> list[int]:
    """The layers that use one layer's matrix."""
    return [n for n, matrix in matrices.items() if matrix.weight == matrices[layer].weight]


def key_places(
    matrices: Mapping[int, Matrix], layers: Iterable[int], pos: Index | Span
) -> dict[str, Place]:
    """What to record in order to see these layers' keys, by the name of its point."""
    points = (point for layer in layers for point in matrices[layer].inputs)
    return {point.name: Place(Site(point.name, pos=pos), point) for point in points}


def recorded(
    view: View, queries: Queries, places: list[Place], in_force: Sequence[Intervention]
) -> Iterator[Piece]:
    """Recordings of some of the queries at a time, in any order."""
    variant = Variant.bind(view, in_force)
    with own_batches():
        yield from execute(
            view, queries, [variant], 1, places, needs_logits=False, in_any_order=True
        )


def shown_in(piece: Piece, matrix: Matrix, places: Mapping[str, Place]) -> Shown:
    """What the recorded tokens show to a matrix, row by row. Padding shows zeros."""
    inputs = {p: piece.recorded[places[p.name]][0].flatten(end_dim=1) for p in matrix.inputs}
    return Shown.to(matrix, inputs)


def no_moment(view: View, matrix: Matrix) -> Moment:
    """Zeros, beside the matrix."""
    weight = by_expert(matrix, view.weight(matrix.weight.name))
    n_experts, width, _ = weight.shape
    precise = torch.promote_types(weight.dtype, torch.float32)
    return weight.new_zeros(n_experts, width, width, dtype=precise)


def add_keys(moment: Moment, shown: Shown) -> None:
    """Add the keys of some tokens to their experts' moments."""
    keys = (shown.hidden.to(moment) * shown.gates.to(moment)[..., None]).flatten(end_dim=1)
    experts, order = shown.ids.flatten().to(moment.device).sort(stable=True)
    counts = experts.bincount(minlength=len(moment)).tolist()
    for own, group in zip(moment, keys[order].split(counts), strict=True):
        own.addmm_(group.T, group)


def with_ridge(
    moment: Float[Tensor, "hidden hidden"], typical: Callable[[Tensor], Tensor] = torch.median
) -> Float[Tensor, "hidden hidden"]:
    """One expert's moment as a matrix that can be inverted, in float64 on the CPU."""
    moment = moment.cpu().to(torch.float64, copy=True)
    diagonal = moment.diagonal()
    # An expert that no query reaches has nothing to avoid.
    diagonal.add_(RIDGE * (typical(diagonal) or diagonal.mean()) or 1.0)
    return moment
