"""A pass as one call of the model's own `forward`, with each variant's rows after the last's."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.descriptions.attaching import READS, Hook
from lmc_interp.descriptions.calling import Stop, call, running_layers
from lmc_interp.devices import sent
from lmc_interp.engine.blocks import blocks_around
from lmc_interp.engine.hooks import Offsets, Recorded, acting, recording, shared_work, work_of
from lmc_interp.engine.passes import Outcome, Pass, Shortcuts
from lmc_interp.engine.place import Place
from lmc_interp.engine.tokenwise import on_some_tokens, run_wrapped


def run_call(job: Pass, shortcuts: Shortcuts) -> Outcome:
    """Every variant goes through every layer."""
    rows, count = job.rows, len(job.variants)
    batch_rows = torch.arange(count * len(rows))
    offsets, chosen = offsets_of(job, batch_rows.view(count, -1)), batch_rows % len(rows)
    work = shared_work(job.common.actions, rows, chosen, offsets.flatten(end_dim=1))
    for variant, own in zip(job.variants, offsets, strict=True):
        work += work_of(variant.actions, rows, own)
    recorded: Recorded = {}
    hooks = acting(work, job.donated) + recorders(job, job.record, offsets, recorded, shortcuts)
    with ExitStack() as stack:
        if shortcuts.resumes:
            stack.enter_context(_skipping_unread_tokens(job, chosen, hooks))
        answers = answers_of_call(job, chosen, hooks, shortcuts)
    return None if answers is None else answers.unflatten(0, (count, -1)), recorded


def columns_of(job: Pass) -> Int[Tensor, "row pos"]:
    """Where each position of each row lies in the batch, counted with the cached columns."""
    rows = job.rows
    if job.view.description.padding == "right":
        return torch.arange(rows.all_width).expand(len(rows), -1)
    return rows.columns


def offsets_of(
    job: Pass, batch_rows: Int[Tensor, "*variant row"], chosen: Tensor | slice = slice(None)
) -> Offsets:
    """The offsets, if the chosen rows lie at these rows of the batch. Cached tokens have none."""
    columns = columns_of(job)[chosen] - job.rows.n_cached
    offsets = batch_rows[..., None] * (job.rows.all_width - job.rows.n_cached) + columns
    return offsets.where(columns >= 0, -1) if job.rows.n_cached else offsets


def recorders(
    job: Pass, places: Sequence[Place], offsets: Offsets, into: Recorded, shortcuts: Shortcuts
) -> list[Hook]:
    """Hooks that record some places, and that end the call then if it needs no logits."""
    hooks = [recording(place, job.rows, offsets, into) for place in places]
    if job.needs_logits or not shortcuts.stops_early:
        return hooks

    def stop_when_done(_: Tensor) -> None:
        if len(into) == len(places):
            raise Stop

    return hooks + [Hook(point, stop_when_done, READS) for point in {p.point for p in places}]


def answers_of_call(
    job: Pass, chosen: Int[Tensor, " n"], hooks: Sequence[Hook], shortcuts: Shortcuts
) -> Float[Tensor, "entry width"] | None:
    """Call the model on these of the pass's rows, which may repeat. None if a hook stopped it."""
    view, rows, description = job.view, job.rows, job.view.description
    tokens, is_token = (each[chosen] for each in _batch(job))
    is_ragged = not is_token.all()
    if is_ragged:
        _require_padding(description.padding, hooks)
    outer = [
        hook
        for block in blocks_around(view)
        if block.variant.actions  # Then every pass is one variant on all its rows.
        for hook in block.hooks_on(rows, offsets_of(job, chosen[None])[0])
    ]
    scored = scored_tokens(job, chosen)
    digest = None if job.digest is None else job.digest[rows.scored_in(chosen)[1]]
    hooks = [*outer, *hooks]
    picks_early = shortcuts.unembeds_answers and not any("unembed" in h.point.name for h in hooks)
    narrows = picks_early and shortcuts.narrows_head and digest is not None and digest.is_narrow
    with ExitStack() as stack:
        if narrows and digest is not None:
            stack.enter_context(digest.narrowing(job.twin, description))
        if picks_early:
            assert description.head is not None
            stack.enter_context(job.twin.wrapping(description.head, partial(_only_at, scored)))
        mask = sent(is_token, view.device) if is_ragged or rows.n_cached else None
        fresh = sent(tokens[:, rows.n_cached :], view.device)
        logits = call(job.twin, description, fresh, mask, hooks, job.cache)
    if logits is None:
        return None
    logits = logits[:, 0] if picks_early else logits[tuple(sent(i, logits.device) for i in scored)]
    if digest is None:
        return logits
    return digest.of_own_tokens(logits) if narrows else digest.of(logits)


def scored_tokens(job: Pass, chosen: Int[Tensor, " n"]) -> tuple[Tensor, Tensor]:
    """The row and the column of each token whose logits are wanted, in a batch of these rows."""
    rows = job.rows
    batch_row, entry = rows.scored_in(chosen)
    own, step = (each[entry] for each in rows.scored)
    positions = (rows.lengths + job.view.task.answer_positions(rows.queries))[own] + step
    return batch_row, columns_of(job)[own, positions] - rows.n_cached


def is_scored(job: Pass, chosen: Int[Tensor, " n"]) -> Bool[Tensor, "n column"]:
    """`scored_tokens` as a mask."""
    mask = torch.zeros(len(chosen), job.rows.all_width - job.rows.n_cached, dtype=torch.bool)
    return mask.index_put_(scored_tokens(job, chosen), torch.tensor(True))


def _skipping_unread_tokens(
    job: Pass, chosen: Int[Tensor, " n"], hooks: Sequence[Hook]
) -> AbstractContextManager[None]:
    """Nothing reads what padding gains in a layer, or in the last, what unscored tokens do."""
    description, hooked = job.view.description, [hook.point for hook in hooks]
    rows = job.rows
    padded = rows.by_position if description.padding == "right" else rows.all_tokens
    is_token = (padded != rows.queries.pad)[chosen, rows.n_cached :]
    last = None if job.record or description.has_coda else description.n_layers - 1
    is_ragged = not is_token.all()

    def run_layer(layer: int, run: Callable[[], Any]) -> Any:
        if layer != last and not is_ragged:
            return run()
        wanted = is_scored(job, chosen) if layer == last else is_token
        wrapper = partial(on_some_tokens, wanted, None)
        wrappers = dict.fromkeys(description.layers[layer].tokenwise, wrapper)
        return run_wrapped(job, layer, run, wrappers, hooked)

    return running_layers(job.twin, description, run_layer)


def _batch(job: Pass) -> tuple[Int[Tensor, "row column"], Bool[Tensor, "row column"]]:
    """The tokens and their mask."""
    rows = job.rows
    padded = rows.by_position if job.view.description.padding == "right" else rows.all_tokens
    is_token = padded != rows.queries.pad
    if job.view.description.padding != "right":
        is_token[:, rows.width :] = True  # No token sees what follows it, so that needs no mask.
    return padded.clamp(min=0), is_token


def _only_at(tokens: tuple[Tensor, Tensor], forward: Callable[..., Any], x: Tensor) -> Any:
    return forward(x[sent(tokens[0], x.device), sent(tokens[1], x.device), None])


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
