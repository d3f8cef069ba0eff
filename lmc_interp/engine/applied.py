"""Interventions that stay on a model for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.backends.base import Backend, Hook, Model
from lmc_interp.backends.choice import backend_of
from lmc_interp.backends.rows import Rows
from lmc_interp.engine.hooks import acting, padded_slots, targets_of
from lmc_interp.engine.intervention import Cell, Intervention
from lmc_interp.engine.planner import run_donors


@contextmanager
def applied(model: Model, *interventions: Intervention) -> Iterator[Model]:
    """Make interventions act on every call of the model within the block.

    That includes TransformerLens's hook calls, nnsight traces and `run`, and gradients flow.
    Donors run once, on entry.
    """
    backend = backend_of(model)
    cell = Cell.bind(backend, interventions)
    for action in cell.actions:
        if (donors := action.donors) is not None:
            action.place.check(donors, int(donors.lengths.min()))
    donated = run_donors(backend, [cell])
    current: dict[str, Hook] = {}

    def aim(tokens: Tensor, is_token: Tensor, continues: bool) -> None:
        if continues and any(action.needs_positions for action in cell.actions):
            raise ValueError(
                "A call that continues from cached keys has lost its positions, which this "
                "intervention needs. Generate with use_past_kv_cache=False."
            )
        rows, slots = _rows_of(backend, cell, tokens, is_token)
        work = [(a, targets_of(rows, a.place.positions(rows), slots)) for a in cell.actions]
        current.clear()
        current.update(acting(work, donated))

    def fire(name: str, *call: Any) -> Tensor | None:
        return current[name](*call) if name in current else None

    modules = dict.fromkeys(action.place.module for action in cell.actions)
    hooks: list[tuple[str, Hook]] = [(name, partial(fire, name)) for name in modules]
    with ExitStack() as stack:
        if cell.weights:
            stack.enter_context(backend.substituted(cell.weights))
        if hooks:  # Weight changes alone leave the engine its shortcuts.
            stack.enter_context(backend.following(aim, hooks))
        yield model


def _rows_of(
    backend: Backend, cell: Cell, tokens: Int[Tensor, "row pos"], is_token: Bool[Tensor, "row pos"]
) -> tuple[Rows, Int[Tensor, "row pos"]]:
    lengths = is_token.sum(dim=1)
    width = int(lengths.max())
    on_the_left = is_token.byte().argsort(dim=1, stable=True)[:, -width:]
    if any("key" in action.place.axes for action in cell.actions) and not (
        width == is_token.shape[1] and is_token.byte().diff(dim=1).le(1).all()
    ):
        raise ValueError("To change attention scores or patterns, pad on the left and no further.")
    pad = backend.vocabulary.pad
    if pad is None and not is_token.all():
        raise ValueError("Interventions on a model without a graph need queries without padding.")
    tokens = (tokens if pad is None else tokens.where(is_token, pad)).gather(1, on_the_left)
    queries = backend.vocabulary.like(tokens)
    cell.check(queries.like(tokens.cpu()), int(lengths.min()))
    rows = Rows(queries, torch.arange(len(queries), device=backend.device))
    return rows, padded_slots(is_token, width)
