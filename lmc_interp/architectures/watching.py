"""Whether anybody observes a module, and so would notice a shortcut."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformer_lens.hook_points import HookPoint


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
            or ("forward" in module.__dict__ and not _is_idle_nnsight(module))
        ):
            return True
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


class Point(HookPoint):
    """A hook point that costs next to nothing while nobody watches it.

    Further arguments reach torch's hooks, to tell them more about the activation.
    """

    def __call__(self, x: Tensor, *context: Any) -> Tensor:
        return super().__call__(x, *context) if watched(self) else x

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        return super().forward(x)


def _is_idle_nnsight(module: nn.Module) -> bool:
    """nnsight's `forward` stays for good, and outside a trace only calls the module's own."""
    try:
        state = module.__dict__["forward"].state
        return state.body is type(module).forward and state.active()[0] is None
    except AttributeError:
        return False
