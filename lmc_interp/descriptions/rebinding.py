"""Pointing a copied module's references at the other copies.

A module reaches its children through `_modules`, but that is not the only way. A bridge keeps
aliases in plain attributes and its model inside a driver object. Accelerate, nnsight and some of
TransformerLens's adapters replace `forward` with a partial, a weak reference or a closure that
holds the module. A copy that kept those would quietly run the original, without our hooks and
with the old weights. So each is followed, and rebuilt only if it leads to something copied.
"""

import copy
import weakref
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_PLAIN = frozenset([type(None), bool, int, float, str])


class Rebinder:
    """Gives a value with each reference to a copied module or tensor replaced by the copy.

    Args:
        copies: The copy of each original, by the original's id.
    """

    def __init__(self, copies: dict[int, Any]) -> None:
        self._copies = copies
        # Each entry keeps its original alive, so that no id is used twice.
        self._seen: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, nn.Module | Tensor):
            return self._copies.get(id(value), value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, value  # What a reference to itself gets.
            self._seen[id(value)] = value, self._rebuilt(value)
        return self._seen[id(value)][1]

    def _rebuilt(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            items = self._all(value)
            return value if items is None else type(value)(items)
        if type(value) in (dict, OrderedDict):
            items = self._all(value.values())
            return value if items is None else type(value)(zip(value, items, strict=True))
        if isinstance(value, MethodType):
            parts = self._all((value.__func__, value.__self__))
            return value if parts is None else MethodType(*parts)
        if isinstance(value, weakref.ref):
            target = self._all([value()])
            return value if target is None else weakref.ref(target[0])
        if isinstance(value, partial):
            return self._partial(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        return value if isinstance(value, type | ModuleType) else self._holder(value)

    def _all(self, values: Any) -> list[Any] | None:
        """The values rebound, or None if that changes none of them."""
        before = list(values)
        after = [self(value) for value in before]
        return None if all(a is b for a, b in zip(after, before, strict=True)) else after

    def _partial(self, value: partial[Any]) -> partial[Any]:
        parts = self._all((value.func, value.args, value.keywords))
        if parts is None:
            return value
        rebuilt = partial(parts[0], *parts[1], **parts[2])
        vars(rebuilt).update(vars(value))
        return rebuilt

    def _function(self, value: FunctionType) -> FunctionType:
        before = (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
        after: tuple[Any, ...] = (*map(self._cell, before[:-2]), *map(self, before[-2:]))
        if all(a is b for a, b in zip(after, before, strict=True)):
            return value
        *cells, defaults, keyword_defaults = after
        rebuilt = FunctionType(value.__code__, value.__globals__, None, defaults, tuple(cells))
        rebuilt.__kwdefaults__ = keyword_defaults
        vars(rebuilt).update(vars(value))
        return rebuilt

    def _cell(self, cell: Any) -> CellType:
        """The same cell where possible, so that a closure's own counters stay shared."""
        with suppress(ValueError):  # It is empty.
            if (content := self(cell.cell_contents)) is not cell.cell_contents:
                return CellType(content)
        return cell

    def _holder(self, value: Any) -> Any:
        """Any other object is copied only if it holds a module directly."""
        held = {
            name: self(item)
            for name, item in getattr(value, "__dict__", {}).items()
            if isinstance(item, nn.Module | weakref.ref)
        }
        if all(item is vars(value)[name] for name, item in held.items()):
            return value
        rebuilt = copy.copy(value)
        vars(rebuilt).update(held)
        return rebuilt
