"""What a model's logits make of some answers."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.devices import finest_dtype


@dataclass(frozen=True, eq=False)
class Verdict:
    """Of a query's several right answers, any may be said, and the likeliest one is scored.

    Attributes:
        first: The first token of each answer.
        later: What `Later` has for each answer; None if they have no later tokens.
    """

    logits: Float[Tensor, "query d_vocab"]
    first: Int[Tensor, "query answer"]
    later: Float[Tensor, "query answer 2"] | None

    def is_said(self, predictions: Int[Tensor, " query"]) -> Bool[Tensor, " query"]:
        """Whether greedy generation, which starts with these tokens, would start with an answer."""
        matches = self.first == predictions.to(self.first)[:, None]
        return (matches if self.later is None else matches & (self.later[..., 1] == 0)).any(dim=1)

    @property
    def logit(self) -> Float[Tensor, " query"]:
        """The first token's logit, plus the later ones' log probabilities.

        So the difference between two answers is that of their log probabilities.
        """
        first = self.logits.gather(1, self.first).to(finest_dtype(self.logits.device))
        return (first if self.later is None else first + self.later[..., 0]).amax(dim=1)

    @property
    def probability(self) -> Float[Tensor, " query"]:
        """That of all the answer's tokens together."""
        first = self.logits.softmax(dim=1, dtype=self._precise).gather(1, self.first)
        return (first if self.later is None else first * self.later[..., 0].exp()).amax(dim=1)

    @property
    def log_probability(self) -> Float[Tensor, " query"]:
        """Its logarithm, which stays finite where it rounds to zero."""
        return self.logit - self.logits.to(self._precise).logsumexp(dim=1)

    @property
    def _precise(self) -> torch.dtype:
        return torch.promote_types(self.logits.dtype, torch.float32)
