"""The fast way to run a pass on a TransformerBridge, whose blocks we cannot take apart.

The baseline runs once and keeps what each block gives. A query that a cell cannot change takes
the baseline's answer. Any other resumes at the first block that could change it: the earlier
blocks hand back what they gave, and later MLPs skip the positions before the first change.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from lmc_interp.backends.bridge import BridgeBackend
from lmc_interp.engine.hooks import Recorded, acting, targets_of
from lmc_interp.engine.intervention import Cell
from lmc_interp.engine.passes import AnswerLogits, Pass, run_padded


def run_resumed(job: Pass, backend: BridgeBackend) -> tuple[AnswerLogits | None, Recorded]:
    """Run every cell from where it leaves the baseline, those that leave at one block together."""
    outputs: list[Any] = []
    with ExitStack() as stack:
        for block in backend.blocks:
            keep = block.original_component.register_forward_hook(lambda *c: outputs.append(c[-1]))
            stack.enter_context(keep)
        common = job.cells[0].common or Cell()
        baseline, _ = run_padded(Pass(backend, job.rows, [common], [], job.donated))
    assert baseline is not None
    if len(outputs) != len(backend.blocks) or not all(map(_is_only_a_residual, outputs)):
        return run_padded(job)

    logits = baseline.repeat(len(job.cells), 1, 1)
    departures = [_departure(job, cell) for cell in job.cells]
    for start in {block for block, _ in departures}:
        first = torch.stack(
            [pos if block == start else pos * 0 + job.rows.width for block, pos in departures]
        )
        cells, rows = (first < job.rows.width).nonzero(as_tuple=True)
        if len(rows):
            logits[cells, rows] = _run_from(job, backend, start, first, outputs)
    return logits, {}


def _departure(job: Pass, cell: Cell) -> tuple[int, Int[Tensor, " row"]]:
    """The first block that a cell needs, and each query's first position that it can change."""
    rows = job.rows
    first = torch.full_like(rows.index, rows.width)
    for action in cell.actions:
        positions = action.place.positions(rows)
        # Where one action is idle, another of the cell is counted at its own, earlier position.
        idle = action.idle(rows) if cell.is_undisturbed else None
        reached = positions >= 0 if idle is None else (positions >= 0) & ~idle
        first = first.minimum(positions.where(reached, rows.width).amin(dim=1))
    return min((action.place.stage for action in cell.actions), default=0) // 2, first


def _run_from(
    job: Pass,
    backend: BridgeBackend,
    start: int,
    first: Int[Tensor, "cell row"],
    outputs: list[Any],
) -> Tensor:
    rows, runs = job.rows, first < job.rows.width
    cells, chosen = runs.nonzero(as_tuple=True)
    slots = (runs.flatten().cumsum(0).view_as(runs)[..., None] - 1) * rows.width
    slots = slots + backend.columns(rows)
    work = [
        (action, targets_of(rows, action.place.positions(rows), slots[n], among))
        for n in cells.unique().tolist()
        for among in [runs[n, :, None].expand(-1, rows.width)]
        for action in job.cells[n].all_actions
        if action.place.stage >= 2 * start
    ]
    hooks = acting(work, job.donated)
    live = rows.positions[chosen] >= first[cells, chosen, None]
    with ExitStack() as stack:
        for layer, block in enumerate(backend.blocks):
            inner, given = block.original_component, outputs[layer]
            is_hooked = any(
                name.startswith(f"blocks.{layer}.mlp") or name == f"blocks.{layer}.hook_mlp_out"
                for name, _ in hooks
            )
            if layer < start:
                stack.enter_context(_forwarding(inner, partial(_recalled, given, chosen)))
            elif hasattr(block, "mlp") and not is_hooked:
                mlp = partial(_on_live_tokens, block.mlp.forward, live)
                stack.enter_context(_forwarding(block.mlp, mlp))
                mend = partial(_mended, given, chosen, live)
                stack.enter_context(inner.register_forward_hook(mend))
        logits = backend.forward(rows.queries[chosen], hooks)
    assert logits is not None
    return logits


@contextmanager
def _forwarding(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = module.__dict__.get("forward")
    module.__dict__["forward"] = forward
    try:
        yield
    finally:
        del module.__dict__["forward"]
        module.__dict__.update({} if own is None else {"forward": own})


def _is_only_a_residual(output: Any) -> bool:
    return isinstance(output, Tensor) or (
        isinstance(output, tuple) and all(rest is None for rest in output[1:])
    )


def _with_residual(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])


def _recalled(given: Any, rows: Int[Tensor, " row"], *args: Any, **kwargs: Any) -> Any:
    return _with_residual(given, lambda resid: resid[rows])


def _on_live_tokens(
    mlp: Callable[..., Any], live: Bool[Tensor, "row pos"], x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    if args or kwargs or x.shape[:-1] != live.shape:  # Some MLPs are handed the residual too.
        return mlp(x, *args, **kwargs)
    output = mlp(x[live][None])
    return _with_residual(output, lambda y: y.new_zeros(x.shape).index_put_((live,), y[0]))


def _mended(
    given: Any, rows: Tensor, live: Bool[Tensor, "row pos"], _: nn.Module, __: Any, output: Any
) -> Any:
    """The block's output, with the baseline's at the positions that its MLP skipped."""
    baseline = given if isinstance(given, Tensor) else given[0]
    return _with_residual(output, lambda resid: resid.where(live[..., None], baseline[rows]))
