"""What a forward pass is asked for, and the plain way to run one."""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor, arange

from lmc_interp.backends.base import Backend
from lmc_interp.backends.place import Place
from lmc_interp.backends.rows import Rows
from lmc_interp.engine.hooks import Recorded, acting, recording, targets_of
from lmc_interp.engine.intervention import Cell

AnswerLogits = Float[Tensor, "cell row d_vocab"]


@dataclass(frozen=True, eq=False)
class Pass:
    """Every cell on every row.

    Attributes:
        record: The places to record.
        donated: What the actions' donors gave, as [row, column, ...].
        needs_logits: If not, the pass may end after the last recorded place.
    """

    backend: Backend
    rows: Rows
    cells: list[Cell]
    record: list[Place]
    donated: Recorded
    needs_logits: bool = True


def run_padded(job: Pass) -> tuple[AnswerLogits | None, Recorded]:
    """An ordinary call of the model, with no shortcut for anybody's hook to notice."""
    rows, n_cells = job.rows, len(job.cells)
    tokens = rows.queries.tokens.repeat(n_cells, 1)
    starts = arange(len(tokens), device=tokens.device).view(n_cells, -1, 1) * rows.width
    slots = starts + job.backend.columns(rows)
    work = [
        (action, targets_of(rows, action.place.positions(rows), cell_slots))
        for cell, cell_slots in zip(job.cells, slots, strict=True)
        for action in cell.all_actions
    ]
    recorded: Recorded = {}
    hooks = acting(work, job.donated) + [recording(p, rows, slots, recorded) for p in job.record]
    last_stage = None if job.needs_logits else max(place.stage for place in job.record)
    reached = [h for h in hooks if last_stage is None or job.backend.stage_of(h[0]) <= last_stage]
    logits = job.backend.forward(rows.queries.like(tokens), reached, last_stage)
    return None if logits is None else logits.unflatten(0, (n_cells, -1)), recorded
