"""How much an edit disturbs a language model on ordinary text."""

import math
from collections.abc import Sequence

from jaxtyping import Int
from torch import Tensor

from lmc_interp.data.answers import Answers
from lmc_interp.descriptions.view import View
from lmc_interp.editing.corpus import Cache, Corpus, corpus_blocks, own_text
from lmc_interp.editing.report import Perplexity
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.metrics import Metric, log_probability
from lmc_interp.engine.sweep import score_in_parts


def perplexity_of(
    view: View, edits: Sequence[Intervention], text: Corpus | None, n_tokens: int
) -> Perplexity:
    """On the user's text, or on other text of the model's own than an edit's corpus has."""
    if text is None:
        text = own_text(view, n_tokens, Cache(), seed=1)
    tokens = corpus_blocks(view, text, n_tokens).tokens
    if tokens.shape[1] < 2:
        raise ValueError("Perplexity needs a text of two tokens or more.")
    metric, count = log_probability_of_rests(tokens), tokens[:, 1:].numel()
    totals = (
        score_in_parts(view, tokens[:, :1], *acting, metric=metric).sum() for acting in ((), edits)
    )
    before, after = (math.exp(-total / count) for total in totals)
    return Perplexity(before, after, count)


def log_probability_of_rests(tokens: Int[Tensor, "block token"]) -> Metric:
    """The metric for queries that are each block's first token."""
    return log_probability(Answers.of([[rest] for rest in tokens[:, 1:].tolist()]))
