"""The one test of whether anybody observes a module, and so would notice a shortcut."""

from torch import nn
from torch.nn.modules import module as torch_module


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
            or "forward" in module.__dict__
        ):
            return True
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
