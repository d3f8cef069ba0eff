"""A model as the engine sees it, for the length of one call."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lmc_interp.descriptions.calling import read_out
from lmc_interp.descriptions.description import Description
from lmc_interp.descriptions.twin import Twin
from lmc_interp.modules import home_device, weight_at
from lmc_interp.tasks.task import Task

# The head, the relation and the new tail of each edit that a model's weights hold.
BakedEdits = tuple[tuple[str, str, str], ...]


@dataclass(frozen=True, eq=False, repr=False)
class View:
    """Every kind of model comes to this. Functions that take a model take its view too.

    Attributes:
        root: The module at which the description's paths start.
        is_observed: Whether the user's own hooks, or an nnsight trace, are on the model.
        with_weights: Gives a new model of the user's kind, with some parameters replaced.
        memo: Results that the call's interventions may share, such as means.
    """

    root: nn.Module
    description: Description
    task: Task
    is_observed: bool
    baked_edits: BakedEdits
    with_weights: Callable[[Mapping[str, Tensor], BakedEdits], Any]
    memo: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def device(self) -> torch.device:
        """Where tokens must be sent."""
        return home_device(self.root)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type in which the model computes."""
        return next(weight.dtype for weight in self.root.parameters() if weight.is_floating_point())

    def weight(self, name: str) -> Tensor:
        """A parameter's values."""
        return weight_at(self.root, name).detach()

    def twin(self, weights: Mapping[str, Tensor] | None = None, **options: bool) -> Twin:
        """A new twin, with these tensors in place of some parameters."""
        return Twin(self.root, weights, uses=self.description.uses, **options)

    @cached_property
    def plain_twin(self) -> Twin:
        """One twin for all of the call's passes that change no weight."""
        return self.twin()

    def lens(
        self, resid: Float[Tensor, "row pos d_model"], tokens: Int[Tensor, "row pos"] | None = None
    ) -> Float[Tensor, "row pos d_vocab"]:
        """The logits of a residual, without calling anybody's hook."""
        return read_out(self._unobserved_twin, self.description, resid, tokens)

    @cached_property
    def _unobserved_twin(self) -> Twin:
        return self.twin(without_users_hooks=True) if self.is_observed else self.plain_twin
