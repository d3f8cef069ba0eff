"""Muon for stacks of matrices. Torch's own takes only single ones, too slow for many experts."""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5


class StackedMuon(torch.optim.Optimizer):
    """Updates each matrix of a stack as `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")` does."""

    def __init__(self, params: Iterable[nn.Parameter], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        for group in self.param_groups:
            for stack in group["params"]:
                if not self.state[stack]:
                    self.state[stack]["momentum_buffer"] = torch.zeros_like(stack)
                momentum = self.state[stack]["momentum_buffer"].lerp_(stack.grad, 1 - MOMENTUM)
                update = _orthogonalised(stack.grad.lerp(momentum, MOMENTUM))
                stack.mul_(1 - group["lr"] * group["weight_decay"])
                stack.add_(update, alpha=-group["lr"] * 0.2 * max(stack.shape[1:]) ** 0.5)


def _orthogonalised(stack: Float[Tensor, "n rows cols"]) -> Float[Tensor, "n rows cols"]:
    if stack.shape[1] > stack.shape[2]:
        return _orthogonalised(stack.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ
    x = (stack / stack.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).bfloat16().contiguous()
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
