"""How much memory a pass may take, and whether its batch may be cut to fit."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from math import ceil, inf, log2
from typing import Any

import torch

from lmc_interp.descriptions.view import View
from lmc_interp.devices import free_bytes

# glibc maps each block afresh, page fault by page fault, until it has once freed a larger one. The
# tensors of a pass grow layer by layer, so free the largest block that counts. It is never touched.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")

HOST_BYTES, MOST_CARD_BYTES = 256 * 2**20, 16 * 2**30

_budget_bytes: ContextVar[int | None] = ContextVar("memory budget", default=None)
_batches_are_ours = ContextVar("batches are ours", default=False)


def memory_budget(megabytes: float) -> AbstractContextManager[None]:
    """Within the block, size forward passes to about this much memory.

    The default is 256, and on a CUDA card a quarter to a half of its free memory, up to 16 GB.

    Returns:
        A context manager.
    """
    if not 0 < megabytes < inf:
        raise ValueError(f"The memory budget must be above 0 megabytes, not {megabytes}.")
    return _setting(_budget_bytes, ceil(megabytes * 2**20))


def budget_in_numbers(view: View) -> int:
    """How many of the model's numbers fit the budget."""
    return (_budget_bytes.get() or _default_bytes(view)) // view.dtype.itemsize


def _default_bytes(view: View) -> int:
    if view.device.type != "cuda":
        return HOST_BYTES
    if _default_bytes not in view.memo:
        # A power of two, so that a little more or less in use does not change how passes are cut.
        view.memo[_default_bytes] = min(
            MOST_CARD_BYTES, 2 ** int(log2(free_bytes(view.device) / 2))
        )
    return view.memo[_default_bytes]


def own_batches() -> AbstractContextManager[None]:
    """For batches that the user did not make: no hook can expect them whole, so they may be cut."""
    return _setting(_batches_are_ours, True)


def may_cut_batches() -> bool:
    """Whether this is within `own_batches`."""
    return _batches_are_ours.get()


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    previous = variable.set(value)
    try:
        yield
    finally:
        variable.reset(previous)
