"""What a forward pass is asked for, and which shortcuts it may take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor

from lmc_interp.descriptions.twin import Twin
from lmc_interp.descriptions.view import View
from lmc_interp.engine.digest import Digest
from lmc_interp.engine.donation import Donated
from lmc_interp.engine.hooks import Recorded
from lmc_interp.engine.place import Place
from lmc_interp.engine.rows import Rows
from lmc_interp.engine.variant import PLAIN, Variant

# The logits, or their digest, at the tokens that `Rows.scored` lists. Without continuations there
# is one for each row.
PassAnswers = Float[Tensor, "variant entry width"]
Outcome = tuple[PassAnswers | None, Recorded]


@dataclass(frozen=True)
class Shortcuts:
    """With none of these, a pass is one ordinary call of the model.

    Attributes:
        stops_early: A pass that needs no logits ends at the last place that it records.
        unembeds_answers: Only the answer positions reach the unembedding.
        narrows_head: Only the logits that a narrow digest needs are computed.
        resumes: A variant starts at the first layer and position that it can change.
        shares_tokens: The model runs stage by stage, on a tree of the distinct tokens.
    """

    stops_early: bool = False
    unembeds_answers: bool = False
    narrows_head: bool = False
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
        digest: What to keep of the logits at each scored token, if not all.
        most_rows: If set, the pass resumes, in calls of at most so many rows.
        advance: Is told how many more runs of a row under a variant are done.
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
    digest: Digest | None = None
    most_rows: int | None = None
    advance: Callable[[int], object] = lambda count: None

    @property
    def common(self) -> Variant:
        """What acts in all the variants. The run under it alone is the baseline."""
        return self.variants[0].common or PLAIN
