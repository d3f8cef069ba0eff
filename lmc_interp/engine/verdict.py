"""What a model's logits make of some answers."""

from dataclasses import dataclass

from jaxtyping import Bool, Float, Int
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Verdict:
    """Of a query's several right answers, any may be said, and the likeliest one is scored.

    Attributes:
        first: The first token of each answer.
        scores: Those tokens' scores, as a `Digest` has them.
        later: What `Later` has for each answer; None if they have no later tokens.
    """

    first: Int[Tensor, "query answer"]
    scores: Float[Tensor, "query answer"]
    later: Float[Tensor, "query answer 2"] | None

    def is_said(self, predictions: Int[Tensor, " query"]) -> Bool[Tensor, " query"]:
        """Whether greedy generation, which starts with these tokens, would start with an answer."""
        matches = self.first == predictions[:, None]
        return (matches if self.later is None else matches & (self.later[..., 1] == 0)).any(dim=1)

    @property
    def score(self) -> Float[Tensor, " query"]:
        """The first token's score, plus the later ones' log probabilities.

        So the difference between two answers is that of their log probabilities.
        """
        return (self.scores if self.later is None else self.scores + self.later[..., 0]).amax(dim=1)
