"""Whether a user's own code is attached to a model, and so would notice a shortcut."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn
from transformer_lens.hook_points import HookPoint

from lmc_interp.architectures.watching import is_idle_nnsight, watched

HOOK_DICTS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Where `applied` keeps the `forward` that a module had before, or None.
EARLIER_FORWARD = "_lmc_interp_earlier_forward"

_LIBRARIES = ("transformer_lens.", "transformers.", "lmc_interp.")
# TransformerLens's caching and patching hooks are the user's too. Only these are wiring.
_BRIDGE_WIRING = ("transformer_lens.model_bridge.component_setup",)


def is_observed(modules: Sequence[nn.Module]) -> bool:
    """Whether any of these has more than the hooks that its own library works by."""
    if not watched(*modules):
        return False
    return watched() or any(_is_observed(module) for module in modules if watched(module))


def is_foreign(module: nn.Module, key: int, hook: Any) -> bool:
    """Whether one of a module's torch hooks is a user's."""
    if not isinstance(module, HookPoint):
        return not _origin(hook).startswith(_LIBRARIES)
    added = (handle.user_hook for handle in module.fwd_hooks if handle.hook.id == key)
    return not _origin(next(added, hook)).startswith(_BRIDGE_WIRING)


def _is_observed(module: nn.Module) -> bool:
    hooks = (item for name in HOOK_DICTS for item in list(vars(module)[name].items()))
    forwards = (vars(module).get(name) for name in ("forward", EARLIER_FORWARD))
    return any(is_foreign(module, key, hook) for key, hook in hooks) or any(
        not _origin(forward).startswith(_LIBRARIES) and not is_idle_nnsight(module, forward)
        for forward in forwards
        if forward is not None
    )


def _origin(function: Any) -> str:
    """The Python module that defines a function. `__module__` would believe `functools.wraps`."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__globals__", {}).get("__name__", "")
