"""The few numbers that built-in metrics need of a token's logits.

A pass keeps those and lets the logits go, so it can hold many variants of a model with a large
vocabulary. If the metrics only compare some tokens' logits, no others are computed.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.description import Description
from lmc_interp.descriptions.twin import Twin
from lmc_interp.devices import sent
from lmc_interp.tasks.task import Task

# The predicted token, and then the score of each of `Digest.tokens`. NaN if the logits overflowed.
Digested = Float[Tensor, "*variant entry 1+n"]
TOP, SCORES = 0, slice(1, None)


@dataclass(frozen=True, eq=False)
class Digest:
    """What to keep for each of some entries, which are queries or tokens that follow them.

    Attributes:
        queries: The query of each.
        tokens: Those to score.
        needs_top: Whether the predicted token is needed.
        is_normalised: Whether the scores are log probabilities, and not logits.
    """

    task: Task
    queries: Queries
    tokens: Int[Tensor, "entry n"]
    needs_top: bool
    is_normalised: bool

    def __getitem__(self, entries: Int[Tensor, " chosen"]) -> Digest:
        queries = self.queries.like(self.queries.tokens.index_select(0, entries))
        return replace(self, queries=queries, tokens=self.tokens.index_select(0, entries))

    @property
    def is_narrow(self) -> bool:
        """Whether the logits of its own tokens are enough."""
        return not self.needs_top and not self.is_normalised

    def of(self, logits: Float[Tensor, "entry d_vocab"]) -> Digested:
        """From all the logits."""
        precise = torch.promote_types(logits.dtype, torch.float32)
        scores = logits.log_softmax(dim=1, dtype=precise) if self.is_normalised else logits
        top = self.task.predictions(self.queries, logits.detach()) if self.needs_top else None
        return _joined(logits, top, scores.gather(1, sent(self.tokens, logits.device)))

    def of_own_tokens(self, logits: Float[Tensor, "entry n"]) -> Digested:
        """From the logits that a model gives while `narrowing` is in force."""
        return _joined(logits, None, logits)

    def narrowing(self, twin: Twin, description: Description) -> AbstractContextManager[object]:
        """Within it the head takes one token for each entry, and gives only that entry's logits.

        Whatever the model then does to each logit, such as scaling or capping it, still happens.
        """
        assert description.head is not None
        assert description.unembedding is not None
        head = twin.to_call(description.unembedding.rpartition(".")[0])

        def own_logits(_: object, x: Float[Tensor, "*entry d_model"]) -> Float[Tensor, "*entry n"]:
            tokens, bias = sent(self.tokens, head.weight.device), getattr(head, "bias", None)
            states = x.flatten(end_dim=-2).to(tokens.device)
            logits = einsum(states, head.weight[tokens], "entry d, entry n d -> entry n")
            return (logits if bias is None else logits + bias[tokens]).unflatten(0, x.shape[:-1])

        return twin.wrapping(description.head, own_logits)


def _joined(logits: Tensor, top: Int[Tensor, " entry"] | None, scores: Tensor) -> Digested:
    """float32 holds any token's id exactly."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    first = scores.new_zeros(len(scores)) if top is None else top.to(scores.dtype)
    first = first.where(logits.detach().amax(dim=1) < torch.inf, torch.nan)
    return torch.cat([first[:, None], scores], dim=1)
