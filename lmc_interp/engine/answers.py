"""From whatever a user gives as answers to their tokens."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from lmc_interp.data.answers import Answers
from lmc_interp.data.facts import Chain, Fact
from lmc_interp.data.queries import Queries, require_in_vocabulary, token_tensor
from lmc_interp.descriptions.view import View
from lmc_interp.engine.planner import execute
from lmc_interp.engine.result import Result
from lmc_interp.engine.variant import Variant
from lmc_interp.errors import require_one_each

# One for all queries, or a list with one for each. An answer is a name, a set of aliases or a
# token id. Queries and facts stand for their true answers or, if they have none, for the model's
# own; a result stands for its predictions; and None for the true answers of the queries at hand.
AnswersLike = Queries | Result | Fact | Chain | Answers | Collection[Any] | int | Tensor | None


def answers_to(view: View, queries: Queries, given: AnswersLike) -> Answers:
    """The answers that `given` stands for in each query."""
    if given is None:
        return view.task.true_answers(queries)
    listed: Any = given
    if isinstance(given, str | set | frozenset | Fact | Chain):
        listed = [given] * len(queries)
    if isinstance(listed, Answers):
        answers = listed
    elif isinstance(listed, Result):
        view.task.queries(listed.queries)
        answers = Answers.one_each(listed.predictions)
    elif isinstance(listed, Queries) or _all_are(listed, Fact | Chain):
        answers = _of_other_queries(view, view.task.queries(listed))
    elif isinstance(listed, Tensor | Integral) or _all_are(listed, Integral):
        answers = _of_ids(torch.as_tensor(listed), len(queries), view.description.d_vocab)
    else:
        names = [aliases_in(answer) for answer in listed]
        require_one_each(len(names), "answers", len(queries))
        answers = view.task.answers(names, queries)
    require_one_each(len(answers), "answers", len(queries))
    return answers


def usual_answers(queries: Queries) -> AnswersLike:
    """The queries' true answers or, if they have none, the model's own."""
    return None if queries.have_answers else queries


def _of_other_queries(view: View, queries: Queries) -> Answers:
    if queries.have_answers:
        return view.task.true_answers(queries)
    if queries not in view.memo:
        tokens = torch.empty(len(queries), dtype=torch.long)
        for piece in execute(view, queries, [Variant()], 1, []):
            assert piece.answers is not None
            predictions = view.task.predictions(piece.rows.queries, piece.answers[0])
            tokens[piece.rows.index] = predictions.cpu()
        view.memo[queries] = Answers.one_each(tokens)
    return view.memo[queries]


def _of_ids(tokens: Int[Tensor, "*query"], n_queries: int, d_vocab: int) -> Answers:
    if tokens.ndim > 1:
        raise ValueError(f"Answers are one token per query, not shape {list(tokens.shape)}.")
    tokens = tokens.expand(n_queries) if tokens.ndim == 0 else tokens
    require_in_vocabulary(token_tensor(tokens, None), d_vocab)
    return Answers.one_each(tokens)


def aliases_in(answer: Any) -> list[str]:
    """The ways to write an answer that is given as a name, or as several."""
    aliases = list(answer) if isinstance(answer, list | tuple | set | frozenset) else [answer]
    if not _all_are(aliases, str):
        raise TypeError(f"An answer is a name, or a set of its aliases, not {answer!r}.")
    return sorted(aliases) if isinstance(answer, set | frozenset) else aliases


def _all_are(listed: Any, kind: Any) -> bool:
    return (
        isinstance(listed, Sequence) and bool(listed) and all(isinstance(x, kind) for x in listed)
    )
