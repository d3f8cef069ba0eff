"""The paper's causal tests of where facts and bridges are, each with its controls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from lmc_interp.backends.base import Backend, Model
from lmc_interp.backends.choice import backend_of
from lmc_interp.backends.resolve import steps_with
from lmc_interp.backends.text import TextBackend
from lmc_interp.data.queries import Pairs, Queries, QueriesLike
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.metrics import changes_from, correct, flips_to, probability
from lmc_interp.engine.run import record
from lmc_interp.engine.sweep import MetricLike, score, sweep
from lmc_interp.errors import require_one_each
from lmc_interp.interventions.experts import suppress
from lmc_interp.interventions.patching import Patch, ablate, answer_directions, patch
from lmc_interp.interventions.sources import noise
from lmc_interp.localization.lens import with_steps
from lmc_interp.sites import ALL, Site, as_site, per_query

if TYPE_CHECKING:
    import xarray as xr

NOISE_IN_EMBEDDING_STDS = 3


def causal_trace(
    model: Model,
    queries: QueriesLike,
    site: Site | str = "resid",
    *,
    subject: str | Sequence[str] | None = None,
    corrupt: Intervention | None = None,
    metric: MetricLike | None = None,
    seed: int = 0,
) -> xr.DataArray:
    """Corrupt the queries, then restore one layer and position at a time (Meng et al., 2022).

    Args:
        model: The model.
        queries: Queries of one length.
        site: What to restore, such as "resid", "mlp", "attn" or "memory".
        subject: For text, the subject of every prompt or of each, at the same positions in all.
        corrupt: By default, noise of three standard deviations of the embeddings on the subject,
            or on a graph query's entity.
        metric: By default the probability of the graph's answer, or without one of the model's.
        seed: Seeds the default noise.

    Returns:
        A grid (layer, pos, query). Its coordinates "clean" and "corrupted" hold each query's
        metric with no intervention and with the corruption alone.
    """
    backend = backend_of(model)
    checked = backend.queries(queries)
    if corrupt is None:
        std = NOISE_IN_EMBEDDING_STDS * float(backend.embedding.float().std())
        corrupt = patch(
            Site("embed", pos=_subject_span(backend, checked, subject)), noise(std, seed)
        )
    metric = probability(None if checked.kg else checked) if metric is None else metric
    restore = patch(as_site(site), checked)
    grid = sweep(model, checked, restore, corrupt, over={"layer": ALL, "pos": ALL}, metric=metric)
    return with_steps(grid, model).assign_coords(
        clean=("query", score(model, checked, metric=metric).numpy()),
        corrupted=("query", score(model, checked, corrupt, metric=metric).numpy()),
    )


def _subject_span(backend: Backend, queries: Queries, subject: str | Sequence[str] | None) -> range:
    if not isinstance(backend, TextBackend) or backend.tokenizer is None:
        if subject is not None:
            raise ValueError("`subject` is for text prompts. Use `corrupt` to choose positions.")
        return range(1)
    if subject is None:
        raise ValueError("Name the prompt's `subject`, or give the intervention to `corrupt` it.")
    subjects = [subject] * len(queries) if isinstance(subject, str) else list(subject)
    require_one_each(len(subjects), "subjects", len(queries))
    spans = {backend.span(*each) for each in zip(queries.text, subjects, strict=True)}
    if len(spans) > 1:
        raise ValueError("The subjects stand at different positions. Trace each prompt alone.")
    return spans.pop()


def expert_knockout(
    model: Model, queries: QueriesLike, *, reroute: bool = False, seed: int = 0
) -> xr.DataArray:
    """Whether queries are still answered without their dominant expert (Table 19).

    The expert that dominates the answer position at the first read is suppressed at that read,
    and at every read. The controls suppress at every read the runner-up, which is in use too, or
    a random other expert, which mostly is not; or they zero a random attention head.

    Returns:
        A yes-or-no grid (condition, query), for `rates`.
    """
    backend = backend_of(model)
    checked, config = backend.queries(queries), backend.config
    first = steps_with(backend, "memory")[0]
    if config.n_experts < 2:
        raise ValueError("The controls need another expert, and this memory has only one.")
    [logits] = record(model, checked, Site("router", step=first, pos=-1))
    dominant, runner_up = logits.cpu().argsort(dim=1, descending=True, stable=True).T[:2]
    generator = torch.Generator().manual_seed(seed)
    shift, layer, head = (
        torch.randint(size, (len(checked),), generator=generator)
        for size in (config.n_experts - 1, config.n_layers, config.n_heads)
    )
    wrong = (dominant + 1 + shift) % config.n_experts
    conditions = {
        "none": None,
        "first read": suppress(per_query(dominant), step=first, reroute=reroute),
        "every read": suppress(per_query(dominant), reroute=reroute),
        "runner-up": suppress(per_query(runner_up), reroute=reroute),
        "wrong expert": suppress(per_query(wrong), reroute=reroute),
        "random site": ablate(Site("head", layer=per_query(layer), head=per_query(head))),
    }
    return sweep(model, checked, lambda condition: condition, over={"condition": conditions})


def interchange(model: Model, pairs: Pairs, component: str = "resid") -> xr.DataArray:
    """Swap in the donor's answer-position residual after each step, FULL and HOLDANS (D.1).

    With the component "resid_pre_memory" it is swapped just before the step's memory read.

    Returns:
        A yes-or-no grid (metric, mode, step, query), for `rates`. The metrics are "flipped" to
        the donor's answer and "changed" at all. Pairs that the model gets wrong anyway are NaN.
    """
    site = Site(component, pos=-1)
    modes = {
        "FULL": patch(site, pairs.donor),
        "HOLDANS": patch(site, pairs.donor, hold=answer_directions(model, pairs)),
    }
    return _swap(model, pairs, "mode", modes, steps_with(backend_of(model), component))


def bridge_substitution(model: Model, pairs: Pairs) -> xr.DataArray:
    """Swap in the donor's bridge at each step, in both readings of the paper (§2.4, Table 21).

    The "bridge token" reading replaces the residual at the first relation. The "memory input"
    reading replaces what the memory reads at the answer position, if the model has a memory.

    Returns:
        A grid (metric, reading, step, query), as from `interchange`.
    """
    backend = backend_of(model)
    backend.graph.queries(pairs.recipient)
    readings = {"bridge token": patch(Site("resid", pos=1), pairs.donor)}
    if not backend.config.n_experts:
        return _swap(model, pairs, "reading", readings, ALL)
    readings["memory input"] = patch(Site("memory_in", pos=-1), pairs.donor)
    return _swap(model, pairs, "reading", readings, steps_with(backend, "memory"))


def _swap(
    model: Model, pairs: Pairs, axis: str, swaps: Mapping[str, Patch], steps: Any
) -> xr.DataArray:
    grid = sweep(
        model,
        pairs.recipient,
        lambda step, **chosen: chosen[axis].at(step=step),
        over={axis: swaps, "step": steps},
        metric={"flipped": flips_to(pairs.donor), "changed": changes_from(pairs.recipient)},
    )
    if pairs.recipient.kg is None:  # The answers are the model's own.
        return grid
    sides = (pairs.recipient, pairs.donor)
    right = torch.stack([score(model, side, metric=correct()) for side in sides]).all(dim=0)
    grid[..., ~right.numpy()] = float("nan")
    return grid
