"""The token at which a new answer parts from the old one, which a write has to change."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from lmc_interp.data.answers import NO_TOKEN, Answers
from lmc_interp.data.queries import Queries, padded_on_the_left


@dataclass(frozen=True, eq=False)
class Fork:
    """From "New York" to "New Delhi", the queries end in "New", and the tokens are the last words.

    Attributes:
        queries: Each with the tokens behind it that both answers start with.
        old: The old answer's next token; the new one's if the old answer ends there.
    """

    queries: Queries
    old: Int[Tensor, " query"]
    new: Int[Tensor, " query"]

    @classmethod
    def of(cls, queries: Queries, old: Answers, new: Answers) -> Fork:
        """For one old and one new answer to each query. If the new one is a start of the old, or
        the same, they part at its last token.
        """
        # Negative padding cuts.
        olds = F.pad(old.tokens, (0, new.tokens.shape[1] - old.tokens.shape[1]), value=NO_TOKEN)
        is_shared = (olds == new.tokens).cummin(dim=1).values
        is_shared[:, :-1] &= new.tokens[:, 1:] != NO_TOKEN
        is_shared[:, -1] = False
        if is_shared.any():
            tokens = torch.cat([queries.tokens, new.tokens.where(is_shared, queries.pad)], dim=1)
            queries = padded_on_the_left(queries.like(tokens))
        at = is_shared.sum(dim=1, keepdim=True)
        before, after = olds.gather(1, at)[:, 0], new.tokens.gather(1, at)[:, 0]
        return cls(queries, before.where(before != NO_TOKEN, after), after)
