"""Letting a model write on, under interventions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm.auto import tqdm

from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.descriptions.description import Description
from lmc_interp.descriptions.trial import Trial, agree, checking, holds
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.continuations import require_room
from lmc_interp.engine.donors import run_donors
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.passes import Pass
from lmc_interp.engine.planner import PROGRESS_DELAY_SECONDS, check_variant
from lmc_interp.engine.result import require_numbers
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.running import needs_plain_calls, run_pass, twin_for
from lmc_interp.engine.sizing import PassSize
from lmc_interp.engine.variant import Variant
from lmc_interp.errors import require_count

Choose = Callable[[Float[Tensor, "row d_vocab"], Rows], Int[Tensor, " row"]]

_CACHE_WORKS: WeakKeyDictionary[Description, bool] = WeakKeyDictionary()


def generate(
    model: Model,
    prompts: QueriesLike,
    *interventions: Intervention,
    max_new_tokens: int = 20,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
) -> list[str]:
    """Continue each prompt under some interventions, until the model ends its text.

    A site's `pos` counts within the prompt. An intervention without one acts on the new tokens
    too, unless its values come position by position, as a donor's do.

    Args:
        model: Left as it was, whatever happens.
        prompts: As for `run`.
        interventions: They act together, as in `run`.
        max_new_tokens: The most tokens to add to each.
        temperature: 0 takes the top token each time. Above that, tokens are sampled.
        top_p: Sample only among the likeliest tokens that make up this share.
        seed: Decides the samples.

    Returns:
        The continuations, without their prompts.
    """
    require_count("max_new_tokens", max_new_tokens)
    if not 0 <= temperature < torch.inf or not 0 < top_p <= 1:
        raise ValueError(f"Need temperature ≥ 0 and 0 < top_p ≤ 1, not {temperature} and {top_p}.")
    view = view_of(model)
    queries, variant = view.task.queries(prompts), Variant.bind(view, interventions)
    if not view.description.is_causal:
        raise ValueError("This model is not causal, so it cannot write on.")
    require_room(view.description, queries, max_new_tokens - 1, f"{max_new_tokens:,} new tokens")
    check_variant(view, variant, queries)
    # Drawn beforehand, so that a query's sample does not depend on how the passes are cut.
    draws = torch.rand(len(queries), max_new_tokens, generator=torch.Generator().manual_seed(seed))
    choose = partial(_sampled, temperature, top_p, draws) if temperature else _top_tokens
    n_cached = 0 if _new_cache(view) is None else max_new_tokens
    size = PassSize(view, variant, n_continued=max_new_tokens, n_scored=1, n_cached=n_cached)
    written: list[list[int]] = [[]] * len(queries)
    total, unit = len(queries) * max_new_tokens, "token"
    with (
        twin_for(view, variant) as twin,
        tqdm(total=total, unit=unit, delay=PROGRESS_DELAY_SECONDS, leave=False) as progress,
    ):
        for rows, _ in size.parts(queries, [variant], whole=needs_plain_calls(view, variant)):
            job = Pass(view, twin, rows, [variant], [], {}, cache=_new_cache(view))
            tokens = _written(job, max_new_tokens, choose, progress)
            for query, own in zip(rows.index.tolist(), tokens.tolist(), strict=True):
                stops = (n for n, token in enumerate(own) if token in view.task.stop_tokens)
                written[query] = own[: next(stops, None)]
    return _continuations(queries, written)


def _written(job: Pass, count: int, choose: Choose, progress: Any) -> Int[Tensor, "row token"]:
    """With a cache, each pass but the first runs one token of each row."""
    prompts, tokens = job.rows, job.rows.continuation
    stops = torch.tensor(job.view.task.stop_tokens, dtype=torch.long)
    for step in range(count):
        n_cached = prompts.width + step - 1 if step and job.cache is not None else 0
        rows = prompts.continued(tokens, is_generating=True, n_cached=n_cached)
        # Other queries give the same each time, but the rows' own run has grown.
        if not step or any(donation.queries is None for donation in job.donated):
            job = replace(job, donated=run_donors(job.variants, rows))
        logits, _ = run_pass(replace(job, rows=rows))
        assert logits is not None
        require_numbers(logits[0], rows.queries)
        if rows.queries.pad >= 0:  # A graph's padding is a token, but one that cannot be fed.
            logits[..., rows.queries.pad] = -torch.inf
        tokens = torch.cat([tokens, choose(logits[0], rows)[:, None].cpu()], dim=1)
        progress.update(len(rows))
        if torch.isin(tokens, stops).any(dim=1).all():
            break
    return tokens


def _top_tokens(logits: Float[Tensor, "row d_vocab"], rows: Rows) -> Int[Tensor, " row"]:
    return logits.argmax(dim=1)


def _sampled(
    temperature: float,
    top_p: float,
    draws: Float[Tensor, "query step"],
    logits: Float[Tensor, "row d_vocab"],
    rows: Rows,
) -> Int[Tensor, " row"]:
    chances = (logits.float() / temperature).softmax(dim=1)
    if top_p < 1:
        ranked, tokens = chances.sort(descending=True)
        chances = chances.scatter(1, tokens, ranked * (ranked.cumsum(dim=1) - ranked < top_p))
    totals = chances.cumsum(dim=1)
    drawn = 1 - draws[rows.index, rows.continuation.shape[1], None].to(totals)
    return torch.searchsorted(totals, drawn * totals[:, -1:])[:, 0]


def _continuations(queries: Queries, written: list[list[int]]) -> list[str]:
    """Decoded behind their prompts, since many tokenizers drop a text's first space."""
    texts = []
    for prompt, start, own in zip(queries.tokens, queries.text, written, strict=True):
        [whole] = queries.like(torch.cat([prompt, prompt.new_tensor(own)])[None]).text
        [alone] = queries.like(prompt.new_tensor([own])).text
        texts.append(whole.removeprefix(start) if whole.startswith(start) else alone)
    return texts


def _new_cache(view: View) -> Any:
    """An empty cache, if the model takes one and gives its usual logits with it."""
    description = view.description
    if description.new_cache is None or description.padding != "left":
        return None
    if description not in _CACHE_WORKS:
        with checking(view.device):
            _CACHE_WORKS[description] = holds(partial(_cache_is_right, view))
    return description.new_cache() if _CACHE_WORKS[description] else None


def _cache_is_right(view: View) -> bool:
    trial, description = Trial(view.root, view.description), view.description
    assert description.new_cache is not None
    is_token, cache = torch.ones_like(trial.tokens, dtype=torch.bool), description.new_cache()
    is_token[0, 0] = False
    description.forward(trial.twin.root, trial.tokens[:, :-1], is_token[:, :-1], cache)
    last = description.forward(trial.twin.root, trial.tokens[:, -1:], is_token, cache)
    return agree(last, trial.logits(trial.tokens, is_token)[:, -1:])
