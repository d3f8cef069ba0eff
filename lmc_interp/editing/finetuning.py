"""Constrained fine-tuning, the baseline "FT+L" of Meng et al. (arXiv 2202.05262)."""

from dataclasses import replace

import torch
from tqdm.auto import trange

from lmc_interp.data.answers import NO_TOKEN
from lmc_interp.editing.edit import Edit
from lmc_interp.editing.request import Request
from lmc_interp.editing.write_sites import WriteSite
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.measuring import Measuring
from lmc_interp.engine.metrics import log_probability
from lmc_interp.engine.planner import PROGRESS_DELAY_SECONDS
from lmc_interp.engine.variant import Variant
from lmc_interp.interventions.deltas import Terms

STEPS, LEARNING_RATE = 25, 5e-4
# No entry of a matrix moves further than this.
LARGEST_CHANGE = 5e-4
SMALL_ENOUGH_LOSS = 0.01


def finetuned(request: Request, at: WriteSite, earlier: list[Edit], scale: float) -> Edit:
    """Adam on the value matrices, with the gradient of all facts at each step."""
    view, answers = request.view, request.new.main
    unwritten = request.edit(Terms.joined([]), torch.full((len(answers),), torch.nan))
    names = [view.description.matrices[at.component][layer].weight.name for layer in at.layers]
    take = Measuring(view, request.queries, [log_probability(answers)])
    shares = 1 / ((answers.tokens != NO_TOKEN).sum(dim=1) * len(answers))
    with torch.inference_mode(False), torch.enable_grad(), own_batches():
        precise = torch.promote_types(view.dtype, torch.float32)
        changes = {
            n: torch.zeros_like(view.weight(n), dtype=precise, requires_grad=True) for n in names
        }
        optimizer = torch.optim.Adam(changes.values(), LEARNING_RATE)
        for _ in trange(STEPS, unit="step", delay=PROGRESS_DELAY_SECONDS, leave=False):
            variant, total = Variant.bind(view, [earlier, replace(unwritten, dense=changes)]), 0.0
            optimizer.zero_grad()
            for piece in take.pieces([variant], 1, gradients=True):
                loss = -(take.of_piece(piece)[0, 0] * shares[piece.rows.index]).sum()
                # The changed weights are made once, and serve every piece.
                loss.backward(inputs=list(changes.values()), retain_graph=True)
                total += loss.item()
            if total < SMALL_ENOUGH_LOSS:
                break
            optimizer.step()
            for change in changes.values():
                change.data.clamp_(-LARGEST_CHANGE, LARGEST_CHANGE)
    return replace(unwritten, dense={name: scale * c.detach().cpu() for name, c in changes.items()})
