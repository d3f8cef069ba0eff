"""The training loss of a packed batch."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from lmc_interp.architectures.block import Block
from lmc_interp.architectures.layers import Residual
from lmc_interp.architectures.layout import Layout
from lmc_interp.architectures.transformer import Transformer
from lmc_interp.training.batches import Batch
from lmc_interp.training.recipe import Recipe


class Objective:
    """Cross-entropy on the answers over the full vocabulary, plus the router's balance loss.

    It runs a twin of the model with the same parameters, so the model itself gets no hook.
    """

    def __init__(self, model: Transformer, recipe: Recipe, *, compile: bool = False) -> None:
        self.recipe = recipe
        self.twin = Transformer(model.config, model.kg, weights=dict(model.named_parameters()))
        # Every layer runs the same compiled graph. The memory stays eager: its shapes vary.
        self.layer = torch.compile(_layer, dynamic=False) if compile else _layer
        self.router_logits: list[Tensor] = []
        for layer in model.config.memory_layers:
            self.twin.blocks[layer].memory.router.register_forward_hook(self._keep_router_logits)

    def __call__(self, batch: Batch) -> Float[Tensor, ""]:
        half = self.recipe.precision == "bfloat16"
        with torch.autocast(batch.tokens.device.type, torch.bfloat16, enabled=half):
            loss = F.cross_entropy(self.logits(batch), batch.answers)
        if self.router_logits:
            loss = loss + self.recipe.balance * _imbalance(torch.cat(self.router_logits))
        return loss

    def logits(self, batch: Batch) -> Float[Tensor, "query d_vocab"]:
        """The answer logits of every query in the batch."""
        self.router_logits.clear()
        resid = self.twin.add_embeddings(batch.tokens, batch.layout)
        for block in self.twin.blocks:
            resid = self.layer(block, resid, batch.layout)
            if block.reads_memory:
                resid = block.add_memory(resid, batch.layout)
        return self.twin.unembed(self.twin.ln_final(resid[0, -len(batch.answers) :]))

    def _keep_router_logits(self, _: Any, inputs: Any, logits: Tensor) -> None:
        self.router_logits.append(logits)


def _layer(block: Block, resid: Residual, layout: Layout) -> Residual:
    return block.add_mlp(block.add_attention(resid, layout), layout)


def _imbalance(logits: Float[Tensor, "read token expert"]) -> Float[Tensor, ""]:
    """The Switch Transformer's loss (Fedus et al., arXiv 2101.03961): 1 when the load is even."""
    n_experts = logits.shape[-1]
    load = F.one_hot(logits.max(dim=-1).indices, n_experts).to(logits).mean(dim=1)
    return n_experts * (load * logits.softmax(dim=-1).mean(dim=1)).sum(dim=-1).mean()
