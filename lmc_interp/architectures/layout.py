"""How the tokens of a batch are arranged: their positions, and what each attends to."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

Heads = Float[Tensor, "batch pos head d_head"]


@dataclass(frozen=True, eq=False)
class Padded:
    """One query per row. Padding may be on either side; no token attends to it."""

    tokens: Int[Tensor, "batch pos"]
    is_token: Bool[Tensor, "batch pos"]
    positions: Int[Tensor, "batch pos"]
    visible: Bool[Tensor, "#batch 1 pos pos"]
    has_padding: bool

    def attend(self, q: Heads, k: Heads, v: Heads) -> Heads:
        """Fused attention."""
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        mask = self.visible if self.has_padding else None
        z = F.scaled_dot_product_attention(q, k, v, mask, is_causal=not self.has_padding)
        return z.transpose(1, 2)


class Arrange(nn.Module):
    """Lays out a batch. It is a module so that a hook can learn the layout of every call."""

    def forward(
        self, tokens: Int[Tensor, "batch pos"], is_token: Bool[Tensor, "batch pos"]
    ) -> Padded:
        index = torch.arange(tokens.shape[1], device=tokens.device)
        # Padding attends to itself, since a softmax over nothing is NaN.
        visible = (index[:, None] > index) & is_token[:, None, None] | (index[:, None] == index)
        positions = (is_token.cumsum(dim=1) - 1).clamp(min=0)
        return Padded(tokens, is_token, positions, visible, has_padding=not is_token.all())


class Tree:
    """Many queries in a single row, which holds a prefix that they share only once.

    Attributes:
        context: `context[t, p]` is the token at position `p` of token `t`'s query. Past `t`'s own
            position it is `t` itself.
    """

    def __init__(
        self, positions: Int[Tensor, "1 token"], context: Int[Tensor, "token key"]
    ) -> None:
        self.positions, self.context = positions, context
        # A token's keys are itself, then one for each position that may come before it.
        self._earlier = context.T.contiguous().unbind()[:-1]
        unseen = torch.arange(context.shape[1], device=context.device)[:, None] > positions
        self._mask = torch.where(unseen, -torch.inf, 0.0)[..., None]

    def attend(self, q: Heads, k: Heads, v: Heads) -> Heads:
        """Attention of each token to itself and the tokens that precede it in its own query."""
        # Elementwise work on short axes is several times slower in half precision.
        precise = torch.promote_types(q.dtype, torch.float32)
        queries, keys, values = (x.squeeze(0).to(precise) for x in (q, k, v))
        # A key at a time: nothing larger than the input is made, and a token's own needs no copy.
        scores = torch.stack(
            [(queries * keys).sum(dim=-1)]
            + [(queries * keys.index_select(0, tokens)).sum(dim=-1) for tokens in self._earlier]
        )
        own, *others = self._mask.add(scores, alpha=q.shape[-1] ** -0.5).softmax(dim=0)[..., None]
        z = own * values
        for weight, tokens in zip(others, self._earlier, strict=True):
            z = z.addcmul(weight, values.index_select(0, tokens))
        return z[None].to(q.dtype)


Layout = Padded | Tree
