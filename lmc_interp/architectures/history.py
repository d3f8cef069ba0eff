"""How a model came to be."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from lmc_interp.counting import Rate

ONSET_ACCURACY = 0.1


@dataclass(frozen=True)
class History:
    """A model's training and baked changes. It is saved with the model.

    Attributes:
        recipe: The recipe that trained it, if one did.
        step: The training steps taken.
        evaluations: The rows of `curve`.
        edits: The facts baked in, as (head, relation, new tail).
        is_changed: Whether something was baked in, or the steps were changed, after the training.
        corpus: The hash of the tokens that a language model was trained on.
    """

    recipe: Mapping[str, Any] | None = None
    step: int = 0
    evaluations: tuple[Mapping[str, float], ...] = field(default=(), repr=False)
    edits: tuple[tuple[str, str, str], ...] = ()
    is_changed: bool = False
    corpus: str | None = None

    @property
    def curve(self) -> pd.DataFrame:
        """By step: the loss, and each split's accuracy with the number of queries behind it."""
        return pd.DataFrame(list(self.evaluations) or {"step": []}).set_index("step")

    @property
    def accuracy(self) -> dict[str, Rate]:
        """Each split's accuracy at the last evaluation. A model that has changed since has none."""
        return rates_in(self.last_evaluation)

    @property
    def last_evaluation(self) -> Mapping[str, float]:
        """The curve's last row, if that is still true of the model."""
        return self.evaluations[-1] if self.evaluations and not self.is_changed else {}

    @property
    def onset(self) -> int | None:
        """The first evaluated step with OOD accuracy above 0.1; None if there is none."""
        crossed = (row["step"] for row in self.evaluations if row.get("ood", 0) > ONSET_ACCURACY)
        return next(map(int, crossed), None)


def rates_in(row: Mapping[str, float]) -> dict[str, Rate]:
    """The accuracies in a row of a curve, with their counts."""
    totals = {name: int(row[f"n_{name}"]) for name in row if f"n_{name}" in row}
    totals.pop("perplexity", None)
    return {name: Rate(round(row[name] * n) if n else 0, n) for name, n in totals.items()}
