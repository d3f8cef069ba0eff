"""A pass as one call of the model's own `forward`, with each variant's rows after the last's."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.descriptions.attaching import READS, Hook
from lmc_interp.descriptions.calling import Stop, call
from lmc_interp.engine.blocks import blocks_around
from lmc_interp.engine.hooks import Recorded, acting, recording, targets_of
from lmc_interp.engine.passes import Outcome, Pass, Shortcuts


def run_call(job: Pass, shortcuts: Shortcuts) -> Outcome:
    """Every token of every variant goes through every layer."""
    rows, count = job.rows, len(job.variants)
    starts = torch.arange(count * len(rows), device=rows.index.device).view(count, -1, 1)
    offsets = starts * rows.width + columns_of(job)
    work = [
        (action, targets_of(rows, action.place.positions(rows), own))
        for variant, own in zip(job.variants, offsets, strict=True)
        for action in variant.all_actions
    ]
    recorded: Recorded = {}
    hooks = acting(work, job.donated) + [recording(p, rows, offsets, recorded) for p in job.record]
    if shortcuts.stops_early and not job.needs_logits:

        def stop_when_done(_: Tensor) -> None:
            if len(recorded) == len(job.record):
                raise Stop

        hooks += [Hook(point, stop_when_done, READS) for point in {p.point for p in job.record}]
    logits = answer_logits(job, starts.flatten() % len(rows), hooks, shortcuts)
    return None if logits is None else logits.unflatten(0, (count, -1)), recorded


def columns_of(job: Pass) -> Int[Tensor, "row pos"]:
    """Where each position of each query lies in the batch that the model is given."""
    rows = job.rows
    columns = torch.arange(rows.width, device=rows.index.device).expand(len(rows), -1)
    if job.view.description.padding == "right":
        return columns
    return (columns - rows.lengths[:, None]) % rows.width


def answer_logits(
    job: Pass, chosen: Int[Tensor, " n"], hooks: Sequence[Hook], shortcuts: Shortcuts
) -> Float[Tensor, "n d_vocab"] | None:
    """Call the model on these of the pass's rows, which may repeat. None if a hook stopped it."""
    view, rows, description = job.view, job.rows, job.view.description
    padded = (rows.by_position if description.padding == "right" else rows.queries.tokens)[chosen]
    is_token = padded != rows.queries.pad
    is_ragged = not is_token.all()
    if is_ragged:
        _require_padding(description.padding, hooks)
    tokens = padded.clamp(min=0)
    outer = [hook for block in blocks_around(view) for hook in block.hooks(tokens, is_token)]
    positions = rows.lengths + view.task.answer_positions(rows.queries)
    answers = columns_of(job).gather(1, positions[:, None])[chosen, 0]
    with ExitStack() as stack:
        if shortcuts.unembeds_answers and not any("unembed" in h.point.name for h in hooks):
            assert description.head is not None
            stack.enter_context(job.twin.wrapping(description.head, partial(_at_columns, answers)))
            answers = torch.zeros_like(answers)
        logits = call(
            job.twin, description, tokens, is_token if is_ragged else None, [*outer, *hooks]
        )
    return None if logits is None else logits[torch.arange(len(answers)), answers.to(logits.device)]


def _at_columns(columns: Int[Tensor, " row"], forward: Callable[..., Any], x: Tensor) -> Any:
    return forward(x[torch.arange(len(x)), columns.to(x.device), None])


def _require_padding(side: str | None, hooks: Sequence[Hook]) -> None:
    if side is None:
        raise ValueError(
            "Padding changes this model's answers, as it does in one that takes no attention_mask, "
            "so queries need equal lengths."
        )
    if side == "right" and any("key" in hook.point.axes for hook in hooks):
        raise ValueError(
            "At attention scores or patterns, this model needs queries of equal length."
        )
