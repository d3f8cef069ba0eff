"""Looking through a tree of torch modules."""

from typing import Any

import torch
from torch import nn


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Every module once, in a fraction of the time of `modules()`, which builds their names."""
    found: dict[Any, None] = {}
    level: list[Any] = [root]
    while level:
        found |= dict.fromkeys(level)
        level = [
            m
            for parent in level
            for m in parent._modules.values()
            if m not in found and m is not None
        ]
    return list(found)


def module_at(root: nn.Module, path: str) -> nn.Module:
    """`get_submodule`, which a TransformerBridge's `__getattr__` cannot lead astray."""
    module: Any = root
    for name in path.split(".") if path else ():
        module = module._modules[name]
    return module


def weight_at(root: nn.Module, name: str) -> nn.Parameter:
    """The parameter of that full name."""
    path, _, key = name.rpartition(".")
    weight = module_at(root, path)._parameters[key]
    assert weight is not None
    return weight


def is_norm(module: nn.Module) -> bool:
    """Whether it is a layer norm or the like. Families each define a class of their own."""
    return "Norm" in type(module).__name__


def home_device(root: nn.Module) -> torch.device:
    """Where tokens are sent, and where the library looks at the activations of a split model."""
    return next(weight.device for weight in root.parameters() if not weight.is_meta)
