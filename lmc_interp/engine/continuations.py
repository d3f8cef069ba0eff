"""Answers of several tokens, which are scored by feeding the model all but their last.

Each later token is then judged given the right ones before it. If each is the top one, the
answer is just what greedy generation would give.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.data.answers import NO_TOKEN, Answers, padded_on_the_right
from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.description import Description
from lmc_interp.devices import sent
from lmc_interp.engine.digest import SCORES, TOP, Digest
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
        turns = self.tokens[rows.index].unbind(dim=1)
        widths = [int((turn != NO_TOKEN).sum(dim=1).max()) for turn in turns]
        return [turn[:, :n] for turn, n in zip(turns, widths, strict=True) if n]

    @staticmethod
    def fed(answers: Int[Tensor, "row token"]) -> Int[Tensor, "row token-1"]:
        """Each answer without its last token."""
        return answers[:, :-1].where(answers[:, 1:] != NO_TOKEN, NO_TOKEN)

    def of_answers(
        self, later: Later, answers: Answers, numbers: Int[Tensor, "query answer"]
    ) -> Float[Tensor, "query answer 2"] | None:
        """The part of `later` that is about these of some answers; None if all are one token."""
        if answers not in self.turns:
            return None
        return later.gather(1, self.turns[answers][numbers][..., None].expand(-1, -1, 2))

    def later(self, by_turn: list[Float[Tensor, "variant row 2"]], first: Tensor) -> Later:
        """What `split_answers` found in the first turns, with zeros for all others."""
        precise = torch.promote_types(first.dtype, torch.float32)
        zeros = first.new_zeros(*first.shape[:2], 2, dtype=precise)
        unused = [zeros] * (self.tokens.shape[1] - len(by_turn))
        return torch.stack([zeros, *by_turn, *unused], dim=2)


def with_later_tokens(digest: Digest, rows: Rows, answers: Int[Tensor, "row token"]) -> Digest:
    """From an entry for each row to one for each scored token, which scores what should follow."""
    row, step = rows.scored
    tokens = digest.tokens[row].where(step[:, None] == 0, answers[row, step, None])
    return replace(digest[row], tokens=tokens)


def split_answers(
    found: Float[Tensor, "variant entry width"],
    rows: Rows,
    answers: Int[Tensor, "row token"],
    *,
    is_digested: bool = False,
) -> tuple[Float[Tensor, "variant row width"], Float[Tensor, "variant row 2"]]:
    """A pass's answers at the answer position, and what the others make of the later tokens."""
    row, step = rows.scored
    [first], [later] = (step == 0).nonzero(as_tuple=True), (step > 0).nonzero(as_tuple=True)
    first, later, wanted, row = (
        sent(index, found.device)
        for index in (first, later, answers[row[later], step[later]], row[later])
    )
    rest = found.index_select(1, later)
    if is_digested:
        top, chances = rest[..., TOP], rest[..., SCORES][..., 0]
        chances = chances.where(~top.isnan(), torch.nan)
    else:
        every = F.log_softmax(rest, dim=2, dtype=torch.promote_types(rest.dtype, torch.float32))
        top, chances = (
            rest.argmax(dim=2),
            every.gather(2, wanted.expand(len(rest), -1)[..., None])[..., 0],
        )
    judged = torch.stack([chances, (top != wanted).to(chances.dtype)], dim=2)
    totals = judged.new_zeros(len(found), len(rows), 2).index_add(1, row, judged)
    return found.index_select(1, first), totals


def require_room(description: Description, queries: Queries, n_tokens: int, what: str) -> None:
    """Refuse queries behind which so many more tokens would not fit the model's context."""
    needed, limit = queries.tokens.shape[1] + n_tokens, description.most_tokens
    if limit and needed > limit:
        raise ValueError(
            f"The query {queries.longest} and {what} need {needed:,} tokens; the limit is "
            f"{limit:,}."
        )
