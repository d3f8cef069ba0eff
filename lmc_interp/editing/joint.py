"""One edit that holds many facts."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from lmc_interp.data.facts import Fact, listed_facts
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.editing.background import Background
from lmc_interp.editing.bystanders import trained_on
from lmc_interp.editing.corpus import Cache, Corpus
from lmc_interp.editing.edit import FORGOTTEN, Edit
from lmc_interp.editing.exemplars import edit_by_exemplars
from lmc_interp.editing.finetuning import finetuned
from lmc_interp.editing.request import Names, Request, Tails, tails_for
from lmc_interp.editing.spreading import METHODS, Spared, spread
from lmc_interp.editing.strength import check_overshoot, warn_of_failures
from lmc_interp.editing.write_sites import WriteSite, the_first
from lmc_interp.errors import require_count, unknown
from lmc_interp.sites import Site

MethodName = Literal["default", "memit", "alphaedit", "finetune"]


def edit_jointly(
    model: Model,
    facts: Fact | Iterable[Fact],
    to: Tails | None = None,
    *,
    method: MethodName = "default",
    key_at: Site | str | None = None,
    preserve: QueriesLike | None = None,
    after: Edit | None = None,
    corpus: Corpus | None = None,
    corpus_tokens: int = 100_000,
    cache: str | Path | None = None,
    overshoot: float | None = None,
    refine: int = 4,
) -> Edit:
    """Give many facts new tails with one change of weights.

    Args:
        model: The model, which is untouched. Edits that are baked into it are spared.
        facts: One that is given two tails is an error.
        to: The new tail of each, or one for all. Without it, the model is taught the facts as
            they stand, which may be new to it.
        method: Ours, or a published one.
        key_at: The matrices to write to, and the token whose key is used. In text, by default
            some early layers, at the subject's last token. On a graph it is
            as in `edit_row`; of several MLPs, all facts use the median of their own.
        preserve: Queries whose answers should stay. On a graph, by default the atomic facts and a
            sample of the training compositions.
        after: An earlier edit of this model to build on. The result holds it too, and spares its
            facts. Those that are edited again lose their earlier writes.
        corpus: Ordinary text, on which a language model is to stay as it is: a text, Parquet or
            JSON Lines file, a dataset or its "name:config", or some texts. By default the model
            writes its own.
        corpus_tokens: How much of the corpus to read.
        cache: The folder that keeps that text and its statistics; by default one in Hugging
            Face's cache.
        overshoot: Multiplies all the writes. By default 1.2 for our method on a graph, and else 1.
        refine: For our method on a graph, the most rounds of gradient steps that win back other
            answers.

    Returns:
        One `Edit`. Its `table` says which facts took.
    """
    listed = listed_facts(facts)
    names = tuple(fact.answers for fact in listed) if to is None else tails_for(listed, to)
    background = Background(corpus, corpus_tokens, Cache(cache))
    return _edit(
        model, listed, names, method, key_at, preserve, after, background, overshoot, refine
    )


def forget(
    model: Model,
    facts: Fact | Iterable[Fact],
    *,
    key_at: Site | str | None = None,
    preserve: QueriesLike | None = None,
    after: Edit | None = None,
    corpus: Corpus | None = None,
    corpus_tokens: int = 100_000,
    cache: str | Path | None = None,
) -> Edit:
    """Make the tails of some facts unlikely, with no other in their place.

    The arguments are `edit_jointly`'s. This hides an answer from prompts like the fact's own. It
    does not remove what the weights know.

    Returns:
        One `Edit`.
    """
    listed, background = listed_facts(facts), Background(corpus, corpus_tokens, Cache(cache))
    names = ((FORGOTTEN,),) * len(listed)
    return _edit(model, listed, names, "default", key_at, preserve, after, background, None, 0)


@torch.inference_mode(False)
def _edit(
    model: Model,
    facts: tuple[Fact, ...],
    names: Names,
    method: MethodName,
    key_at: Site | str | None,
    preserve: QueriesLike | None,
    after: Edit | None,
    background: Background,
    overshoot: float | None,
    refine: int,
) -> Edit:
    if method not in (known := [*METHODS, "finetune"]):
        raise unknown("method", method, known)
    check_overshoot(1 if overshoot is None else overshoot)
    require_count("refine", refine, least=0)
    if method == "finetune" and preserve is not None:
        raise ValueError(
            "Fine-tuning spares facts only by its small steps, so takes no `preserve`."
        )
    view = view_of(model)
    facts, earlier = _built_on(after, facts, names)
    request = Request.of(view, facts, names).distinct()
    spared = _spared(request, preserve, earlier, background)
    at = WriteSite.of(request, key_at, METHODS[method].layers if method in METHODS else the_first)
    if method == "finetune":
        edit = finetuned(request, at, earlier, overshoot or 1.0)
    elif method == "default" and request.queries.kg is not None and not request.forgets.any():
        edit = edit_by_exemplars(request, at, spared, overshoot, refine)
    else:
        edit = spread(request, at, METHODS[method], spared).strengthened(
            torch.full((len(request.facts),), overshoot or 1.0)
        )
    succeeded = request.succeeds(*earlier, edit)
    warn_of_failures(succeeded, "`edit.table` says which.", stacklevel=5)
    edit = replace(edit, succeeded=succeeded)
    return earlier[0].then(edit) if earlier else edit


def _built_on(
    after: Any, facts: tuple[Fact, ...], names: Names
) -> tuple[tuple[Fact, ...], list[Edit]]:
    """The facts as they were before an earlier edit, and that edit without them."""
    if after is None:
        return facts, []
    if not isinstance(after, Edit):
        raise TypeError(f"`after` takes one edit, not {type(after).__name__}.")
    before = {(fact.head, fact.relation): fact for fact in after.facts}
    again = {(fact.head, fact.relation) for fact in facts}
    kept = [number for number, query in enumerate(before) if query not in again]
    return tuple(before.get((f.head, f.relation), f) for f in facts), [after.part(kept)]


def _spared(
    request: Request, preserve: QueriesLike | None, earlier: list[Edit], background: Background
) -> Spared:
    view, kg = request.view, request.queries.kg
    edited = {(fact.head, fact.relation) for fact in request.facts}
    baked = [Fact(*edit) for edit in view.baked_edits if edit[:2] not in edited]
    facts = baked + [fact for edit in earlier for fact in edit.facts]
    preserved: Queries | None = None if preserve is None else view.task.queries(preserve)
    if kg is not None:
        if background.corpus is not None:
            raise ValueError("A model with a graph takes no corpus. Give it queries to `preserve`.")
        preserved = trained_on(kg) if preserved is None else preserved
        preserved = preserved[
            ~torch.isin(preserved.facts_used, request.rows[request.rows >= 0]).any(dim=1)
        ]
    return Spared(background, preserved, earlier, facts)
