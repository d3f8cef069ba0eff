"""The report's opening: the answer in five sentences, with figures from the tables."""

from collections.abc import Mapping

import pandas as pd

from lmc_interp.studies.summaries import described
from lmc_interp.studies.verdicts import Figure

PAPER_SIZES = {"parameters": 86_116_096, "width": 768, "facts": 40_000}
# A layer at which fewer answers than this follow a whole new bridge comes too late for one.
STILL_USED = 0.5


def the_answer(tables: Mapping[str, pd.DataFrame]) -> str | None:
    """None unless all four models are there. It words the measurements, whatever they are."""

    def rows(study: str, run: str, measure: str = "strong") -> pd.DataFrame:
        return Figure(study, run, measure).rows(tables)

    cells = ("dense", "loop", "dense-mem", "lmc")
    if any(rows("timing", run, "state, strong").empty for run in cells):
        return None
    first = {run: described(rows("propagation", run)) for run in cells}
    largest = {run: described(rows("propagation_largest", run)) for run in cells}
    last = {run: _last_useful_layer(rows("timing", run, "state, strong")) for run in cells}
    size = {name: rows("training", "lmc", name)["value"].iloc[0] for name in PAPER_SIZES}
    return (
        "The paper claims that an edited fact carries through 2-hop questions only in a model with "
        "a memory: 0.71–0.96 of answers follow there, and 0.30 or less elsewhere. "
        f"Here {first['lmc']} follow in LMC, and {first['dense-mem']} in Dense+Mem. "
        f"In Loop, which has no memory, {first['loop']} follow if the edit is made at the first "
        f"layer that knows the answer, and {largest['loop']} if it is made at the largest "
        "activation; the paper does not say which it did. "
        f"A whole new intermediate entity is still used after {last['lmc']} of LMC and "
        f"{last['loop']} of Loop, and the figure shows how much of that an edit at each depth "
        "achieves. "
        f"This LMC has {size['parameters']:,.0f} parameters, a width of {size['width']:,.0f} and "
        f"{size['facts']:,.0f} facts, where the paper's has {PAPER_SIZES['parameters']:,}, "
        f"{PAPER_SIZES['width']} and {PAPER_SIZES['facts']:,}."
    )


def _last_useful_layer(rows: pd.DataFrame) -> str:
    means = rows.groupby("layer")["value"].mean()
    used = means.index[means > STILL_USED]
    return f"layer {used.max()}" if len(used) else "no layer"
