"""Lesions: zeroing a group of parameters, or a random part of it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.descriptions.description import Description, Weight
from lmc_interp.descriptions.view import View
from lmc_interp.engine.intervention import Intervention, WeightChange, WeightChanges, Weights
from lmc_interp.errors import require_count, unknown

GROUPS = ("experts", "router", "mlp", "attention", "backbone")
_LOTS = 2**16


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

    Returns:
        An intervention, which `bake` takes too.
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

    def weight_changes(self, view: View) -> WeightChanges:
        description = view.description
        description.require("weights")
        members = description.groups.get(self.group, ())
        members = tuple(w for w in members if self.biases or not w.name.endswith("bias"))
        if not members:
            groups = ", ".join(group for group in GROUPS if description.groups.get(group))
            raise ValueError(f"This model has no {self.group}. It has: {groups or 'none'}.")
        shapes = {member: view.weight(member.name).shape for member in members}
        if self.unit == "expert":
            return self._of_experts(description, shapes)
        sizes = [shape.numel() for shape in shapes.values()]
        pieces = zip(shapes.items(), self._lost(sizes), strict=True)
        # Drawn as [d_in, d_out], so that a seed means the same however a matrix is kept.
        return {
            member.name: WeightChange(
                piece.view(shape[::-1]).T if member.is_transposed else piece.view(shape)
            )
            for (member, shape), piece in pieces
        }

    def bake(self, view: View, weights: Weights) -> Weights:
        return {}  # Its `weight_changes` have done it.

    def _of_experts(
        self, description: Description, shapes: dict[Weight, torch.Size]
    ) -> WeightChanges:
        """An expert is its part of each weight that has one for every expert."""
        count = description.n_experts
        stacks = {
            w: s for w, s in shapes.items() if len(s) > 1 and s[0] == count and not w.is_transposed
        }
        if not stacks:
            raise ValueError(f"No weight of this memory has a part for each of {count} experts.")
        [lost] = self._lost([count])
        return {
            w.name: WeightChange(lost.view(-1, *[1] * (len(shape) - 1)))
            for w, shape in stacks.items()
        }

    def _lost(self, sizes: list[int]) -> list[Bool[Tensor, " _unit"]]:
        """Which units of each weight are zeroed."""
        fraction, n_units = 1 if self.fraction is None else self.fraction, sum(sizes)
        count = round(fraction * n_units) if self.count is None else self.count
        if count > n_units:
            raise ValueError(f"{self.group!r} has {n_units:,} {self.unit}s, fewer than {count:,}.")
        if count in (0, n_units):
            return [torch.tensor(count > 0).expand(size) for size in sizes]
        return [torch.from_numpy(mask) for mask in _first_to_go(count, sizes, self.seed)]


def _first_to_go(count: int, sizes: list[int], seed: int) -> list[Bool[np.ndarray, " _unit"]]:
    """The first units in a random order of them all, which is never listed whole.

    Each unit draws a lot, and the lowest lots go first. One round over the weights counts the lots,
    to find the last one that goes. A second draws the same lots again and marks them. Only the few
    units that hold that last lot are shuffled. All this is done on the CPU, so a seed means the
    same on every device.
    """
    seed %= 2**64

    def lots_of(weight: int) -> Int[np.ndarray, " unit"]:
        return np.random.default_rng([seed, 0, weight]).integers(
            _LOTS, size=sizes[weight], dtype="u2"
        )

    holders = np.zeros(_LOTS, dtype=np.int64)
    for lots in map(lots_of, range(len(sizes))):
        holders += np.bincount(lots, minlength=_LOTS)
    up_to = np.cumsum(holders)
    last = int(up_to.searchsorted(count))
    turns = np.random.default_rng([seed, 1, last]).permutation(holders[last])
    tied_goes = turns >= up_to[last] - count
    masks = []
    for lots in map(lots_of, range(len(sizes))):
        mask, [tied] = lots < last, (lots == last).nonzero()
        mask[tied], tied_goes = np.split(tied_goes, [len(tied)])
        masks.append(mask)
    return masks
