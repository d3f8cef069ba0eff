"""What a forward pass is asked for, and which shortcuts it may take."""

from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor

from lmc_interp.descriptions.twin import Twin
from lmc_interp.descriptions.view import View
from lmc_interp.engine.donation import Donated
from lmc_interp.engine.hooks import Recorded
from lmc_interp.engine.place import Place
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.variant import PLAIN, Variant

# At the tokens that `Rows.is_scored` marks, row by row: without continuations, one for each row.
AnswerLogits = Float[Tensor, "variant scored d_vocab"]
Outcome = tuple[AnswerLogits | None, Recorded]


@dataclass(frozen=True)
class Shortcuts:
    """With none of these, a pass is one ordinary call of the model.

    Attributes:
        stops_early: A pass that needs no logits ends at the last place that it records.
        unembeds_answers: Only the answer positions reach the unembedding.
        resumes: A variant starts at the first layer and position that it can change.
        shares_tokens: The model runs stage by stage, on a tree of the distinct tokens.
    """

    stops_early: bool = False
    unembeds_answers: bool = False
    resumes: bool = False
    shares_tokens: bool = False


@dataclass(frozen=True, eq=False)
class Pass:
    """Every variant on every row.

    Attributes:
        twin: What runs. It has the variants' lesions, which are the same for all.
        record: The places to record.
        donated: What the actions' donors gave.
        needs_logits: If not, only the recordings are wanted.
        cache: The model's keys and values of the rows' cached columns, to which it adds.
        kept: For passes that differ only in their variants' values and rows reached, as the steps
            of a fit do: where the first leaves its baseline for the others.
    """

    view: View
    twin: Twin
    rows: Rows
    variants: list[Variant]
    record: list[Place]
    donated: Donated
    needs_logits: bool = True
    cache: Any = None
    kept: dict[str, Any] | None = None

    @property
    def common(self) -> Variant:
        """What acts in all the variants. The run under it alone is the baseline."""
        return self.variants[0].common or PLAIN
