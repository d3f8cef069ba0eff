"""Addresses of activations."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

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
}
AXES = ("step", "layer", "pos", "head", "expert", "neuron")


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
    """One index for each query: `Site("router", expert=per_query([3, 17, 4]))`."""
    listed = values.tolist() if isinstance(values, Tensor) else values
    return PerQuery(
        torch.tensor([_whole(value, "per_query") for value in listed], dtype=torch.long)
    )


Index = int | Sequence[int] | PerQuery | All | None


@dataclass(frozen=True)
class Site:
    """Where in a model: a component, narrowed by any of the indices. One left out means all.

    An index is a number (negative counts from the end), a list of numbers, or `per_query(...)`.

    Attributes:
        component: A name from `COMPONENTS`, or any hook name, with or without its `blocks.L.`.
        step: The loop step. It means the step's last layer for "resid", its first for
            "resid_pre", and all its layers otherwise.
        layer: The application of a layer, counted through all steps.
        pos: The position within each query, whatever its padding.
        head: The attention head.
        expert: The expert: a router logit, or whichever top-k slot holds that expert.
        neuron: The hidden unit of an MLP or an expert.
    """

    component: str
    _: KW_ONLY
    step: Index = None
    layer: Index = None
    pos: Index = None
    head: Index = None
    expert: Index = None
    neuron: Index = None

    def __post_init__(self) -> None:
        if not isinstance(self.component, str):
            raise TypeError(f"A component is a name such as 'resid', not {self.component!r}.")
        for axis in AXES:
            object.__setattr__(self, axis, _index(getattr(self, axis), axis))

    def __repr__(self) -> str:
        given = "".join(f", {axis}={index!r}" for axis, index in self.indices.items())
        return f"Site({self.component!r}{given})"

    @cached_property
    def indices(self) -> dict[str, int | tuple[int, ...] | PerQuery]:
        """The indices that are given."""
        return {axis: getattr(self, axis) for axis in AXES if getattr(self, axis) is not None}

    def at(self, **indices: Any) -> Site:
        """This site with other indices. A new step drops the old layer, and the reverse."""
        if indices.keys() & {"step", "layer"}:
            indices = {"step": None, "layer": None, **indices}
        return replace(self, **indices)


def as_site(site: Site | str) -> Site:
    """A site, from a site or a bare component."""
    return site if isinstance(site, Site) else Site(site)


def _index(index: Any, axis: str) -> Index:
    if index is None or index is ALL:
        return None
    if isinstance(index, PerQuery):
        return index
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
