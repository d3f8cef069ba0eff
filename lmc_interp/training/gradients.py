"""A batch's loss and gradients, which on a CUDA card are one recorded graph of kernels.

A step on a graph is some two thousand small kernels, and Python takes longer to launch them than
the card takes to run them. Packed batches all have one shape, so the launches are recorded once.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor, nn

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.kernels import fits_grouped_kernel
from lmc_interp.devices import has_fused_experts
from lmc_interp.training.batches import Batch
from lmc_interp.training.recipe import Recipe
from lmc_interp.training.team import Team

# Gives the loss, and leaves the gradients on the parameters.
Backward = Callable[[Batch], Float[Tensor, ""]]

_WARM_UP_STEPS = 2


def backward_of(objective: nn.Module) -> Backward:
    """The plain way, for any model and device."""

    def backward(batch: Batch) -> Float[Tensor, ""]:
        loss = objective(batch)
        loss.backward()
        return loss.detach()

    return backward


def can_replay(config: Config, recipe: Recipe, team: Team) -> bool:
    """Whether a step launches the same kernels every time, without waiting for any of them."""
    if team.device.type != "cuda" or team.size > 1 or recipe.text or config.has_own_parts:
        return False
    return not config.n_experts or (
        recipe.precision == "bfloat16"
        and has_fused_experts(team.device)
        and fits_grouped_kernel(config.d_model, config.d_expert)
    )


class Replayed:
    """A `Backward` that is recorded on one batch. Later ones are copied into that one's place."""

    def __init__(self, objective: nn.Module, batch: Batch) -> None:
        self.batch, self.graph = batch, torch.cuda.CUDAGraph()
        self.parameters = list(objective.parameters())
        self.device = batch.tokens.device
        with torch.cuda.device(self.device):
            # Libraries set themselves up at their first call on a stream, which cannot be recorded.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UP_STEPS):
                    backward_of(objective)(batch)
                    objective.zero_grad()
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                self.loss = backward_of(objective)(batch)
        self.gradients = [parameter.grad for parameter in self.parameters]

    def __call__(self, batch: Batch) -> Float[Tensor, ""]:
        self.batch.tokens.copy_(batch.tokens)
        self.batch.answers.copy_(batch.answers)
        with torch.cuda.device(self.device):
            self.graph.replay()
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient
        return self.loss
