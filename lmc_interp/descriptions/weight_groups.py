"""Which parameters a lesion's group covers."""

from collections.abc import Iterable

from torch import nn

from lmc_interp.descriptions.description import Weight
from lmc_interp.modules import is_norm, module_at


def weight_groups(
    root: nn.Module, parts: Iterable[tuple[str, str]]
) -> dict[str, tuple[Weight, ...]]:
    """The parameters under each (group, module path), each once and in that order.

    A seed's mask depends on the order. Norms belong to no group.
    """
    groups: dict[str, list[Weight]] = {}
    seen: set[int] = set()
    for group, path in parts:
        for inner, module in module_at(root, path).named_modules(prefix=path):
            for key, parameter in module._parameters.items():
                if parameter is None or is_norm(module) or id(parameter) in seen:
                    continue
                seen.add(id(parameter))
                weight = weight_of(root, f"{inner}.{key}")
                groups.setdefault(group, []).append(weight)
                if group in ("attention", "mlp"):
                    groups.setdefault("backbone", []).append(weight)
    return {group: tuple(weights) for group, weights in groups.items()}


def weight_of(root: nn.Module, name: str) -> Weight:
    """A parameter with its orientation. Only torch's `Linear` keeps its outputs first."""
    path, _, key = name.rpartition(".")
    return Weight(name, key == "weight" and isinstance(module_at(root, path), nn.Linear))
