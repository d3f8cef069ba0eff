"""Lesions: zeroing a group of parameters, or a random part of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from lmc_interp.architectures.weights import Weights
from lmc_interp.backends.base import Backend
from lmc_interp.engine.intervention import Intervention
from lmc_interp.errors import require_count, unknown

# What the names of each group's parameters contain. Layer norms belong to no group.
GROUPS = {
    "experts": (".memory.keys.", ".memory.values."),
    "router": (".memory.router.",),
    "mlp": (".mlp.",),
    "attention": (".attn.",),
    "backbone": (".attn.", ".mlp."),
}


def lesion(
    group: str,
    *,
    fraction: float | None = None,
    count: int | None = None,
    unit: Literal["parameter", "expert"] = "parameter",
    biases: bool = True,
    seed: int = 0,
) -> Lesion:
    """Zero parameters, at every step that uses them. The model's own stay as they are.

    Args:
        group: "experts", "router", "mlp", "attention", or "backbone" for the last two together.
        fraction: The share of the group's units to zero; by default all.
        count: The number of units to zero, in place of a fraction.
        unit: Single parameters, or whole experts.
        biases: Whether the group includes its biases.
        seed: Picks the units. With one seed, a larger lesion contains a smaller one.
    """
    return Lesion(group, fraction, count, unit, biases, seed)


@dataclass(frozen=True, eq=False)
class Lesion(Intervention):
    """Made by `lesion`. A sweep can go over any of its arguments."""

    group: str
    fraction: float | None
    count: int | None
    unit: str
    biases: bool
    seed: int

    settings = ("group", "fraction", "count", "unit", "biases", "seed")

    def __post_init__(self) -> None:
        if self.group not in GROUPS:
            raise unknown("group", self.group, [*GROUPS, "or use memory_off()"])
        if self.unit not in ("parameter", "expert"):
            raise unknown("unit", self.unit, ("parameter", "expert"))
        if self.unit == "expert" and self.group != "experts":
            raise ValueError(f"unit='expert' needs the group 'experts', not {self.group!r}.")
        if self.fraction is not None and self.count is not None:
            raise ValueError("A lesion takes a fraction or a count, not both.")
        if self.fraction is not None and not 0 <= self.fraction <= 1:
            raise ValueError(f"fraction must lie between 0 and 1, not {self.fraction}.")
        if self.count is not None:
            require_count("count", self.count, least=0)

    def substitute(self, backend: Backend, weights: Weights) -> Weights:
        members = {
            name: weights.get(name, parameter)
            for name, parameter in backend.weights.items()
            if any(part in name for part in GROUPS[self.group])
            and (self.biases or not name.endswith("bias"))
        }
        if not members:
            names = " ".join(backend.weights)
            groups = [group for group, parts in GROUPS.items() if any(p in names for p in parts)]
            raise ValueError(
                f"This model has no {self.group}. It has: {', '.join(groups) or 'none'}."
            )
        if self.unit == "expert":
            lost = self._lost(backend.config.n_experts)
            masks = [lost.view(-1, *[1] * (weight.ndim - 1)) for weight in members.values()]
        else:
            sizes = [weight.numel() for weight in members.values()]
            pieces = zip(self._lost(sum(sizes)).split(sizes), members.values(), strict=True)
            masks = [piece.view(weight.shape) for piece, weight in pieces]
        return {
            name: weight.masked_fill(mask.to(weight.device), 0)
            for (name, weight), mask in zip(members.items(), masks, strict=True)
        }

    def bake(self, backend: Backend, weights: Weights) -> Weights:
        return {}  # `substitute` has done it.

    def _lost(self, n_units: int) -> torch.Tensor:
        """Which units are zeroed. Drawn on the CPU, so a seed means the same on every device."""
        fraction = 1 if self.fraction is None else self.fraction
        count = round(fraction * n_units) if self.count is None else self.count
        if count > n_units:
            raise ValueError(f"{self.group!r} has {n_units:,} {self.unit}s, fewer than {count:,}.")
        if count == n_units:
            return torch.ones(n_units, dtype=torch.bool)
        turn = torch.randperm(n_units, generator=torch.Generator().manual_seed(self.seed))
        return turn < count
