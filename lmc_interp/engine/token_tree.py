"""The distinct token states of a pass, and which of them each position of each query is.

A pass stands for a grid of positions: [variant, query, position]. Most of them hold the same
residual. Queries share their prefixes, and until a variant has changed a token, or a token that it
attends to, that token is as it is in the baseline. So each position has two ids. It goes by its
baseline id until it *splits*, and by its variant's id from then on. Positions with one id are one
token, which is computed once.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.architectures.layout import Tree
from lmc_interp.devices import sent
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.variant import Variant

Grid = Int[Tensor, "variant row pos"]


class TokenTree:
    """The state of a pass between two stages. Only `state` and `layout` are on the device.

    Attributes:
        state: One row with the residual of each distinct token; at first, the token ids.
        offsets: Which of those each position is.
        layout: What each of those attends to.
        split: Which positions have left the baseline.
        needed: Which positions anything still depends on.
    """

    def __init__(
        self, rows: Rows, variants: Sequence[Variant], common: Variant, device: torch.device
    ) -> None:
        self._rows, self._position = rows, torch.arange(rows.all_width)
        self._baseline_ids, n_baseline = _prefix_ids(rows, _groups(rows, [common])[0])
        self._variant_ids, self._n_ids = _variant_ids(
            rows, variants, self._baseline_ids, n_baseline
        )
        shape = (len(variants), len(rows), rows.all_width)
        self.split = torch.zeros(shape, dtype=torch.bool)
        self.needed = self._position < rows.all_lengths[:, None]
        self.state = sent(rows.by_position.reshape(1, -1), device)
        self.offsets = torch.arange(self.state.shape[1]).view(shape[1:]).expand(shape)
        self.regroup()

    def split_at(
        self,
        variant: int,
        positions: Int[Tensor, "row column"],
        reached: Bool[Tensor, "row column"],
    ) -> None:
        """Mark those of a variant's positions that an action has reached."""
        hits = torch.zeros_like(self._baseline_ids).scatter_add_(1, positions, reached.long())
        self.split[variant] |= hits > 0

    def split_followers(self) -> None:
        """Mark the positions that attend to a split one: all that come after it."""
        self.split = self.split.cumsum(dim=2) > 0

    def need_only(
        self, scored: tuple[Tensor, Tensor], recorded: Sequence[Int[Tensor, "row column"]]
    ) -> None:
        """Mark all as done with, but for these rows and positions, and these tables of more."""
        self.needed = torch.zeros_like(self.needed)
        self.needed[scored] = True
        for positions in recorded:
            self.needed |= (positions[..., None] == self._position).any(dim=1)

    def regroup(self) -> None:
        """Make `state`, `offsets` and `layout` follow the marks.

        Each position now has the id that `split` gives it, and the new state needs one token for
        each id in use. All positions with one id still hold the same residual, so any of them can
        stand for it. We scatter the positions' own indices by id, and whichever lands last is the
        stand-in. Its old offset says which residual to copy; that is how a token that has just
        split starts as a copy of the baseline's. Numbering the ids in use gives the new offsets.
        Lastly, a token attends to the tokens at the earlier positions of its stand-in's query.

        Nothing is sorted, since ids are small and dense. One spare id collects what is not needed.
        """
        width, spare = self._rows.all_width, self._n_ids
        ids = self._variant_ids.where(self.split, self._baseline_ids).where(self.needed, spare)
        stand_in_of_id = ids.new_full((spare + 1,), -1)
        stand_in_of_id.scatter_(0, ids.flatten(), torch.arange(ids.numel()))
        is_in_use = stand_in_of_id >= 0
        is_in_use[spare] = False
        stand_ins = stand_in_of_id.masked_select(is_in_use)

        device = self.state.device
        self.state = self.state[0].index_select(0, sent(self.offsets.take(stand_ins), device))[None]
        self.offsets = (is_in_use.cumsum(dim=0) - 1).take(ids)

        positions = stand_ins % width
        own_query = self.offsets.view(-1, width).index_select(0, stand_ins // width)
        itself = torch.arange(len(stand_ins))[:, None]
        context = own_query.where(self._position < positions[:, None], itself)
        self.layout = Tree(sent(positions[None], device), sent(context, device))


def _groups(rows: Rows, variants: Sequence[Variant]) -> Int[Tensor, "variant row"]:
    """A number that queries share only if they are of one variant, and it changes them alike."""
    groups = torch.stack([variant.alike(rows) for variant in variants])
    if not any(variant.actions for variant in variants):
        return groups
    groups = groups * len(variants) + torch.arange(len(variants))[:, None]
    # The length matters because position -1 depends on it.
    return groups * (rows.width + 1) + rows.lengths


def _prefix_ids(rows: Rows, groups: Int[Tensor, " row"]) -> tuple[Int[Tensor, "row pos"], int]:
    """An id for each distinct prefix within each group of queries, and how many there are."""
    ids, count = [groups], 0
    for tokens in rows.by_position.T:
        distinct, level = (ids[-1] << 32 | tokens).unique(return_inverse=True)
        ids.append(level + count)
        count += len(distinct)
    return torch.stack(ids[1:], dim=1), count


def _variant_ids(
    rows: Rows, variants: Sequence[Variant], baseline: Int[Tensor, "row pos"], n_baseline: int
) -> tuple[Grid, int]:
    """The id that each position takes if it splits, and the number of all ids."""
    if not any(variant.actions for variant in variants):
        return baseline.expand(len(variants), -1, -1), n_baseline
    keys = _groups(rows, variants)[..., None] * n_baseline + baseline
    distinct, ids = keys.unique(return_inverse=True)
    return ids + n_baseline, n_baseline + len(distinct)
