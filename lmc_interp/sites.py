"""Addresses of activations."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from lmc_interp.data.spans import Span

# Hook names within a block, or within the model for the embeddings.
COMPONENTS = {
    "embed": "hook_embed",
    "pos_embed": "hook_pos_embed",
    "resid": "hook_resid_post",
    "resid_pre": "hook_resid_pre",
    "resid_mid": "hook_resid_mid",
    "resid_pre_memory": "hook_resid_pre_memory",
    "resid_post": "hook_resid_post",
    "attn": "hook_attn_out",
    "attn_out": "hook_attn_out",
    "head": "attn.hook_z",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "z": "attn.hook_z",
    "pattern": "attn.hook_pattern",
    "mlp": "hook_mlp_out",
    "mlp_out": "hook_mlp_out",
    "neuron": "mlp.hook_post",
    "memory": "memory.hook_out",
    "memory_in": "memory.hook_in",
    "memory_out": "memory.hook_out",
    "router": "memory.hook_router_logits",
    "expert_ids": "memory.hook_expert_ids",
    "expert_weights": "memory.hook_expert_weights",
    "expert_hidden": "memory.hook_hidden",
    "expert": "memory.hook_expert_out",
}
FEATURE_AXES = ("head", "expert", "neuron")
AXES = ("step", "layer", "pos", *FEATURE_AXES)


class All(Enum):
    """The type of `ALL`."""

    ALL = "ALL"

    def __repr__(self) -> str:
        return "ALL"


ALL = All.ALL


@dataclass(frozen=True, eq=False)
class PerQuery:
    """A site's index that differs from query to query. Made by `per_query`."""

    values: Int[Tensor, " query"]

    def __repr__(self) -> str:
        return f"per_query({len(self.values)} values)"


def per_query(values: Iterable[int] | Tensor) -> PerQuery:
    """Give each query its own index: `Site("router", expert=per_query([3, 17, 4]))`.

    Returns:
        An index for a `Site`.
    """
    listed = values.tolist() if isinstance(values, Tensor) else values
    return PerQuery(
        torch.tensor([_whole(value, "per_query") for value in listed], dtype=torch.long)
    )


Index = int | Sequence[int] | PerQuery | All | None
# Heads, experts or neurons, each with its layer.
LayerPairs = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Site:
    """Where in a model: a component, narrowed by any of the indices. One left out means all.

    An index is a number (negative counts from the end), a list of numbers, or `per_query(...)`.

    Attributes:
        component: A name from `COMPONENTS`, or any hook name, with or without its `blocks.L.`.
        step: The loop step. It means the step's last layer for "resid", its first for
            "resid_pre", and all its layers otherwise.
        layer: The application of a layer, counted through all steps.
        pos: The position within each query, whatever its padding; or `SUBJECT`, or a `span`.
        head: The attention head. A list of (layer, head) pairs gives the layers too, as it does
            for experts and neurons.
        expert: The expert: a router logit, or whichever top-k slot holds that expert.
        neuron: The hidden unit of an MLP or an expert.
    """

    component: str
    _: KW_ONLY
    step: Index = None
    layer: Index = None
    pos: Index | Span = None
    head: Index | LayerPairs = None
    expert: Index | LayerPairs = None
    neuron: Index | LayerPairs = None

    def __post_init__(self) -> None:
        if not isinstance(self.component, str):
            raise TypeError(f"A component is a name such as 'resid', not {self.component!r}.")
        for axis in AXES:
            object.__setattr__(self, axis, _index(getattr(self, axis), axis))
        paired = [axis for axis in FEATURE_AXES if _are_pairs(getattr(self, axis))]
        if paired and (len(paired) > 1 or self.layer is not None or self.step is not None):
            raise ValueError(f"The pairs in {paired[0]} give the layers, so nothing else may.")

    def __repr__(self) -> str:
        given = "".join(f", {axis}={index!r}" for axis, index in self.indices.items())
        return f"Site({self.component!r}{given})"

    @cached_property
    def indices(self) -> dict[str, Any]:
        """The indices that are given."""
        return {axis: getattr(self, axis) for axis in AXES if getattr(self, axis) is not None}

    @property
    def pair_by_pair(self) -> list[Site]:
        """If it lists pairs, a site for each."""
        return [
            replace(self, layer=(layer,), **{axis: index})
            for axis in FEATURE_AXES
            if _are_pairs(pairs := getattr(self, axis))
            for layer, index in pairs
        ]

    def at(self, **indices: Any) -> Site:
        """This site with other indices. A new step drops the old layer, and the reverse."""
        if indices.keys() & {"step", "layer"}:
            indices = {"step": None, "layer": None, **indices}
        return replace(self, **indices)


def as_site(site: Site | str) -> Site:
    """A site, from a site or a bare component."""
    return site if isinstance(site, Site) else Site(site)


def is_single(index: Any) -> bool:
    """Whether an index selects one thing in each query, so that a recording lacks its axis."""
    return isinstance(index, int | PerQuery) or (isinstance(index, Span) and index.is_one_token)


def _are_pairs(index: Any) -> bool:
    return isinstance(index, list | tuple) and bool(index) and isinstance(index[0], list | tuple)


def _index(index: Any, axis: str) -> Any:
    if index is None or index is ALL:
        return None
    if isinstance(index, PerQuery) or (isinstance(index, Span) and axis == "pos"):
        return index
    if axis in FEATURE_AXES and _are_pairs(index):
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in index):
            raise TypeError(f"Expected (layer, {axis}) pairs, not {index!r}.")
        return tuple(dict.fromkeys((_whole(a, "layer"), _whole(b, axis)) for a, b in index))
    if isinstance(index, list | tuple | range):
        if not index:
            raise ValueError(f"{axis}={index!r} selects nothing.")
        return tuple(dict.fromkeys(_whole(value, axis) for value in index))
    if getattr(index, "ndim", 0):
        raise TypeError(
            f"An array for {axis} is ambiguous. Pass a list to select several in every query, "
            "or per_query(array) for one in each."
        )
    return _whole(index, axis)


def _whole(value: Any, axis: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{axis} takes whole numbers, not {value!r}.")
    return operator.index(value)
