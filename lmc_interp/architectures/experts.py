"""The paper's memory: a router, and expert MLPs that each run on their own tokens only."""

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.kernels import grouped_matmul
from lmc_interp.architectures.layers import LayerNorm, Linear, Residual, blank, gelu
from lmc_interp.architectures.parts import Memory
from lmc_interp.architectures.watching import HookPoint

ExpertIds = Int[Tensor, "batch pos k"]
ExpertWeights = Float[Tensor, "batch pos k"]


class Grouping:
    """The top-k slots of all tokens, sorted by expert."""

    def __init__(self, ids: ExpertIds, n_experts: int) -> None:
        self.shape = ids.shape
        self.experts, self.order = ids.flatten().sort(stable=True)
        # Unlike `bincount`, this does not make the host wait for a GPU.
        each = torch.arange(n_experts, device=ids.device)
        self.ends = torch.searchsorted(self.experts, each, right=True, out_int32=True)
        ranks = torch.arange(len(self.order), device=ids.device)
        self.ranks = torch.empty_like(ranks).scatter_(0, self.order, ranks)


class ExpertLinear(nn.Module):
    """One affine map per expert."""

    def __init__(self, n_experts: int, d_in: int, d_out: int) -> None:
        super().__init__()
        self.weight = blank(n_experts, d_in, d_out)
        self.bias = blank(n_experts, d_out)

    def forward(
        self, x: Float[Tensor, "batch pos #k d_in"], grouping: Grouping
    ) -> Float[Tensor, "batch pos k d_out"]:
        slots_per_row = grouping.shape[2] // x.shape[2]
        rows = grouping.order // slots_per_row if slots_per_row > 1 else grouping.order
        out = grouped_matmul(x.flatten(end_dim=2).index_select(0, rows), self.weight, grouping.ends)
        out += self.bias.index_select(0, grouping.experts)
        return out.index_select(0, grouping.ranks).unflatten(0, grouping.shape)


class Values(ExpertLinear):
    """The experts' second layers, mixed by their routing weights."""

    def forward(  # type: ignore[override]
        self,
        hidden: Float[Tensor, "batch pos k hidden"],
        ids: ExpertIds,
        weights: ExpertWeights,
        *,
        grouping: Grouping,
    ) -> Residual:
        outputs, gates = super().forward(hidden, grouping).unbind(2), weights[..., None].unbind(2)
        mixed = outputs[0] * gates[0]
        for output, gate in zip(outputs[1:], gates[1:], strict=True):
            mixed = mixed.addcmul(output, gate)
        return mixed


class Experts(Memory):
    """One read of the memory: Mem(LN(h)) in Eq. 2."""

    value_matrix = "values.weight"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.ln = LayerNorm(config.d_model)
        self.router = Linear(config.d_model, config.n_experts, bias=False)
        self.hook_router_logits = HookPoint()
        self.hook_expert_ids = HookPoint()
        self.hook_expert_weights = HookPoint()
        self.keys = ExpertLinear(config.n_experts, config.d_model, config.d_expert)
        self.hook_hidden = HookPoint()
        self.values = Values(config.n_experts, config.d_expert, config.d_model)

    def read(self, resid: Residual) -> Residual:
        x, logits, ids = self.route(resid)
        grouping = Grouping(ids, self.config.n_experts)
        weights = self.hook_expert_weights(_softmax(logits.gather(-1, ids)))
        hidden = self.hook_hidden(gelu(self.keys(x[:, :, None], grouping), self.config))
        return self.values(hidden, ids, weights, grouping=grouping)

    def route(
        self, resid: Residual
    ) -> tuple[Residual, Float[Tensor, "batch pos expert"], ExpertIds]:
        """The normalised input, the router's logits and the chosen experts, best first."""
        x = self.ln(resid)
        with torch.autocast(x.device.type, enabled=False):
            logits = self.hook_router_logits(self.router(x))
        return x, logits, self.hook_expert_ids(_top_k(logits.detach(), self.config.top_k))


def _softmax(logits: ExpertWeights) -> ExpertWeights:
    # Over so short a last axis, torch's softmax is slow; over the first it is vectorised.
    return logits.movedim(-1, 0).softmax(dim=0).movedim(0, -1).contiguous()


def _top_k(logits: Float[Tensor, "batch pos expert"], k: int) -> ExpertIds:
    # Unlike `topk`, `max` promises the lowest index of a tie, on every device.
    remaining = logits.clamp(min=torch.finfo(logits.dtype).min)
    chosen = []
    for _ in range(k):
        chosen.append(remaining.max(dim=-1, keepdim=True).indices)
        remaining.scatter_(-1, chosen[-1], -torch.inf)
    return torch.cat(chosen, dim=-1)
