"""Cuts a call into passes that fit the memory budget, and picks how each is run."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from math import ceil, inf
from typing import Any

import torch
from tqdm.auto import tqdm

from lmc_interp.backends.base import Backend
from lmc_interp.backends.bridge import BridgeBackend
from lmc_interp.backends.native import NativeBackend
from lmc_interp.backends.place import Place
from lmc_interp.backends.rows import Rows
from lmc_interp.data.queries import Queries
from lmc_interp.engine.hooks import Recorded
from lmc_interp.engine.intervention import Cell
from lmc_interp.engine.passes import AnswerLogits, Pass, run_padded
from lmc_interp.engine.resumed import run_resumed
from lmc_interp.engine.shared import run_shared

# Each token of a shared pass gathers its own keys, which stops paying on long queries.
LONGEST_SHARED_QUERY = 32
# Every pass computes the baseline again, so it should serve at least this many cells.
CELLS_PER_BASELINE = 48
PROGRESS_DELAY_SECONDS = 2

# glibc maps each block afresh, page fault by page fault, until it has once freed a larger one. The
# tensors of a pass grow layer by layer, so free the largest block that counts. It is never touched.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")

_budget_bytes = ContextVar("memory budget", default=256 * 2**20)


_batches_are_ours = ContextVar("batches are ours", default=False)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    previous = variable.set(value)
    try:
        yield
    finally:
        variable.reset(previous)


def memory_budget(megabytes: float) -> AbstractContextManager[None]:
    """Within the block, size forward passes to about this much memory. The default is 256."""
    if not 0 < megabytes < inf:
        raise ValueError(f"The memory budget must be above 0 megabytes, not {megabytes}.")
    return _setting(_budget_bytes, int(megabytes * 2**20))


def own_batches() -> AbstractContextManager[None]:
    """For batches that the user did not make: no hook can expect them whole, so they may be cut."""
    return _setting(_batches_are_ours, True)


def budget_in_numbers(backend: Backend) -> int:
    """How many of the model's numbers fit the budget."""
    return _budget_bytes.get() // backend.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Piece:
    """The outcome of one pass: some consecutive cells on some consecutive queries."""

    cells: slice
    rows: Rows
    logits: AnswerLogits | None
    recorded: Recorded


def execute(
    backend: Backend,
    queries: Queries,
    cells: Iterable[Cell],
    n_cells: int,
    record: list[Place],
    *,
    needs_logits: bool = True,
    most_cells: int | None = None,
) -> Iterator[Piece]:
    """Run every cell on every query. A run of cells is finished before the next one starts.

    No hook is attached while the caller holds a piece.
    """
    shortest = int(queries.lengths.min())
    for place in record:
        place.check(queries, shortest)
    capacity = _rows_per_pass(backend, queries, record)
    most = min(most_cells or n_cells, capacity, max(CELLS_PER_BASELINE, capacity // len(queries)))
    index, first = torch.arange(len(queries), device=backend.device), 0
    with tqdm(
        total=n_cells * len(queries), unit="run", delay=PROGRESS_DELAY_SECONDS, leave=False
    ) as progress:
        for block in _blocks(backend, cells, ceil(n_cells / ceil(n_cells / most))):
            for cell in block:
                cell.check(queries, shortest)
            whole = _is_seen(backend, block[0]) and not _batches_are_ours.get()
            for part in index.chunk(1 if whole else ceil(len(queries) / (capacity // len(block)))):
                rows = Rows.of(queries, part)
                donated = run_donors(backend, block, part)
                outcome = _run(Pass(backend, rows, block, record, donated, needs_logits))
                yield Piece(slice(first, first + len(block)), rows, *outcome)
                progress.update(len(block) * len(part))
            first += len(block)


def run_donors(backend: Backend, cells: list[Cell], index: torch.Tensor | None = None) -> Recorded:
    """What the actions' donors hold at the actions' places, for some rows or for all."""
    wanted: dict[Queries, list[Place]] = {}
    for action in dict.fromkeys(action for cell in cells for action in cell.all_actions):
        if action.donors is not None:
            wanted.setdefault(action.donors, []).append(action.place)
    donated: Recorded = {}
    for donors, places in wanted.items():
        everyone = torch.arange(len(donors), device=backend.device)
        rows = Rows.of(donors, everyone if index is None else index)
        _, recorded = _run(Pass(backend, rows, [Cell()], places, {}, needs_logits=False))
        donated |= {place: values[0] for place, values in recorded.items()}
    return donated


@torch.no_grad()
def _run(job: Pass) -> tuple[AnswerLogits | None, Recorded]:
    backend, weights = job.backend, job.cells[0].all_weights
    places = job.record + [action.place for cell in job.cells for action in cell.all_actions]
    with backend.substituted(weights) if weights else nullcontext():
        if _is_seen(backend, job.cells[0]):
            return run_padded(job)
        if (
            isinstance(backend, NativeBackend)
            and job.rows.width <= LONGEST_SHARED_QUERY
            and not any("key" in place.axes for place in places)
        ):
            return run_shared(job, backend)
        if (
            isinstance(backend, BridgeBackend)
            and backend.can_resume
            and len(job.cells) > 1
            and not job.record
        ):
            return run_resumed(job, backend)
        return run_padded(job)


def _is_seen(backend: Backend, cell: Cell) -> bool:
    """Whether code that is not ours will see the activations, and expects one row per query."""
    return backend.is_watched or any(action.needs_whole_batch for action in cell.all_actions)


def _blocks(backend: Backend, cells: Iterable[Cell], size: int) -> Iterator[list[Cell]]:
    """Runs of cells that can share passes."""
    block: list[Cell] = []
    for cell in cells:
        alone = bool(cell.weights) or _is_seen(backend, cell)
        if block and (alone or len(block) == size):
            yield block
            block = []
        if alone:
            yield [cell]
        else:
            block.append(cell)
    if block:
        yield block


def _rows_per_pass(backend: Backend, queries: Queries, record: list[Place]) -> int:
    width = queries.tokens.shape[1]
    recorded = sum(torch.Size(size or width for size in p.axes.values()).numel() for p in record)
    per_row = width * (backend.numbers_per_token(width) + recorded) + backend.d_vocab
    # The allocator holds on to about as much again as is in use.
    return max(1, budget_in_numbers(backend) // (2 * per_row))
