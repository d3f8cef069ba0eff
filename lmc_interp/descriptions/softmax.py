"""Hooks on attention scores and patterns, in models that have no module for them.

Every family writes its attention differently, but each ends in one softmax or in torch's fused
attention. So while an attention module runs, we watch the torch functions that it calls.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

Change = Callable[[Tensor], Tensor]
# For some of the sides within a module, what changes them, in order.
Changes = Mapping[str, Sequence[Change]]
Heads = Float[Tensor, "batch head pos d_head"]


def with_softmax_hooked(
    changes: Changes, _: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Call a module's `forward`, with these changes to its "scores" and its "pattern"."""
    with _HookedSoftmax(changes.get("scores", ()), changes.get("pattern", ())):
        return forward(*args, **kwargs)


class _HookedSoftmax(TorchFunctionMode):
    def __init__(self, scores: Sequence[Change], pattern: Sequence[Change]) -> None:
        super().__init__()
        self.scores, self.pattern = scores, pattern

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            return self._attention(*args, **(kwargs or {}))
        if func in (F.softmax, torch.softmax, Tensor.softmax):
            return self._softmax(args[0], lambda x: func(x, *args[1:], **(kwargs or {})))
        return func(*args, **(kwargs or {}))

    def _softmax(self, x: Tensor, softmax: Change) -> Tensor:
        for change in (*self.scores, softmax, *self.pattern):
            x = change(x)
        return x

    def _attention(
        self,
        query: Heads,
        key: Heads,
        value: Heads,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Heads:
        """`scaled_dot_product_attention`, written out."""
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            attn_mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril()
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            # Not minus infinity: padding sees no token, and a softmax over nothing is NaN.
            scores = scores.masked_fill(~attn_mask, torch.finfo(scores.dtype).min)
        elif attn_mask is not None:
            scores = (scores + attn_mask).clamp(min=torch.finfo(scores.dtype).min)
        return F.dropout(self._softmax(scores, lambda x: x.softmax(dim=-1)), dropout_p) @ value
