"""The training loss of a packed batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from lmc_interp.architectures.block import Block
from lmc_interp.architectures.layers import Residual
from lmc_interp.architectures.layout import Layout
from lmc_interp.architectures.transformer import Transformer
from lmc_interp.training.batches import Batch
from lmc_interp.training.recipe import Recipe


class Objective(nn.Module):
    """Cross-entropy on the answers over the full vocabulary, plus the recipe's further losses.

    It runs a twin of the model with the same parameters, so the model itself gets no hook.

    Args:
        averaged: Takes a mean over the processes that share a batch.
    """

    def __init__(
        self,
        model: Transformer,
        recipe: Recipe,
        *,
        compile: bool = False,
        averaged: Callable[[Tensor], Tensor] = lambda own: own,
    ) -> None:
        super().__init__()
        self.recipe, self.averaged = recipe, averaged
        self.twin = Transformer(model.config, model.kg, weights=model.stored_weights())
        self.twin.train()
        # Every layer runs the same compiled graph. The memory stays eager: its shapes vary.
        self.layer = torch.compile(_layer, dynamic=False) if compile else _layer
        self.router_logits: list[Tensor] = []
        for layer in model.config.memory_layers:
            if point := getattr(self.twin.blocks[layer].memory, "hook_router_logits", None):
                point.register_forward_hook(self._keep_router_logits)

    def forward(self, batch: Batch) -> Float[Tensor, ""]:
        half = self.recipe.precision == "bfloat16"
        with torch.autocast(batch.tokens.device.type, torch.bfloat16, enabled=half):
            *earlier, loss = (F.cross_entropy(each, batch.answers) for each in self.logits(batch))
        if earlier:
            loss = loss + self.recipe.step_loss * torch.stack(earlier).mean()
        if self.router_logits and self.recipe.balance:
            loss = loss + self.recipe.balance * self._imbalance(torch.stack(self.router_logits))
        return loss

    def logits(self, batch: Batch) -> list[Float[Tensor, "query d_vocab"]]:
        """The answer logits of every query: after each step if that has a loss, and at the end."""
        twin, latents = self.twin, []
        self.router_logits.clear()

        def run_step(step: int, resid: Residual) -> Residual:
            for layer in twin.config.layers_of(step):
                resid = self.layer(twin.blocks[layer], resid, batch.layout)
            if self.recipe.step_loss and step < twin.config.n_steps - 1:
                latents.append(resid)
            last = twin.blocks[layer]
            return last.add_memory(resid, batch.layout) if last.reads_memory else resid

        steps = [partial(run_step, step) for step in range(twin.config.n_steps)]
        resid = twin.loop(twin.add_embeddings(batch.tokens, batch.layout), steps)
        answering = (each.flatten(end_dim=1)[-len(batch.answers) :] for each in (*latents, resid))
        return [twin.unembed(twin.ln_final(each)) for each in answering]

    def _keep_router_logits(self, _: Any, inputs: Any, logits: Tensor) -> None:
        self.router_logits.append(logits.flatten(end_dim=1))

    def _imbalance(self, logits: Float[Tensor, "read token expert"]) -> Float[Tensor, ""]:
        """The Switch Transformer's loss (Fedus et al., arXiv 2101.03961): 1 for an even load."""
        n_experts = logits.shape[-1]
        best = logits.max(dim=-1, keepdim=True).indices
        load = torch.zeros_like(logits).scatter_(-1, best, 1.0).mean(dim=1)
        shares = logits.softmax(dim=-1).mean(dim=1)
        return n_experts * (self.averaged(load) * shares).sum(dim=-1).mean()


def _layer(block: Block, resid: Residual, layout: Layout) -> Residual:
    return block.add_mlp(block.add_attention(resid, layout), layout)
