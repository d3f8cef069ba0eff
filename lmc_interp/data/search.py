"""Finding many keys among many values at once."""

import torch
from jaxtyping import Bool, Int
from torch import Tensor


def matching(
    keys: Int[Tensor, " key"], values: Int[Tensor, " value"]
) -> tuple[Int[Tensor, " match"], Int[Tensor, " match"]]:
    """The indices of every key and value that are equal, in the order of the keys."""
    keys = keys.contiguous()
    ordered, order = values.sort(stable=True)
    starts = torch.searchsorted(ordered, keys)
    counts = torch.searchsorted(ordered, keys, right=True) - starts
    key = torch.repeat_interleave(counts)
    return key, order[torch.arange(len(key)) + (starts - counts.cumsum(0) + counts)[key]]


def position_in(ordered: Int[Tensor, " n"], keys: Int[Tensor, "*b"]) -> Int[Tensor, "*b"]:
    """Where each key first stands among sorted values, or -1."""
    if not len(ordered):
        return torch.full_like(keys, -1)
    rows = torch.searchsorted(ordered, keys.contiguous()).clamp(max=len(ordered) - 1)
    return rows.where(ordered[rows] == keys, -1)


def first_where(mask: Bool[Tensor, " n"]) -> int | None:
    """The index of the first true entry, for an error to name; None if there is none."""
    return int(mask.nonzero()[0]) if mask.any() else None
