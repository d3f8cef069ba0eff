"""ROME (Meng et al., arXiv 2202.05262): a whitened key, and a value found by gradient steps."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import overload

import torch
from jaxtyping import Int
from torch import Tensor

from lmc_interp.data.facts import Fact
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model
from lmc_interp.editing.background import Background
from lmc_interp.editing.corpus import Cache, Corpus
from lmc_interp.editing.edit import Edit, Edits
from lmc_interp.editing.fitting import ROME_OBJECTIVE, Fit, Objective
from lmc_interp.editing.moments import Moment, uses_of
from lmc_interp.editing.readings import read_wordings, typical_sizes
from lmc_interp.editing.request import Request, Tails
from lmc_interp.editing.strength import warn_of_failures
from lmc_interp.editing.whitening import moments_to_spare, whitened
from lmc_interp.editing.wordings import Wordings, key_position, sampled_prefixes
from lmc_interp.engine.resolve import layers_of
from lmc_interp.errors import require_count
from lmc_interp.interventions.deltas import Terms
from lmc_interp.localization.keys import Keys, key_site, matrices_of
from lmc_interp.sites import Site

# The lengths of the prefixes over which the key is averaged and the value is fitted.
PREFIX_TOKENS = (5,) * 10 + (10,) * 10
# Adam's published rate is for GPT-2's residuals, which are a hundred times as long.
STEP_ON_A_GRAPH = 0.2


@overload
def edit_rome(
    model: Model,
    facts: Fact,
    to: str,
    *,
    corpus: Corpus | None = None,
    key_at: Site | str | None = None,
    steps: int = 20,
    corpus_tokens: int = 100_000,
    cache: str | Path | None = None,
) -> Edit: ...
@overload
def edit_rome(
    model: Model,
    facts: Iterable[Fact],
    to: Tails,
    *,
    corpus: Corpus | None = None,
    key_at: Site | str | None = None,
    steps: int = 20,
    corpus_tokens: int = 100_000,
    cache: str | Path | None = None,
) -> Edits: ...
@torch.inference_mode(False)
def edit_rome(
    model: Model,
    facts: Fact | Iterable[Fact],
    to: Tails,
    *,
    corpus: Corpus | None = None,
    key_at: Site | str | None = None,
    steps: int = 20,
    corpus_tokens: int = 100_000,
    cache: str | Path | None = None,
) -> Edit | Edits:
    """Give a fact a new tail with ROME, which adds C⁻¹k vᵀ / (kᵀC⁻¹k) to a value matrix.

    Args:
        model: The model, which is untouched.
        facts: One or many. For a language model, such as `Fact("Paris", "{} is in", "France")`.
        to: The new tail, or one for each fact.
        corpus: Where the keys' covariance C comes from, as for `edit_jointly`. A model with a
            graph uses its atomic facts, or a list of queries.
        key_at: For a language model, by default the MLP a third of the way up, at the subject's
            last token. For a model with a graph, as in `edit_row`.
        steps: The most gradient steps.
        corpus_tokens: How much of the corpus to read.
        cache: The folder that keeps C for text; by default one in Hugging Face's cache.

    Returns:
        An `Edit` for one fact. For many, `Edits`: alternatives, each made as if it were alone.
    """
    require_count("steps", steps)
    request = Request.of_changes(model, facts, to)
    view, is_text = request.view, request.queries.kg is None
    keys = request.keys(_site_in_text(view, key_at) if is_text else key_at)
    background = Background(corpus, corpus_tokens, Cache(cache))
    moments = moments_to_spare(view, keys, None if is_text else corpus, background)  # type: ignore[arg-type]
    objective, prefixes = (
        replace(ROME_OBJECTIVE, steps=steps),
        sampled_prefixes(view, PREFIX_TOKENS),
    )
    order = keys.layers.argsort(stable=True)
    by_layer = [
        _terms(
            request, keys, order[keys.layers[order] == layer], moments[layer], prefixes, objective
        )
        for layer in keys.layers.unique().tolist()
    ]
    terms = Terms.joined(by_layer)[order.argsort()]
    strengths, everyone = terms.values.norm(dim=1), torch.arange(len(terms))
    succeeded = request.succeeds(replace(request.edit(terms, strengths), term_of_query=everyone))
    warn_of_failures(succeeded, "Those edits change nothing.", stacklevel=4)
    edit = request.edit(terms.scaled(succeeded), strengths * succeeded, succeeded)
    return edit if isinstance(facts, Fact) else Edits(edit)


def _site_in_text(view: View, key_at: Site | str | None) -> Site:
    site, component = key_site(view, key_at)
    layers = layers_of(view.description, site, list(matrices_of(view, component)))
    if site.layer is None and site.step is None:
        site = site.at(layer=list(layers)[len(layers) // 3])
    elif len(layers) > 1:
        raise ValueError(f"ROME writes to one layer, and {site} has several.")
    return key_position(view, site)


def _terms(
    whole: Request,
    keys: Keys,
    facts: Int[Tensor, " n"],
    moment: Moment,
    prefixes: list[str],
    objective: Objective,
) -> Terms:
    """The terms of some facts that are keyed at one layer."""
    view, layers, numbers = whole.view, keys.layers[facts], facts.tolist()
    request = Request.of(
        view, [whole.facts[n] for n in numbers], tuple(whole.names[n] for n in numbers)
    )
    matrices, layer = view.description.matrices[keys.component], int(layers[0])
    wordings = Wordings.of(view, request.facts, Site("resid", pos=keys.pos), prefixes)
    product = matrices[layer].output
    reading = read_wordings(view, wordings, keys.component, layer, product, ())
    write_keys = whitened(wordings.averaged(reading.keys), layers, reading.experts, {layer: moment})
    terms = Terms(keys.component, layers, reading.experts, write_keys, reading.states[:, 0])
    sizes = typical_sizes(wordings, reading)
    if request.queries.kg is not None:  # An MLP of these small models may add next to nothing.
        sizes = keys.resid_norms[facts]
        objective = replace(objective, step=STEP_ON_A_GRAPH, decay=0.0)
    in_place = terms if len(uses_of(matrices, layer)) > 1 else None
    return replace(
        terms, values=Fit(request, wordings, product, sizes, objective, (), in_place).values()
    )
