"""Muon on many matrices at once.

Torch's own takes no stack of experts, and spends longer on a small model's matrices, one at a
time, than the backward pass does.
"""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5


class StackedMuon(torch.optim.Optimizer):
    """Updates each matrix as `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")` does.

    A parameter is a matrix or a stack of them. Updates are orthogonalised in `dtype`, which in
    torch's is always bfloat16.
    """

    def __init__(
        self, params: Iterable[nn.Parameter], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        self.dtype = dtype
        by_shape: dict[torch.Size, list[nn.Parameter]] = {}
        for parameter in params:
            by_shape.setdefault(parameter.shape, []).append(parameter)
        groups = [{"params": alike} for alike in by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> Any:  # type: ignore[override]
        for group in self.param_groups:
            parameters, lr = group["params"], group["lr"]
            stack = torch.stack([self._looking_ahead(parameter) for parameter in parameters])
            updates = _orthogonalised(stack.flatten(end_dim=-3), self.dtype).view(stack.shape)
            for parameter, update in zip(parameters, updates, strict=True):
                parameter.mul_(1 - lr * group["weight_decay"])
                parameter.add_(update, alpha=-lr * 0.2 * max(stack.shape[-2:]) ** 0.5)

    def _looking_ahead(self, parameter: Tensor) -> Tensor:
        """Nesterov's momentum."""
        assert parameter.grad is not None
        if not self.state[parameter]:
            self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        momentum = self.state[parameter]["momentum_buffer"].lerp_(parameter.grad, 1 - MOMENTUM)
        return parameter.grad.lerp(momentum, MOMENTUM)


def _orthogonalised(
    stack: Float[Tensor, "n rows cols"], dtype: torch.dtype
) -> Float[Tensor, "n rows cols"]:
    linear, cubic, quintic = NEWTON_SCHULZ
    tall = stack.shape[1] > stack.shape[2]
    x = (stack / stack.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if tall else x @ x.mT
        factor = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        x = x.baddbmm(x, factor, beta=linear) if tall else x.baddbmm(factor, x, beta=linear)
    return x
