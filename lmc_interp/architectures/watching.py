"""Whether anybody observes a module, and so would notice a shortcut."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformer_lens import hook_points


def watched(*modules: nn.Module) -> bool:
    """Whether a hook or a replaced `forward` would see a call of any of these modules.

    TransformerLens's `has_hooks` misses plain torch hooks, and nnsight registers no hook at all:
    it puts its own `forward` on the instance.
    """
    for module in modules:
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or ("forward" in module.__dict__ and not is_idle_nnsight(module, module.forward))
        ):
            return True
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


class HookPoint(hook_points.HookPoint):
    """TransformerLens's hook point, at next to no cost while nobody watches it.

    Args:
        axes: The name and size of each axis after batch and position, such as `neuron=256`. They
            can be left out for a vector of the residual stream, and under a name that the stock
            model has too.
    """

    def __init__(self, **axes: int) -> None:
        super().__init__()
        self.axes = axes

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x) if watched(self) else x


def is_idle_nnsight(module: nn.Module, forward: Any) -> bool:
    """nnsight's `forward` stays for good, and outside a trace only calls the module's own."""
    try:
        return forward.state.body is type(module).forward and forward.state.active()[0] is None
    except AttributeError:
        return False
