"""Gradient steps on a joint edit's keys, to win back the other answers that it moved."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from lmc_interp.editing.edit import Edit
from lmc_interp.editing.readings import Reading
from lmc_interp.editing.request import Request
from lmc_interp.editing.spreading import Spared
from lmc_interp.engine.metrics import prediction, probability
from lmc_interp.engine.run import differentiable_run
from lmc_interp.engine.sweep import score_in_parts

STEPS_PER_ROUND, BATCH = 15, 256
# Of a key's root-mean-square entry, at the first step.
LEARNING_RATE = 0.08


def refined(edit: Edit, request: Request, reading: Reading, spared: Spared, rounds: int) -> Edit:
    """The edit with keys that move fewer of the preserved answers.

    A key changes only at right angles to the edited facts' hidden vectors, so what is written for
    those facts stays the same. No composition that uses an edited fact is looked at.
    """
    view, generator = request.view, torch.Generator().manual_seed(0)
    untouched, earlier = spared.preserved, spared.earlier
    if not rounds or not untouched:
        return edit
    queries = untouched + request.queries[edit.succeeded]
    kept = score_in_parts(view, untouched, *earlier, metric=prediction()).long()
    answers = torch.cat([kept, request.new.first_tokens[edit.succeeded]])
    sure = torch.ones(len(queries), dtype=torch.float64)
    sure[: len(untouched)] = score_in_parts(view, untouched, *earlier, metric=probability(kept))
    with torch.inference_mode(False), torch.enable_grad():
        # Indexing copies: tensors made in inference mode can take no part in gradients.
        terms = edit.terms[torch.arange(len(edit.terms))]
        shift = torch.zeros_like(terms.keys, requires_grad=True)
        sizes = terms.keys.square().mean(dim=1, keepdim=True).sqrt()
        fixed = _spans(reading)
        optimizer = torch.optim.Adam([shift], LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, rounds * STEPS_PER_ROUND)

        def shifted() -> Edit:
            free = shift.clone()
            for own, basis in fixed:
                free[own] = shift[own] - shift[own] @ basis.T @ basis
            return replace(edit, terms=replace(terms, keys=terms.keys + sizes * free))

        best, least_harm = edit, (torch.inf, torch.inf)
        for finished in range(rounds + 1):
            with torch.no_grad():
                candidate = shifted()
            now = score_in_parts(view, queries, *earlier, candidate, metric=probability(answers))
            doubt = (sure - now).clamp(min=0)
            # A round can overshoot, so the best so far is kept; the edited facts count first.
            harm = (float((doubt[len(untouched) :] > 0.5).sum()), float(doubt.sum()))
            if harm < least_harm:
                best, least_harm = candidate, harm
            if finished == rounds or doubt.max() < 0.5:
                break
            for _ in range(STEPS_PER_ROUND):
                rows = (doubt + doubt.mean()).multinomial(BATCH, True, generator=generator)
                logits = differentiable_run(view, queries[rows], *earlier, shifted()).answer_logits
                loss = F.cross_entropy(logits.to(shift.dtype), answers[rows].to(logits.device))
                [shift.grad] = torch.autograd.grad(loss, shift)
                optimizer.step()
                schedule.step()
    return best


def _spans(reading: Reading) -> list[tuple[Tensor, Float[Tensor, "rank hidden"]]]:
    """For each expert, which facts are its own, and a basis that spans their hidden vectors."""
    owners = (reading.experts == expert for expert in reading.experts.unique())
    return [(own, torch.linalg.qr(reading.keys[own, 0].T).Q.T) for own in owners]
