"""How many queries fit one pass."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod

import torch

from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.engine.budget import budget_in_numbers
from lmc_interp.engine.donors import grouped_donations
from lmc_interp.engine.place import Place
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.running import usable_shortcuts, will_resume
from lmc_interp.engine.variant import PLAIN, Variant
from lmc_interp.sites import is_single

# Every pass computes the baseline again, so it should serve at least this many variants.
VARIANTS_PER_BASELINE = 48
MOST_RESUMED_VARIANTS = 512


@dataclass(frozen=True)
class PassSize:
    """What the passes of a call hold for each row.

    Attributes:
        variant: One that stands for all.
        n_continued: The most tokens that follow a query.
        n_scored: How many of those have their logits taken at once.
        keeps_layers: Whether every layer's activations are kept, for gradients.
        n_cached: How many of those run one at a time, with every layer's keys and values kept.
        n_kept: How many numbers are kept of a token's logits, if not all.
        resumes: Whether several variants share a baseline, and run a few rows at a time after it.
    """

    view: View
    variant: Variant
    record: Sequence[Place] = ()
    n_continued: int = 0
    n_scored: int = 0
    keeps_layers: bool = False
    n_cached: int = 0
    n_kept: int | None = None
    resumes: bool = False

    def resuming(self, queries: Queries) -> PassSize:
        """For passes with several variants, if those will resume."""
        places = [*self.record, *(action.place for action in self.variant.all_actions)]
        shortcuts, width = usable_shortcuts(self.view, self.variant), self._width(queries)
        return replace(self, resumes=will_resume(self.view, shortcuts, places, len(queries), width))

    def most_variants(self, queries: Queries) -> int:
        """How many variants a pass should hold."""
        if not self.resumes:
            capacity = self.most_rows(queries.tokens.shape[1])
            return min(capacity, max(VARIANTS_PER_BASELINE, capacity // len(queries)))
        width = self._width(queries)
        donated = (p for a in self.variant.actions if a.donation for p in a.donation.places)
        each = self._outcome(width) + sum(_selected(place, width) for place in donated)
        return max(1, min(MOST_RESUMED_VARIANTS, self._room // 2 // each))

    def most_rows(self, query_width: int, batch: Sequence[Variant] = ()) -> int:
        """How many rows of this many tokens fit the budget, if each runs in all these variants."""
        width, batch = query_width + self.n_continued, batch or [self.variant]
        running, held = self._running(width), self._held(width, batch)
        if self.resumes and len(batch) > 1:
            return max(1, self._room // 2 // max(running, held))
        return max(1, self._room // (len(batch) * running + held))

    def parts(
        self, queries: Queries, batch: Sequence[Variant], *, whole: bool, in_order: bool = False
    ) -> Iterator[tuple[Rows, int | None]]:
        """The rows of each pass that runs these variants, and its `most_rows`."""
        for rows in self._rows(queries, batch, whole, in_order):
            if self.resumes and len(batch) > 1:
                width = rows.width + self.n_continued
                left = self._room - len(rows) * self._held(width, batch)
                yield rows, max(len(rows), left // self._running(width))
            else:
                yield rows, None

    def _rows(
        self, queries: Queries, batch: Sequence[Variant], whole: bool, in_order: bool
    ) -> Iterator[Rows]:
        index, width = torch.arange(len(queries)), queries.tokens.shape[1]
        at_once = len(queries) if whole else self.most_rows(width, batch)
        pads = queries.shortest < width and not usable_shortcuts(self.view, batch[0]).shares_tokens
        if at_once >= len(queries) or in_order or not pads:
            yield from (Rows.of(queries, part) for part in index.chunk(ceil(len(index) / at_once)))
            return
        # Padding costs as much as tokens do, so queries run with others of their length.
        lengths, order = queries.lengths.sort(descending=True, stable=True)
        start = 0
        while start < len(order):
            end = start + self.most_rows(int(lengths[start]), batch)
            yield Rows.of(queries, order[start:end], trimmed=True)
            start = end

    @property
    def _room(self) -> int:
        """The allocator holds on to about as much again as is in use."""
        return budget_in_numbers(self.view) // 2

    def _width(self, queries: Queries) -> int:
        return queries.tokens.shape[1] + self.n_continued

    def _running(self, width: int) -> int:
        """The numbers that one row takes while it goes through the model."""
        description, actions = self.view.description, self.variant.all_actions
        shortcuts = usable_shortcuts(self.view, PLAIN)
        in_attention = 6 * description.d_model + 3 * description.n_heads * width
        # A changed activation is held with a copy, and with its old and its new values.
        in_hooks = 3 * max((_numbers(action.place, width) for action in actions), default=0)
        widest = max(description.widest, in_attention, in_hooks)
        in_layers = widest + 6 * description.d_model
        if self.keeps_layers:
            in_layers = (in_layers + in_attention) * description.n_layers
        elif not shortcuts.unembeds_answers:
            in_layers = max(widest, description.d_vocab) + 6 * description.d_model
        in_recording = max((_numbers(place, width) for place in self.record), default=0)
        logits = (1 + 2 * self.n_scored) * description.d_vocab
        cached = 2 * description.d_model * description.n_layers * width if self.n_cached else 0
        return (width - self.n_cached) * (in_layers + in_recording) + logits + cached

    def _held(self, width: int, batch: Sequence[Variant]) -> int:
        """The numbers that one row keeps until its pass ends."""
        description = self.view.description
        # A baseline keeps each layer's output, and its queries, keys and values.
        baseline = 4 * description.d_model * description.n_layers * width * (len(batch) > 1)
        return baseline + _donated(batch, width) + len(batch) * self._outcome(width)

    def _outcome(self, width: int) -> int:
        """What a row gives under one variant. Its recordings are copied once, to be joined."""
        answers = (1 + self.n_scored) * (self.n_kept or self.view.description.d_vocab)
        return answers + 2 * sum(_selected(place, width) for place in self.record)


def _numbers(place: Place, width: int) -> int:
    """How many one token has at the place's point."""
    return prod(size or width for size in place.axes.values())


def _selected(place: Place, width: int) -> int:
    """How many numbers it selects in one row."""
    pos = place.site.pos
    n_positions = 1 if is_single(pos) else len(pos) if isinstance(pos, tuple) else width
    return n_positions * prod(size or width for size in place.feature_shape)


def _donated(variants: Iterable[Variant], width: int) -> int:
    """What the donors of one row record, and theirs."""
    total = 0
    for by_variant in grouped_donations(variants).values():
        places = {place for own in by_variant.values() for each in own for place in each.places}
        total += len(by_variant) * sum(_selected(place, width) for place in places)
        total += _donated(by_variant, width)
    return total
