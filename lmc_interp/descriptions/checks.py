"""Checking a description against its model, once, on a few tokens.

This is what makes a family that nobody has tested safe: whatever fails is refused with the reason.
"""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from lmc_interp.descriptions.calling import read_out
from lmc_interp.descriptions.description import Description
from lmc_interp.descriptions.site_checks import check_sites
from lmc_interp.descriptions.trial import Observed, Trial, agree, holds
from lmc_interp.descriptions.weight_checks import check_weights, used_groups
from lmc_interp.modules import weight_at


def checked(root: nn.Module, description: Description) -> Description:
    """The description without what the model does not bear out."""
    trial = Trial(root, description)
    plain, refused = check_sites(trial, description.points)
    # Not `plain.logits`: attention rounds differently while its pattern is watched.
    logits = trial.logits()
    if not logits.isfinite().all():
        raise ValueError("This model's logits are not finite on ordinary tokens.")
    has_coda = not holds(lambda: _lens_gives_the_logits(trial, plain, whole_queries=False))
    if has_coda and not holds(lambda: _lens_gives_the_logits(trial, plain, whole_queries=True)):
        refused["lens"] = (
            "The logit lens cannot be used on this model: its logits depend on more than the "
            "residual that leaves its last layer."
        )
    refused |= check_weights(trial, plain, refused)
    return replace(
        description,
        points={name: p for name, p in description.points.items() if name not in refused},
        groups=used_groups(trial),
        embedding_scale=_embedding_scale(trial, plain),
        padding=_harmless_padding(trial),
        is_causal=_is_causal(trial, logits),
        has_coda=has_coda,
        mixes_rows=not agree(trial.logits(trial.tokens[1:]), logits[1:]),
        refused={**description.refused, **refused},
    )


def _lens_gives_the_logits(trial: Trial, plain: Observed, *, whole_queries: bool) -> bool:
    assert plain.logits is not None
    resid = plain.values[f"blocks.{trial.description.n_layers - 1}.hook_resid_post"]
    if whole_queries:
        read = read_out(trial.twin, trial.description, resid, trial.tokens)
    else:
        read = read_out(trial.twin, trial.description, resid.reshape(-1, 1, resid.shape[-1]))
    return agree(read.view(plain.logits.shape), plain.logits)


def _embedding_scale(trial: Trial, plain: Observed) -> float:
    """Gemma's embedding module multiplies its table by the root of the width."""
    if trial.description.embedding is None or "hook_embed" not in plain.values:
        return 1.0
    table = weight_at(trial.root, trial.description.embedding)
    if table.is_meta:
        return float("nan")
    return float(plain.values["hook_embed"].float().norm() / table[trial.tokens].float().norm())


def _harmless_padding(trial: Trial) -> Literal["left", "right"] | None:
    short = trial.tokens[:1, 2:]

    def is_harmless(side: str) -> bool:
        tokens, is_token = trial.tokens.clone(), torch.ones_like(trial.tokens, dtype=torch.bool)
        own = slice(2, None) if side == "left" else slice(None, -2)
        tokens[0], is_token[0] = 0, False
        tokens[0, own], is_token[0, own] = short, True
        return agree(trial.logits(tokens, is_token)[:1, own], alone)

    alone = trial.logits(short)
    if trial.description.padding == "left" and holds(lambda: is_harmless("left")):
        return "left"
    return "right" if holds(lambda: is_harmless("right")) else None


def _is_causal(trial: Trial, logits: Tensor) -> bool:
    """Both runs have one shape, so earlier positions have next to no rounding to differ by."""
    tokens = trial.tokens.clone()
    tokens[:, -1] = tokens[:, 0]
    change = (trial.logits(tokens) - logits).float()
    tolerance = 1e-4 if logits.element_size() > 2 else 0.05
    return bool(change[:, :-1].norm() <= tolerance * change[:, -1].norm())
