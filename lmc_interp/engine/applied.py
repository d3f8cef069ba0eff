"""Interventions that stay on a model for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lmc_interp.architectures.layout import Padded
from lmc_interp.architectures.transformer import Transformer
from lmc_interp.backends.native import Backend, Hook
from lmc_interp.backends.rows import Rows
from lmc_interp.data.queries import Queries
from lmc_interp.engine.hooks import acting, padded_slots, targets_of
from lmc_interp.engine.intervention import Cell, Intervention
from lmc_interp.engine.planner import run_donors


@contextmanager
def applied(model: Transformer, *interventions: Intervention) -> Iterator[Transformer]:
    """Make interventions act on every call of the model within the block.

    That includes TransformerLens's hook calls, nnsight traces and `run`, and gradients flow.
    Donors run once, on entry.
    """
    backend = Backend(model)
    cell = Cell.bind(backend, interventions)
    for action in cell.actions:
        if (donors := action.donors) is not None:
            action.place.check(donors, int(donors.lengths.min()))
    donated = run_donors(backend, [cell])
    current: dict[str, Hook] = {}

    def aim(_: nn.Module, inputs: tuple[Any, ...], layout: Padded) -> None:
        rows, slots = _rows_of(backend, cell, layout)
        work = [(a, targets_of(rows, a.place.positions(rows), slots)) for a in cell.actions]
        current.clear()
        current.update(acting(work, donated))

    def fire(name: str, *call: Any) -> Tensor | None:
        return current[name](*call) if name in current else None

    modules = dict.fromkeys(action.place.module for action in cell.actions)
    hooks: list[tuple[str, Hook]] = [(name, partial(fire, name)) for name in modules]
    # Weight changes alone leave the engine its shortcuts.
    with backend.substituted(cell.weights), backend.attached(hooks and [("arrange", aim), *hooks]):
        yield model


def _rows_of(backend: Backend, cell: Cell, layout: Padded) -> tuple[Rows, Tensor]:
    kg, is_token = backend.model.kg, layout.is_token
    lengths = is_token.sum(dim=1)
    width = int(lengths.max())
    on_the_left = is_token.byte().argsort(dim=1, stable=True)[:, -width:]
    if any("key" in action.place.axes for action in cell.actions) and not (
        width == is_token.shape[1] and is_token.byte().diff(dim=1).le(1).all()
    ):
        raise ValueError("To change attention scores or patterns, pad on the left and no further.")
    tokens = layout.tokens if kg is None else layout.tokens.where(is_token, kg.vocab.pad)
    if kg is None and not is_token.all():
        raise ValueError("Interventions on a model without a graph need queries without padding.")
    queries = Queries(tokens.gather(1, on_the_left), kg)
    cell.check(Queries(queries.tokens.cpu(), kg), int(lengths.min()))
    rows = Rows(queries, torch.arange(len(queries), device=backend.device))
    return rows, padded_slots(is_token, width)
