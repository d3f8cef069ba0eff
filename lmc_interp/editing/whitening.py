"""Keys that steer clear of what other facts show to the same matrix."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.atomic import replace_file
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.descriptions.matrices import Shown
from lmc_interp.descriptions.view import View
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.place import Place
from lmc_interp.engine.planner import execute
from lmc_interp.engine.variant import Variant
from lmc_interp.localization.keys import Keys
from lmc_interp.sites import Site

# As a share of the second moment's mean diagonal.
RIDGE = 0.01


def whitened(
    view: View, keys: Keys, preserve: QueriesLike | None, cache: Path | None = None
) -> Float[Tensor, "fact hidden"]:
    """C⁻¹h for each key h, in float64.

    C is the second moment of the gate-weighted hidden vectors that the preserved queries, by
    default all atomic facts, give that key's expert or MLP at that key's layer: at its position
    in a graph's queries, and at every position in text.
    """
    matrices, which = torch.column_stack([keys.layers, keys.experts]).unique(
        dim=0, return_inverse=True
    )
    if preserve is None and view.task.vocabulary.kg is None:
        raise ValueError("This model has no graph, so give text to `preserve`.")
    preserved = view.task.graph.split("atomic") if preserve is None else view.task.queries(preserve)
    result = keys.hidden.double().clone()
    with own_batches():
        measure = partial(_second_moments, view, keys, matrices)
        moments = measure(preserved) if cache is None else _cached(measure, preserved, cache)
    for number, moment in enumerate(moments):
        # An expert that no preserved query reaches has nothing to avoid.
        moment.diagonal().add_(RIDGE * moment.diagonal().mean() or 1.0)
        result[which == number] = torch.linalg.solve(moment, result[which == number].T).T
    return result


def _cached(measure: Callable[[Queries], Tensor], corpus: Queries, folder: Path) -> Tensor:
    """The moments of a corpus, from a file if this model has given them at this site before."""
    # What the first tokens give stands for the weights, the site and any hooks.
    digest = hashlib.sha256(measure(corpus[:1, :16]).numpy().tobytes())
    digest.update(corpus.tokens.numpy().tobytes())
    file = folder / f"key-moments-{digest.hexdigest()[:32]}.safetensors"
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(file, safetensors.torch.save({"moments": measure(corpus).float()}))
    return safetensors.torch.load(file.read_bytes())["moments"].double()


def _second_moments(
    view: View, keys: Keys, matrices: Int[Tensor, "matrix 2"], preserved: Queries
) -> Float[Tensor, "matrix hidden hidden"]:
    width, pos = keys.hidden.shape[1], None if preserved.kg is None else keys.pos
    uses = view.description.matrices[keys.component]
    places = {
        point: Place(Site(point.name, pos=pos), point)
        for layer in matrices[:, 0].unique().tolist()
        for point in uses[layer].inputs
    }
    moments = torch.zeros(len(matrices), width, width, dtype=torch.float64)
    for piece in execute(
        view, preserved, [Variant()], 1, list(places.values()), needs_logits=False
    ):
        inputs = {point: piece.recorded[p][0].flatten(end_dim=1) for point, p in places.items()}
        for moment, (layer, expert) in zip(moments, matrices.tolist(), strict=True):
            shown = Shown.to(uses[layer], inputs)
            hidden = shown.hidden[:, 0]
            if keys.is_routed:
                held = shown.ids == expert
                hidden = shown.hidden[held] * shown.gates[held][:, None]
            hidden = hidden.to(keys.hidden.dtype)
            moment += (hidden.T @ hidden).cpu()
    return moments
