"""The confidence-gated probe set of Appendix C.1."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lmc_interp.counting import first_failed
from lmc_interp.data.facts import Fact
from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.measuring import measure
from lmc_interp.engine.metrics import Metric, correct, probability
from lmc_interp.engine.result import Result
from lmc_interp.engine.variant import Variant
from lmc_interp.errors import require_count


@dataclass(frozen=True, eq=False)
class ProbeSet:
    """The facts that pass the gates, best first, and what became of every fact.

    Attributes:
        table: One row per fact of the graph. "excluded" names the first gate that it failed.
    """

    facts: list[Fact]
    queries: Queries
    table: pd.DataFrame = field(repr=False)

    def __len__(self) -> int:
        return len(self.facts)

    def __repr__(self) -> str:
        counts = self.table["excluded"].value_counts(sort=False)
        lost = ", ".join(f"{count:,} {gate}" for gate, count in counts.items())
        return f"ProbeSet({len(self):,} of {len(self.table):,} facts; excluded: {lost})"


def confident_facts(
    model: Model,
    n: int | None = None,
    *,
    min_probability: float = 0.9,
    min_margin: float = 0.5,
    split: str = "id",
) -> ProbeSet:
    """Find the facts that a model knows well, and that begin a 2-hop query of a split.

    They are ranked by their number of such queries, then by probability, and cut off at `n`.
    The margin is the gap in probability between the top two tokens.

    Returns:
        Those `facts` with their direct `queries`, and a `table` that says why others were left out.
    """
    view = view_of(model)
    kg, atomic = view.task.graph, view.task.graph.split("atomic")
    if n is not None:
        require_count("n", n)
    chains = kg.split(split).tokens
    n_probes = kg.find(chains[:, 0], chains[:, 1]).bincount(minlength=len(atomic)).numpy()
    metrics = [correct(), probability(), Metric("margin", _margin)]
    with own_batches():
        right, chance, margin = measure(view, atomic, [Variant()], 1, metrics)[:, 0].numpy()
    gates = {
        "wrong": right == 0,
        "unsure": (chance < min_probability) | (margin < min_margin),
        "without a probe": n_probes == 0,
    }
    ranked = np.lexsort((-chance, -n_probes))
    ranked = ranked[~np.any(list(gates.values()), axis=0)[ranked]]
    gates["past the cap"] = ~np.isin(np.arange(len(atomic)), ranked[:n])
    table = pd.DataFrame(
        {
            "query": atomic.text,
            "probability": chance,
            "margin": margin,
            "probes": n_probes,
            "excluded": first_failed(gates),
        }
    )
    kept = ranked[:n].tolist()
    return ProbeSet([kg.fact(row) for row in kept], atomic[kept], table)


def _margin(result: Result) -> Float[Tensor, " query"]:
    best, second = result.answer_logits.softmax(dim=1, dtype=torch.float32).topk(2).values.T
    return best - second
