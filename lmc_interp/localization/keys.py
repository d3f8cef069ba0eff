"""Keys: what a query shows to a value matrix."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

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
from lmc_interp.engine.resolve import layers_of, layers_with
from lmc_interp.engine.run import record
from lmc_interp.errors import require_count
from lmc_interp.localization.lens import first_true, read_layers
from lmc_interp.sites import COMPONENTS, Index, Site, as_site, is_single, per_query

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
        m = PAPER_ROWS[self.component] if m is None else m
        require_count("m", m)
        if m > self.hidden.shape[1]:
            raise ValueError(f"m is {m}, but this site has {self.hidden.shape[1]} rows.")
        return self.hidden.abs().topk(m, dim=1).indices


def read_keys(
    view: View,
    queries: Queries,
    at: Site | str | None,
    answers: Int[Tensor, " query"] | None = None,
) -> Keys:
    """The dominant expert and its hidden vector, or the MLP's, at each query's site.

    Of several MLPs, it is the first after which the lens reads the answer: these tokens, or
    else the query's usual one. A mixture's experts count as its MLP here.
    """
    site, component = key_site(view, at)
    site = site.at(pos=_answer_index(view, queries)) if site.pos is None else site
    matrices = matrices_of(view, component)
    candidates = torch.tensor(sorted(layers_of(view.description, site, list(matrices))))
    layers = candidates[0].expand(len(queries))
    with own_batches():
        if (component == "mlp" or view.description.memory_is_in_mlp) and len(candidates) > 1:
            layers = candidates[_first_readable(view, queries, candidates.tolist(), answers)]
        matrix, here = (
            matrices[int(layers[0])],
            Site("resid", layer=per_query(layers), pos=site.pos),
        )
        sites = [here, *(replace(here, component=point.kind) for point in matrix.inputs)]
        resid, *inputs = (values.cpu() for values in record(view, queries, sites))
    shown = Shown.to(matrix, dict(zip(matrix.inputs, inputs, strict=True)))
    weights, slots = shown.gates.max(dim=1)
    everyone = torch.arange(len(queries))
    experts, hidden = shown.ids[everyone, slots], shown.hidden[everyone, slots]
    precise = torch.promote_types(hidden.dtype, torch.float32)
    weights, hidden, resid = (values.to(precise) for values in (weights, hidden, resid))
    is_routed = matrix.ids is not None
    return Keys(
        component, is_routed, site.pos, layers.clone(), experts, weights, hidden, resid.norm(dim=1)
    )


def matrices_of(view: View, component: Component) -> Mapping[int, Matrix]:
    """The value matrix at each layer that has this component. Having none is an error."""
    view.description.require(component)
    if component not in view.description.matrices:
        layers_with(view.description, component)  # It says what the model has.
    return view.description.matrices[component]


def _first_readable(
    view: View, queries: Queries, layers: list[int], answers: Int[Tensor, " query"] | None
) -> Int[Tensor, " query"]:
    """Of these layers, the first after which the lens reads each answer, or else the last."""
    if "lens" in view.description.refused:
        raise NotImplementedError(
            f"Name one layer, as in Site('mlp', layer=0). {view.description.refused['lens']}"
        )
    site = Site("resid", layer=layers, pos=_answer_index(view, queries))
    metric = flips_to(usual_answers(queries) if answers is None else answers)
    return first_true(read_layers(view, queries, site, [metric])[0, :, 0], len(layers) - 1)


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
