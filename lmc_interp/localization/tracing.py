"""Causal tracing (Meng et al., arXiv 2202.05262): which activation brings an answer back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
lazy import xarray as xr

from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.data.spans import QUERY, SUBJECT, Span, span
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.answers import usual_answers
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.measuring import MetricLike, single_metric
from lmc_interp.engine.metrics import probability
from lmc_interp.engine.resolve import layers_with
from lmc_interp.engine.sweep import score, sweep
from lmc_interp.errors import require_count
from lmc_interp.interventions.noising import noise
from lmc_interp.interventions.patching import patch
from lmc_interp.localization.lens import with_steps
from lmc_interp.sites import ALL, Site, as_site

NOISE_IN_EMBEDDING_STDS = 3


def causal_trace(
    model: Model,
    queries: QueriesLike,
    site: Site | str | Sequence[Site | str] = "resid",
    *,
    subject: str | Sequence[str] | Span | None = None,
    window: int = 1,
    samples: int = 1,
    aligned: bool | None = None,
    corrupt: Intervention | None = None,
    metric: MetricLike | None = None,
    seed: int = 0,
) -> xr.DataArray:
    """Corrupt the subject, then restore one layer and position at a time (Meng et al., 2022).

    Args:
        model: The model.
        queries: Facts, or any other queries. Lengths may differ.
        site: What to restore, such as "resid", "mlp", "attn" or "memory". A list of them adds a
            leading "site" axis.
        subject: For prompts that are no facts, the subject of all or of each.
        window: How many layers to restore together, around each. A residual is restored alone,
            since it holds all that came before.
        samples: How many draws of the noise to average.
        aligned: Group the positions by the subject: its first, middle and last tokens, the first
            that follows, further ones, and the last. By default this is done for several facts in
            text, and for prompts whose subjects or lengths differ.
        corrupt: By default, noise of three standard deviations of the embeddings on the subject.
        metric: By default the probability of the true answer or, without one, of the model's.
        seed: Seeds the first draw of the default noise. Further draws count up from it.

    Returns:
        A grid (layer, pos, query), NaN where a query has no such token. Its coordinates "clean"
        and "corrupted" hold each query's metric with no intervention and with the corruption alone.
    """
    require_count("window", window)
    require_count("samples", samples)
    view = view_of(model)
    checked, where = view.task.queries(queries), _subject(subject)
    metric = probability(usual_answers(checked)) if metric is None else single_metric(metric)
    if corrupt is None:
        if subject is None and checked.kg is None and checked.tokenizer is None:
            where = QUERY[0]  # Bare tokens are taken to start with their subject, as a graph's do.
        elif subject is None and not checked.have_answers:
            raise ValueError(
                "Name the prompt's `subject`, or give the intervention to `corrupt` it."
            )
        noisy = patch(
            Site("embed", pos=where), noise(NOISE_IN_EMBEDDING_STDS * _embedding_std(view))
        )
        corruptions = [noisy.at(seed=seed + sample) for sample in range(samples)]
    elif samples > 1:
        raise ValueError("`samples` are of the default noise. Trace once for each `corrupt`.")
    else:
        corruptions = [corrupt]
    if aligned is None:
        has_subjects = corrupt is None or subject is not None or checked.have_answers
        aligned = checked.kg is None and has_subjects and _need_aligning(checked, where)

    def traced(site: Site) -> xr.DataArray:
        restoring = _restoring(view, checked, site, window)
        over: dict[str, Any] = {"layer": layers_with(view.description, site.component), "pos": ALL}
        grids = [sweep(view, checked, restoring, c, over=over, metric=metric) for c in corruptions]
        mean = grids[0].copy(data=np.mean(grids, axis=0))
        return _aligned(mean, checked, where) if aligned else mean

    grid = traced(as_site(site)) if isinstance(site, Site | str) else _by_site(site, traced)
    corrupted = [score(view, checked, each, metric=metric).numpy() for each in corruptions]
    return with_steps(grid, view).assign_coords(
        clean=("query", score(view, checked, metric=metric).numpy()),
        corrupted=("query", np.mean(corrupted, axis=0)),
    )


def _subject(given: str | Sequence[str] | Span | None) -> Span:
    if given is None:
        return SUBJECT
    return given if isinstance(given, Span) else span(given)


def _need_aligning(queries: Queries, subject: Span) -> bool:
    if len(queries) == 1:
        return False
    layouts = set(zip(subject.ranges(queries), queries.lengths.tolist(), strict=True))
    return queries.have_answers or len(layouts) > 1


def _restoring(view: View, queries: Queries, site: Site, window: int) -> Any:
    """A function of a layer and a position, which gives the patch from the clean run."""
    layers = layers_with(view.description, site.component)
    window = 1 if "resid" in site.component else window

    def restore(layer: int, pos: Any) -> Intervention:
        first = layers.index(layer) - window // 2
        return patch(site.at(layer=layers[max(first, 0) : first + window], pos=pos), queries)

    return restore


def _by_site(sites: Sequence[Site | str], traced: Any) -> xr.DataArray:
    labels = xr.Variable("site", [str(site) for site in sites])
    grids = [traced(as_site(site)) for site in sites]
    # Queries may repeat, and an index with repeats cannot be aligned.
    unlabelled = [grid.drop_vars("query") for grid in grids]
    return xr.concat(unlabelled, labels, join="outer").assign_coords(query=grids[0]["query"].data)


def _aligned(grid: xr.DataArray, queries: Queries, subject: Span) -> xr.DataArray:
    """Each group's mean. Its tokens were restored one at a time."""
    groups = {
        "first subject token": subject[:1],
        "middle subject tokens": subject[1:-1],
        "last subject token": subject[-1:],
        "first subsequent token": subject.after[:1],
        "further tokens": subject.after[1:-1],
        "last token": QUERY[-1:],
    }
    values = np.full((grid.sizes["layer"], len(groups), len(queries)), np.nan)
    by_column, starts = grid.to_numpy(), (grid.sizes["pos"] - queries.lengths).tolist()
    for number, group in enumerate(groups.values()):
        for query, positions in enumerate(group.ranges(queries)):
            if columns := [starts[query] + position for position in positions]:
                values[:, number, query] = by_column[:, columns, query].mean(axis=1)
    coords = {"layer": grid["layer"].data, "pos": list(groups), "query": grid["query"].data}
    return xr.DataArray(values, coords, list(coords), grid.name)


def _embedding_std(view: View) -> float:
    """That of the embeddings as the site "embed" has them."""
    name, scale = view.description.embedding, view.description.embedding_scale
    if name is None or view.weight(name).is_meta:
        raise ValueError(
            "This model's embeddings cannot be read. Give the intervention to `corrupt` it."
        )
    return scale * float(view.weight(name).float().std())
