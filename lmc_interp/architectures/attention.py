"""Causal multi-head attention, with TransformerLens's hook points and weight views."""

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import FactoredMatrix, TransformerBridgeConfig

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.layers import Linear, Residual
from lmc_interp.architectures.layout import Heads, Layout, Padded
from lmc_interp.architectures.watching import HookPoint, watched

PerHeadResidual = Float[Tensor, "batch pos head d_model"]


class Attention(nn.Module):
    """Attention that is fused unless somebody watches the scores or the pattern."""

    def __init__(self, config: Config, cfg: TransformerBridgeConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.hook_q_input = HookPoint()
        self.hook_k_input = HookPoint()
        self.hook_v_input = HookPoint()
        self.qkv = Linear(config.d_model, 3 * config.d_model, config.bias)
        self.hook_q = HookPoint()
        self.hook_k = HookPoint()
        self.hook_v = HookPoint()
        self.hook_attn_scores = HookPoint()
        self.hook_pattern = HookPoint()
        self.hook_z = HookPoint()
        self.hook_result = HookPoint()
        self.out = Linear(config.d_model, config.d_model, config.bias)

    def forward(self, x: Residual | tuple[PerHeadResidual, ...], layout: Layout) -> Residual:
        """Attend from one input, or from each head's own query, key and value inputs."""
        q, k, v = self._project(x)
        q, k, v = self.hook_q(q), self.hook_k(k), self.hook_v(v)
        if isinstance(layout, Padded) and watched(self.hook_attn_scores, self.hook_pattern):
            z = self._attend_in_view(q, k, v, layout)
        else:
            z = layout.attend(q, k, v)
        z = self.hook_z(z.clone() if watched(self.hook_z) else z)
        if not self.cfg.use_attn_result:
            return self.out(z.flatten(-2))
        result = einsum(z, self.W_O, "b p head d_head, head d_head d -> b p head d")
        return self.hook_result(result).sum(dim=2) + self.b_O

    def _project(self, x: Residual | tuple[PerHeadResidual, ...]) -> list[Heads]:
        if isinstance(x, tuple):
            return [
                einsum(inputs, weight, "b p head d, head d d_head -> b p head d_head") + bias
                for inputs, weight, bias in zip(x, self._weights, self._biases, strict=True)
            ]
        parts = self.qkv(x).unflatten(-1, (3, self.cfg.n_heads, -1)).unbind(dim=2)
        # Autograd forbids in-place writes to the outputs of `unbind`, and hooks may make them.
        copy = watched(self.hook_q, self.hook_k, self.hook_v)
        return [part.clone() if copy else part for part in parts]

    def _attend_in_view(self, q: Heads, k: Heads, v: Heads, layout: Padded) -> Heads:
        scores = einsum(q, k, "b q head d, b k head d -> b head q k") * q.shape[-1] ** -0.5
        scores = self.hook_attn_scores(scores.masked_fill(~layout.visible, -torch.inf))
        pattern = self.hook_pattern(scores.softmax(dim=-1))
        return einsum(pattern, v, "b head q k, b k head d -> b q head d")

    @property
    def _weights(self) -> Float[Tensor, "3 head d_model d_head"]:
        layout = "d (part head d_head) -> part head d d_head"
        return rearrange(self.qkv.weight, layout, part=3, head=self.cfg.n_heads)

    @property
    def _biases(self) -> Float[Tensor, "3 head d_head"]:
        return self.qkv.bias_or_zeros.view(3, self.cfg.n_heads, -1)

    @property
    def W_Q(self) -> Float[Tensor, "head d_model d_head"]:
        return self._weights[0]

    @property
    def W_K(self) -> Float[Tensor, "head d_model d_head"]:
        return self._weights[1]

    @property
    def W_V(self) -> Float[Tensor, "head d_model d_head"]:
        return self._weights[2]

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        return self.out.weight.unflatten(0, (self.cfg.n_heads, -1))

    @property
    def b_Q(self) -> Float[Tensor, "head d_head"]:
        return self._biases[0]

    @property
    def b_K(self) -> Float[Tensor, "head d_head"]:
        return self._biases[1]

    @property
    def b_V(self) -> Float[Tensor, "head d_head"]:
        return self._biases[2]

    @property
    def b_O(self) -> Float[Tensor, " d_model"]:
        return self.out.bias_or_zeros

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)
