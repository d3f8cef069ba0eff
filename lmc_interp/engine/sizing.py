"""How many queries fit one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil, prod

import torch

from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.engine.budget import budget_in_numbers
from lmc_interp.engine.place import Place
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.running import usable_shortcuts
from lmc_interp.engine.variant import Variant
from lmc_interp.sites import is_single


@dataclass(frozen=True)
class PassSize:
    """What the passes of a call hold for each row.

    Attributes:
        variant: One that stands for all.
        n_continued: The most tokens that follow a query.
        n_scored: How many of those have their logits taken at once.
        keeps_layers: Whether every layer's activations are kept, for gradients.
        n_cached: How many of those run one at a time, with every layer's keys and values kept.
    """

    view: View
    variant: Variant
    record: Sequence[Place] = ()
    n_continued: int = 0
    n_scored: int = 0
    keeps_layers: bool = False
    n_cached: int = 0

    def most_rows(self, query_width: int, n_variants: int = 1) -> int:
        """How many rows of this many tokens fit the budget, if each runs in so many variants."""
        description, width = self.view.description, query_width + self.n_continued
        actions = self.variant.all_actions

        def numbers(place: Place) -> int:
            return prod(size or width for size in place.axes.values())

        def selected(place: Place) -> int:
            pos = place.site.pos
            n_positions = 1 if is_single(pos) else len(pos) if isinstance(pos, tuple) else width
            return n_positions * prod(size or width for size in place.feature_shape)

        in_attention = 6 * description.d_model + 3 * description.n_heads * width
        # A changed activation is held with a copy, and with its old and its new values.
        in_hooks = 3 * max((numbers(action.place) for action in actions), default=0)
        unembeds_all = not usable_shortcuts(self.view, Variant()).unembeds_answers
        widest = max(description.widest, in_attention, in_hooks)
        in_layers = widest + 6 * description.d_model
        if self.keeps_layers:
            in_layers = (in_layers + in_attention) * description.n_layers
        elif unembeds_all:
            in_layers = max(widest, description.d_vocab) + 6 * description.d_model
        per_token = in_layers + sum(map(numbers, self.record))
        per_row = (width - self.n_cached) * per_token + (
            1 + 2 * self.n_scored
        ) * description.d_vocab
        per_row += 2 * description.d_model * description.n_layers * width if self.n_cached else 0
        donated = sum(map(selected, _donated_places(self.variant)))
        # A baseline keeps each layer's output, and its queries, keys and values.
        baseline = 4 * description.d_model * description.n_layers * width * (n_variants > 1)
        # The allocator holds on to about as much again as is in use.
        in_use = n_variants * per_row + donated + baseline
        return max(1, budget_in_numbers(self.view) // (2 * in_use))

    def parts(
        self, queries: Queries, batch: Sequence[Variant], *, whole: bool, in_order: bool = False
    ) -> Iterator[Rows]:
        """The rows of each pass that runs these variants."""
        index, width = torch.arange(len(queries), device=self.view.device), queries.tokens.shape[1]
        at_once = len(queries) if whole else self.most_rows(width, len(batch))
        pads = queries.shortest < width and not usable_shortcuts(self.view, batch[0]).shares_tokens
        if at_once >= len(queries) or in_order or not pads:
            yield from (Rows.of(queries, part) for part in index.chunk(ceil(len(index) / at_once)))
            return
        # Padding costs as much as tokens do, so queries run with others of their length.
        lengths, order = queries.lengths.sort(descending=True, stable=True)
        start = 0
        while start < len(order):
            end = start + self.most_rows(int(lengths[start]), len(batch))
            yield Rows.of(queries, order[start:end].to(index), trimmed=True)
            start = end


def _donated_places(variant: Variant) -> set[Place]:
    """Those that its donors record, and theirs."""
    donations = [a.donation for a in variant.all_actions if a.donation is not None]
    nested = (_donated_places(each) for each in {donation.variant for donation in donations})
    return {place for donation in donations for place in donation.places}.union(*nested)
