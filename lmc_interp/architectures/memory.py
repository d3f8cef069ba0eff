"""The memory: a router, and expert MLPs that each run on their own tokens only."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.kernels import grouped_matmul
from lmc_interp.architectures.layers import LayerNorm, Linear, Residual, blank, gelu

ExpertIds = Int[Tensor, "batch pos k"]
ExpertWeights = Float[Tensor, "batch pos k"]


class SlotHookPoint(HookPoint):
    """A hook point on the top-k slots, whose torch hooks also learn which expert is in each."""

    def forward(self, x: Tensor, expert_ids: ExpertIds | None = None) -> Tensor:
        return super().forward(x)


class ExpertLinear(nn.Module):
    """One affine map per expert."""

    def __init__(self, n_experts: int, d_in: int, d_out: int) -> None:
        super().__init__()
        self.weight = blank(n_experts, d_in, d_out)
        self.bias = blank(n_experts, d_out)

    def forward(
        self, x: Float[Tensor, "batch pos #k d_in"], expert_ids: ExpertIds
    ) -> Float[Tensor, "batch pos k d_out"]:
        ids = expert_ids.flatten()
        order = ids.argsort(stable=True)
        rows = x.flatten(end_dim=-2)
        grouped = rows.index_select(0, order // (len(ids) // len(rows)))
        out = grouped_matmul(grouped, self.weight, ids.bincount(minlength=len(self.weight)))
        place = torch.empty_like(order).scatter_(0, order, torch.arange(len(ids), device=x.device))
        out = out.index_select(0, place) + self.bias.index_select(0, ids)
        return out.unflatten(0, expert_ids.shape)


class Values(ExpertLinear):
    """The experts' second layers, mixed by their routing weights."""

    def forward(  # type: ignore[override]
        self, hidden: Float[Tensor, "batch pos k hidden"], ids: ExpertIds, weights: ExpertWeights
    ) -> Residual:
        return (super().forward(hidden, ids) * weights[..., None]).sum(dim=2)


class Memory(nn.Module):
    """One read of the memory: Mem(LN(h)) in Eq. 2."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.hook_in = HookPoint()
        self.ln = LayerNorm(config.d_model)
        self.router = Linear(config.d_model, config.n_experts, bias=False)
        self.hook_router_logits = HookPoint()
        self.hook_expert_ids = HookPoint()
        self.hook_expert_weights = SlotHookPoint()
        self.keys = ExpertLinear(config.n_experts, config.d_model, config.d_expert)
        self.hook_hidden = SlotHookPoint()
        self.values = Values(config.n_experts, config.d_expert, config.d_model)
        self.hook_out = HookPoint()

    def forward(self, resid: Residual) -> Residual:
        x, logits, ids = self.route(resid)
        weights = self.hook_expert_weights(logits.gather(-1, ids).softmax(dim=-1), ids)
        hidden = self.hook_hidden(gelu(self.keys(x[:, :, None], ids), self.config), ids)
        return self.hook_out(self.values(hidden, ids, weights))

    def route(
        self, resid: Residual
    ) -> tuple[Residual, Float[Tensor, "batch pos expert"], ExpertIds]:
        """The normalised input, the router's logits and the chosen experts, best first."""
        # Without the copy, an in-place write by a hook would change the residual too.
        x = self.ln(self.hook_in(resid.clone()))
        with torch.autocast(x.device.type, enabled=False):
            logits = self.hook_router_logits(self.router(x))
        return x, logits, self.hook_expert_ids(_top_k(logits.detach(), self.config.top_k))


def _top_k(logits: Float[Tensor, "batch pos expert"], k: int) -> ExpertIds:
    # Unlike `topk`, `max` promises the lowest index of a tie, on every device.
    remaining = logits.clamp(min=torch.finfo(logits.dtype).min)
    chosen = []
    for _ in range(k):
        chosen.append(remaining.max(dim=-1, keepdim=True).indices)
        remaining.scatter_(-1, chosen[-1], -torch.inf)
    return torch.cat(chosen, dim=-1)
