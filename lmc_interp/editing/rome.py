"""ROME (Meng et al., arXiv 2202.05262): a whitened key, and a value found by gradient steps."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import overload

import torch
import torch.nn.functional as F
from huggingface_hub import cached_assets_path
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.data.answers import Answers
from lmc_interp.data.facts import Fact
from lmc_interp.data.queries import Queries
from lmc_interp.data.spans import SUBJECT
from lmc_interp.descriptions.views import Model
from lmc_interp.editing.corpus import Corpus, corpus_blocks
from lmc_interp.editing.edit import Edit, Edits
from lmc_interp.editing.request import Request, Tails
from lmc_interp.editing.strength import warn_of_failures
from lmc_interp.editing.whitening import whitened
from lmc_interp.engine.metrics import flips_to
from lmc_interp.engine.resolve import layers_of
from lmc_interp.engine.run import differentiable_run
from lmc_interp.engine.sweep import score_in_parts
from lmc_interp.errors import require_count
from lmc_interp.interventions.deltas import Origin, Terms, WeightDelta
from lmc_interp.localization.keys import Keys, matrices_of, read_keys
from lmc_interp.sites import Site, as_site
from lmc_interp.tasks.text import TextTask

# The key is averaged, and the value is fitted, over the prompt behind each of these.
PREFIXES = ("", "Here is a fact. ", "As everyone knows, ")
# What the model says of the subject in general is to stay as it was.
ESSENCE, ESSENCE_WEIGHT = "{} is a", 0.0625
# The length of the first step, and of the longest value, as multiples of the residual's.
STEP, LONGEST = 0.2, 4.0
SMALL_ENOUGH_LOSS = 0.05
TOKENS_PER_PASS = 512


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
    """Give a fact a new tail by adding C⁻¹k vᵀ / (kᵀC⁻¹k) to a value matrix.

    The value v is fitted with that change in place, so it is right for a matrix that loops too.

    Args:
        model: The model, which is untouched.
        facts: One or many. For a language model, such as `Fact("Paris", "{} is in", "France")`.
        to: The new tail, or one for each fact.
        corpus: Where the keys' covariance C comes from: a text file, a dataset's name or a list
            of texts. A model with a graph uses its atomic facts, or a list of queries.
        key_at: For a language model, by default the MLP a third of the way up, at the subject's
            last token. For a model with a graph, as in `edit_row`.
        steps: The most gradient steps.
        corpus_tokens: How much of the corpus to read.
        cache: The folder that keeps C for text; by default one in Hugging Face's cache.
    """
    require_count("steps", steps)
    require_count("corpus_tokens", corpus_tokens)
    request = Request.of(model, facts, to)
    view, essences = request.view, None
    if isinstance(view.task, TextTask):
        if corpus is None:
            raise ValueError("ROME needs a `corpus`: a text file, a dataset's name or some texts.")
        prompts, keys = _subject_keys(request, key_at)
        essences = view.task.queries([ESSENCE.format(fact.head) for fact in request.facts])
        folder = cached_assets_path("lmc_interp") if cache is None else Path(cache).expanduser()
        write_keys = whitened(view, keys, corpus_blocks(view.task, corpus, corpus_tokens), folder)
    else:
        prompts, keys = request.queries, request.keys(key_at)
        write_keys = whitened(view, keys, corpus)  # type: ignore[arg-type]
    seen = keys.hidden * keys.weights[:, None]
    write_keys /= (write_keys * seen).sum(dim=1, keepdim=True).clamp(min=1e-300)
    values = keys.resid_norms[:, None].expand(-1, view.description.d_model)
    terms = Terms(keys.component, keys.layers, keys.experts, write_keys.to(seen), values)

    per_pass = max(1, TOKENS_PER_PASS * len(terms) // prompts.tokens.numel())
    groups = torch.arange(len(terms)).split(per_pass)
    fitted = [_fitted(request, terms, group, prompts, essences, steps) for group in groups]
    terms = replace(terms, values=terms.values * torch.cat(fitted))
    own = WeightDelta(origin=Origin.of(view), terms=terms, term_of_query=torch.cat(groups))
    succeeded = score_in_parts(view, request.queries, own, metric=flips_to(request.new)).bool()
    warn_of_failures(succeeded, "Those edits change nothing.", stacklevel=4)
    edit = request.edit(terms.scaled(succeeded), terms.values.norm(dim=1) * succeeded, succeeded)
    return edit if isinstance(facts, Fact) else Edits(edit)


def _subject_keys(request: Request, key_at: Site | str | None) -> tuple[Queries, Keys]:
    """Each fact's prompts, next to each other, and their mean key."""
    view, site = request.view, as_site(key_at or "mlp")
    if site.layer is None and site.step is None:
        site = site.at(layer=view.description.n_layers // 3)
    layers = layers_of(view.description, site, list(matrices_of(view, "mlp")))
    if len(layers) > 1 or (isinstance(site.pos, int) and site.pos >= 0):
        raise ValueError(f"ROME needs one layer, and any position counted from the end: {site}.")
    prompts = view.task.queries(
        [replace(f, relation=prefix + f.relation) for f in request.facts for prefix in PREFIXES]
    )
    site = site.at(pos=SUBJECT[-1]) if site.pos is None else site
    keys, plain = read_keys(request.view, prompts, site), slice(None, None, len(PREFIXES))
    return prompts, replace(
        keys,
        hidden=keys.hidden.unflatten(0, (-1, len(PREFIXES))).mean(dim=1),
        **{
            name: getattr(keys, name)[plain]
            for name in ("layers", "experts", "weights", "resid_norms")
        },
    )


@torch.enable_grad()
def _fitted(
    request: Request,
    terms: Terms,
    facts: Int[Tensor, " fact"],
    prompts: Queries,
    essences: Queries | None,
    steps: int,
) -> Float[Tensor, "fact d_model"]:
    """Each fact's value, in residual lengths. A fact stops as soon as its own loss is small."""
    view, each = request.view, len(prompts) // len(terms)
    values = torch.zeros_like(terms.values[facts], requires_grad=True)
    optimizer = torch.optim.Adam([values], STEP / values.shape[1] ** 0.5)
    best, open_facts, essence_before = values.detach().clone(), torch.arange(len(facts)), None
    for _ in range(steps):
        chosen, count = facts[open_facts], len(open_facts)
        queries = prompts[(chosen[:, None] * each + torch.arange(each)).flatten()]
        owners = open_facts.repeat_interleave(each)
        if essences is not None:
            queries, owners = queries + essences[chosen], torch.cat([owners, open_facts])
        trial = replace(terms[facts], values=terms.values[facts] * values)
        delta = WeightDelta(origin=Origin.of(view), terms=trial, term_of_query=owners)
        targets = request.new.main[chosen.repeat_interleave(each)].tolist()
        answers = Answers.of(targets + [[(0,)]] * (len(queries) - len(targets)))
        result = differentiable_run(view, queries, delta, answers=answers)
        chances = result.verdict(answers).log_probability[: len(targets)]
        losses = -chances.to(values).view(count, each).mean(dim=1)
        essence = result.answer_logits[len(targets) :].to(values).log_softmax(dim=1)
        total = losses.sum()
        if essences is not None:
            essence_before = essence.detach() if essence_before is None else essence_before
            drift = F.kl_div(essence, essence_before[open_facts], reduction="sum", log_target=True)
            total = total + ESSENCE_WEIGHT * drift
        open_facts = open_facts[losses >= SMALL_ENOUGH_LOSS]
        if not len(open_facts):
            break
        [values.grad] = torch.autograd.grad(total, values)
        optimizer.step()
        values.data.copy_(values.data.renorm(2, 0, LONGEST))
        best[open_facts] = values.data[open_facts]
    return best
