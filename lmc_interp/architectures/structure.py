"""Whether a model's modules are still those that its config builds."""

from torch import nn


def structure(modules: list[nn.Module]) -> tuple[list[nn.Module], int]:
    """The modules, and how many distinct parameters they hold. A swap or an untying changes it."""
    return modules, len({id(p) for m in modules if m._parameters for p in m._parameters.values()})


def first_difference(model: nn.Module, rebuilt: nn.Module) -> str | None:
    """The first module whose class or config is not that of the rebuilt model, in words."""
    expected = {path: _signature(module) for path, module in rebuilt.named_modules()}
    for path, module in model.named_modules():
        if path and expected.get(path) != _signature(module):
            return f"its config does not describe the {type(module).__name__} at {path}"
    return None


def _signature(module: nn.Module) -> tuple[str, object]:
    return type(module).__qualname__, getattr(module, "config", None)
