"""Checks of the forward pass's shape annotations, on every call in this folder's tests.

jaxtyping 0.3.11 has an import hook for this, which does not run on Python 3.15.
"""

from functools import cache
from inspect import isclass, isfunction

import pytest
from beartype import beartype
from jaxtyping import jaxtyped

from lmc_interp.architectures import attention, block, experts, layers, layout


@pytest.fixture(autouse=True)
def checked_shapes(monkeypatch):
    for owner, name, checked in _checked_functions():
        monkeypatch.setattr(owner, name, checked)


@cache
def _checked_functions():
    found = []
    for module in (attention, block, experts, layers, layout):
        classes = [c for c in vars(module).values() if isclass(c)]
        for owner in (module, *(c for c in classes if c.__module__ == module.__name__)):
            for name, member in list(vars(owner).items()):
                is_own = isfunction(member) and member.__code__.co_filename == module.__file__
                if is_own and not name.startswith("__"):
                    found.append((owner, name, jaxtyped(typechecker=beartype)(member)))
    return found
