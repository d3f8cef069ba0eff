"""A recipe's optimizers, stepped together."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.architectures.weights import is_in_own_part
from lmc_interp.training.muon import StackedMuon
from lmc_interp.training.recipe import Recipe


class Optimizers:
    """AdamW on everything, or Muon on the blocks' and experts' matrices and AdamW on the rest.

    Gains and biases do not decay, except the experts' biases, which hold facts. A part that a
    user wrote is left to AdamW.
    """

    def __init__(self, model: Transformer, recipe: Recipe) -> None:
        self.recipe = recipe
        self.parameters = list(model.parameters())
        groups: dict[str, list[nn.Parameter]] = {"vector": [], "adam": [], "muon": []}
        for name, parameter in model.named_parameters():
            hidden = name.endswith(("qkv.weight", "out.weight", "keys.weight", "values.weight"))
            if recipe.optimizer == "muon" and hidden and not is_in_own_part(name, model.config):
                groups["muon"].append(parameter)
            else:
                groups["vector" if parameter.ndim == 1 else "adam"].append(parameter)
        lr, decay = recipe.lr, recipe.weight_decay
        adam_groups: list[dict[str, Any]] = [
            {"params": groups["adam"]},
            {"params": groups["vector"], "weight_decay": 0},
        ]
        self.members: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(adam_groups, lr, recipe.betas, weight_decay=decay, fused=True)
        ]
        if groups["muon"]:
            dtype = getattr(torch, recipe.precision)
            self.members.append(StackedMuon(groups["muon"], lr, decay, dtype))

    def step(self, step: int) -> None:
        """Clip the gradients, update at this step's learning rate, and clear them."""
        nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip)
        for optimizer in self.members:
            for group in optimizer.param_groups:
                group["lr"] = self.recipe.lr_at(step)
            optimizer.step()
            optimizer.zero_grad()

    def state(self) -> dict[str, Tensor]:
        """Every moment and counter, named `optimizer.parameter.quantity`."""
        return {
            f"{member}.{parameter}.{quantity}": value
            for member, optimizer in enumerate(self.members)
            for parameter, quantities in optimizer.state_dict()["state"].items()
            for quantity, value in quantities.items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Take back what `state` gave."""
        saved = [optimizer.state_dict() for optimizer in self.members]
        for name, value in state.items():
            member, parameter, quantity = name.split(".")
            saved[int(member)]["state"].setdefault(int(parameter), {})[quantity] = value.clone()
        for optimizer, state_dict in zip(self.members, saved, strict=True):
            optimizer.load_state_dict(state_dict)
