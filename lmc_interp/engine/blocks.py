"""The `applied` blocks that are open, and what they add to a call of their model."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from lmc_interp.descriptions.attaching import Hook, next_rank
from lmc_interp.descriptions.view import View
from lmc_interp.engine.donation import Donated
from lmc_interp.engine.hooks import acting, padded_offsets, work_of
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.variant import Variant
from lmc_interp.modules import module_at


@dataclass(frozen=True, eq=False)
class AppliedBlock:
    """One `with applied(...)`.

    Attributes:
        rank: Its hooks follow those that were there when it was entered, and precede later ones.
    """

    view: View
    variant: Variant
    donated: Donated
    rank: int = field(default_factory=next_rank)
    thread: int = field(default_factory=threading.get_ident)

    def hooks(
        self,
        tokens: Int[Tensor, "row pos"],
        is_token: Bool[Tensor, "row pos"],
        continues: bool = False,
    ) -> list[Hook]:
        """Its hooks for one call, which may continue from cached keys and values."""
        actions = self.variant.actions
        if not actions:
            return []
        if continues and any(action.needs_positions for action in actions):
            raise ValueError(
                "A call that continues from cached keys has lost its positions, which this "
                "intervention needs. Use `li.generate`, or pass use_past_kv_cache=False "
                "(TransformerLens) or use_cache=False (Hugging Face)."
            )
        tokens, is_token = tokens.cpu(), is_token.cpu()
        lengths = is_token.sum(dim=1)
        width = int(lengths.max())
        if any("key" in action.place.axes for action in actions) and not (
            width == is_token.shape[1] and is_token.byte().diff(dim=1).le(1).all()
        ):
            raise ValueError(
                "To change attention scores or patterns, pad on the left and no further."
            )
        vocabulary = self.view.task.vocabulary
        on_the_left = is_token.byte().argsort(dim=1, stable=True)[:, -width:]
        queries = vocabulary.like(tokens.where(is_token, vocabulary.pad).gather(1, on_the_left))
        rows = Rows.of(queries, torch.arange(len(queries)))
        return self.hooks_on(rows, padded_offsets(is_token, width))

    def hooks_on(self, rows: Rows, offsets: Int[Tensor, "row pos"]) -> list[Hook]:
        """Its hooks for a call of the library's own, which knows where the queries end."""
        self.variant.check(rows.source)
        return acting(work_of(self.variant.actions, rows, offsets), self.donated, self.rank)


# The blocks of all threads, oldest first, each with the modules through which its model is called.
OPEN: dict[AppliedBlock, Sequence[nn.Module]] = {}


def entrances_of(view: View) -> list[nn.Module]:
    """The modules that users call with tokens, the outermost first."""
    return [module_at(view.root, path) for path in view.description.entrances]


def blocks_on(entrance: nn.Module) -> list[AppliedBlock]:
    """This thread's open blocks on the model that is called through this module."""
    thread = threading.get_ident()
    return [b for b, ways in OPEN.copy().items() if b.thread == thread and entrance in ways]


def blocks_around(view: View) -> list[AppliedBlock]:
    """This thread's open blocks on a model."""
    return blocks_on(entrances_of(view)[0]) if OPEN else []
