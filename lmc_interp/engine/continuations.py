"""Answers of several tokens, which are scored by feeding the model all but their last.

Each later token is then judged given the right ones before it. If each is the top one, the
answer is just what greedy generation would give.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.data.answers import NO_TOKEN, Answers, padded_on_the_right
from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.description import Description
from lmc_interp.devices import finest_dtype
from lmc_interp.engine.rows import Rows

# Of the tokens after an answer's first: the sum of their log probabilities, and how many of them
# are not the top token. Turn 0 stands for answers of one token, and is zero.
Later = Float[Tensor, "*variant row turn 2"]


@dataclass(frozen=True, eq=False)
class Continuations:
    """The distinct long answers of each query. They take turns at following it.

    Attributes:
        tokens: Padded on the right. A query without an answer for some turn has only padding.
        turns: For each set of answers, the turn of each, counted from 1.
    """

    tokens: Int[Tensor, "query turn token"]
    turns: Mapping[Answers, Int[Tensor, " answer"]]

    @classmethod
    def of(cls, sets: Sequence[Answers]) -> Continuations | None:
        """None if every answer is one token."""
        long = [answers for answers in sets if answers.tokens.shape[1] > 1]
        if not long:
            return None
        by_query: list[dict[tuple[int, ...], int]] = [{} for _ in range(len(long[0]))]
        turns = {}
        for answers in long:
            turns[answers] = torch.tensor(
                [
                    seen.setdefault(answer, len(seen) + 1) if len(answer) > 1 else 0
                    for seen, own in zip(by_query, answers.tolist(), strict=True)
                    for answer in own
                ]
            )
        most = max(map(len, by_query))
        if not most:
            return None
        listed = [answer for seen in by_query for answer in [*seen, *[()] * (most - len(seen))]]
        return cls(padded_on_the_right(listed).unflatten(0, (-1, most)), turns)

    @property
    def width(self) -> int:
        """The most tokens that are fed."""
        return self.tokens.shape[2] - 1

    def check(self, description: Description, queries: Queries) -> None:
        """Refuse a model that cannot be fed an answer."""
        if not description.is_causal:
            query = queries[int((self.tokens[:, 0, 0] != NO_TOKEN).byte().argmax())]
            raise ValueError(
                f"The answer to {query.longest} has several tokens. This model is not causal, so "
                "it gives only one."
            )
        require_room(description, queries, self.width, "the longest answer")

    def of_rows(self, rows: Rows) -> list[Int[Tensor, "row token"]]:
        """The answers of some rows, for each turn in which any of them has one."""
        turns = self.tokens[rows.index.cpu()].unbind(dim=1)
        widths = [int((turn != NO_TOKEN).sum(dim=1).max()) for turn in turns]
        return [turn[:, :n].to(rows.index) for turn, n in zip(turns, widths, strict=True) if n]

    @staticmethod
    def fed(answers: Int[Tensor, "row token"]) -> Int[Tensor, "row token-1"]:
        """Each answer without its last token."""
        return answers[:, :-1].where(answers[:, 1:] != NO_TOKEN, NO_TOKEN)

    def later(self, by_turn: list[Float[Tensor, "variant row 2"]], logits: Tensor) -> Later:
        """What `split_logits` found in the first turns, with zeros for all others."""
        zeros = logits.new_zeros(*logits.shape[:2], 2, dtype=finest_dtype(logits.device))
        unused = [zeros] * (self.tokens.shape[1] - len(by_turn))
        return torch.stack([zeros, *(turn.to(zeros) for turn in by_turn), *unused], dim=2)


def split_logits(
    logits: Float[Tensor, "variant scored d_vocab"], rows: Rows, answers: Int[Tensor, "row token"]
) -> tuple[Float[Tensor, "variant row d_vocab"], Float[Tensor, "variant row 2"]]:
    """The logits at the answer position, and what the others make of each answer's later tokens."""
    row, step = (each.to(logits.device) for each in rows.is_scored.nonzero(as_tuple=True))
    is_later = step > 0
    later, wanted = logits[:, is_later], answers.to(row)[row[is_later], step[is_later]]
    precise = torch.promote_types(logits.dtype, torch.float32)
    chances = F.log_softmax(later, dim=2, dtype=precise)[:, torch.arange(len(wanted)), wanted]
    judged = torch.stack([chances, (later.argmax(dim=2) != wanted).to(precise)], dim=2)
    totals = judged.new_zeros(len(logits), len(rows), 2).index_add(1, row[is_later], judged)
    return logits[:, ~is_later], totals


def require_room(description: Description, queries: Queries, n_tokens: int, what: str) -> None:
    """Refuse queries behind which so many more tokens would not fit the model's context."""
    needed, limit = queries.tokens.shape[1] + n_tokens, description.most_tokens
    if limit and needed > limit:
        raise ValueError(
            f"The query {queries.longest} and {what} need {needed:,} tokens; the limit is "
            f"{limit:,}."
        )
