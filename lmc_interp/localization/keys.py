"""Keys: what a query shows to a value matrix."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.data.spans import Span
from lmc_interp.descriptions.description import Component, Matrix
from lmc_interp.descriptions.matrices import Shown
from lmc_interp.descriptions.view import View
from lmc_interp.engine.answers import usual_answers
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.metrics import flips_to
from lmc_interp.engine.planner import execute
from lmc_interp.engine.resolve import layers_of, layers_with
from lmc_interp.engine.result import assemble
from lmc_interp.engine.run import all_places, places_by_site
from lmc_interp.engine.variant import Variant
from lmc_interp.errors import require_count, unknown
from lmc_interp.localization.lens import Lens, first_true
from lmc_interp.sites import COMPONENTS, Index, PerQuery, Site, as_site, is_single, per_query

Choice = Literal["first", "largest"]

PAPER_ROWS = {"memory": 1, "mlp": 4}


@dataclass(frozen=True, eq=False)
class Keys:
    """What each query shows to a value matrix, on the CPU. An MLP is expert 0 with weight 1.

    Attributes:
        is_routed: Whether the matrix has experts.
        resid_norms: The length of the residual just after that matrix has written to it.
    """

    component: Component
    is_routed: bool
    pos: Index | Span
    layers: Int[Tensor, " query"]
    experts: Int[Tensor, " query"]
    weights: Float[Tensor, " query"]
    hidden: Float[Tensor, "query hidden"]
    resid_norms: Float[Tensor, " query"]

    def top_rows(self, m: int | None) -> Int[Tensor, "query m"]:
        """The `m` hidden units of largest magnitude."""
        return _most_active(self.hidden, self.component, m).indices


def read_keys(
    view: View,
    queries: Queries,
    at: Site | str | None,
    answers: Int[Tensor, " query"] | None = None,
    *,
    choose: Choice = "first",
    m: int | None = None,
) -> Keys:
    """The dominant expert and its hidden vector, or the MLP's, at each query's site.

    Args:
        answers: The tokens for the lens to read, if not the queries' usual answers.
        choose: As for `locate`. A mixture's experts count as its MLP here.
        m: How many units make up the largest activation.
    """
    if choose not in get_args(Choice):
        raise unknown("choice of layer", choose, get_args(Choice))
    named = _layer_of_each(view, queries, at)
    if at is not None and named is not None:
        at = as_site(at).at(layer=named.unique().tolist())
    site, component = key_site(view, at)
    site = site.at(pos=_answer_index(view, queries)) if site.pos is None else site
    matrices = matrices_of(view, component)
    layers, lens = sorted(layers_of(view.description, site, list(matrices))), None
    finds_first = choose == "first" and named is None
    if finds_first and component == "memory" and not view.description.memory_is_in_mlp:
        layers = layers[:1]
    elif finds_first and len(layers) > 1:
        lens = _lens_of_answers(view, queries, layers, answers)
    matrix = matrices[layers[0]]
    kinds = ["resid", *(point.kind for point in matrix.inputs)]
    sites = places_by_site(view, [Site(kind, layer=layers, pos=site.pos) for kind in kinds])
    places, parts = all_places(sites) + (lens.places if lens else []), []
    with own_batches():
        for piece in execute(view, queries, [Variant()], 1, places, needs_logits=False):
            resid, *inputs = (assemble(own, piece.recorded)[0].cpu() for own in sites.values())
            experts, weights, hidden = _dominant(matrix, inputs)
            if named is not None:
                chosen = torch.searchsorted(torch.tensor(layers), named[piece.rows.index])
            elif lens is None:
                chosen = _most_active(hidden, component, m).values.norm(dim=2).argmax(dim=1)
            else:
                chosen = first_true(lens.of(piece)[0, :, 0], otherwise=len(layers) - 1)
            by_layer = experts, weights, hidden, resid.to(hidden).norm(dim=2)
            rows = torch.arange(len(chosen))
            parts.append([torch.tensor(layers)[chosen], *(each[rows, chosen] for each in by_layer)])
    return Keys(
        component, matrix.ids is not None, site.pos, *map(torch.cat, zip(*parts, strict=True))
    )


def _layer_of_each(
    view: View, queries: Queries, at: Site | str | None
) -> Int[Tensor, " query"] | None:
    """The layers of a site that gives them with `per_query`."""
    if not isinstance(at, Site) or not isinstance(at.layer, PerQuery):
        return None
    if (count := len(at.layer.values)) != len(queries):
        raise ValueError(f"The site has {count} layers for {len(queries)} facts.")
    matrices = matrices_of(view, key_site(view, at.at(layer=None))[1])
    named = torch.empty(count, dtype=torch.long)
    for layer, has_it in layers_of(view.description, at, list(matrices)).items():
        named[has_it] = layer
    return named


def _dominant(matrix: Matrix, inputs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The expert with the most weight, that weight and its hidden vector, by row and layer."""
    flat = (values.flatten(end_dim=1) for values in inputs)
    shown = Shown.to(matrix, dict(zip(matrix.inputs, flat, strict=True)))
    precise = torch.promote_types(shown.hidden.dtype, torch.float32)
    weights, slots = shown.gates.to(precise).max(dim=1)
    tokens, shape = torch.arange(len(slots)), inputs[0].shape[:2]
    experts, hidden = shown.ids[tokens, slots], shown.hidden[tokens, slots].to(precise)
    return experts.view(shape), weights.view(shape), hidden.unflatten(0, shape)


def _most_active(
    hidden: Float[Tensor, "*query hidden"], component: Component, m: int | None
) -> torch.return_types.topk:
    width = hidden.shape[-1]
    m = min(PAPER_ROWS[component], width) if m is None else m
    require_count("m", m)
    if m > width:
        raise ValueError(f"m is {m}, but this site has {width} rows.")
    return hidden.abs().topk(m)


def matrices_of(view: View, component: Component) -> Mapping[int, Matrix]:
    """The value matrix at each layer that has this component. Having none is an error."""
    view.description.require(component)
    if component not in view.description.matrices:
        layers_with(view.description, component)  # It says what the model has.
    return view.description.matrices[component]


def _lens_of_answers(
    view: View, queries: Queries, layers: list[int], answers: Int[Tensor, " query"] | None
) -> Lens:
    if "lens" in view.description.refused:
        raise NotImplementedError(
            f"Name one layer, as in Site('mlp', layer=0). {view.description.refused['lens']}"
        )
    site = Site("resid", layer=layers, pos=_answer_index(view, queries))
    metric = flips_to(usual_answers(queries) if answers is None else answers)
    return Lens(view, queries, site, [metric])


def _answer_index(view: View, queries: Queries) -> Index:
    positions = view.task.answer_positions(queries)
    return -1 if (positions == -1).all() else per_query(positions)


def key_site(view: View, at: Site | str | None) -> tuple[Site, Component]:
    """The site at which keys are taken, at no more than one position, and whose matrix it is."""
    site = as_site(("memory" if view.description.has_memory else "mlp") if at is None else at)
    name = COMPONENTS.get(site.component, "")
    if not name.startswith(("memory.", "mlp.", "hook_mlp")):
        raise ValueError(f"Facts are located at a 'memory' or an 'mlp' site, not at {site}.")
    given = site.indices
    if given.keys() - {"step", "layer", "pos"} or not all(
        is_single(index) if axis == "pos" else isinstance(index, int | tuple)
        for axis, index in given.items()
    ):
        raise ValueError(f"{site} may give only steps or layers, and a single position.")
    component: Component = "memory" if name.startswith("memory.") else "mlp"
    return replace(site, component=component), component
