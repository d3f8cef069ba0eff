"""The map of edit site by strength, which §8 leaves undone."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.counting import Rate
from lmc_interp.editing.propagation import propagation
from lmc_interp.editing.rank_one import edit_whitened
from lmc_interp.editing.report import Report
from lmc_interp.editing.rows import edit_row
from lmc_interp.editing.strength import failures_counted
from lmc_interp.sites import Site
from lmc_interp.studies.edits import drawn_edits
from lmc_interp.studies.tidy import Row, rows, sample, table

OPERATORS: dict[str, Callable[..., Any]] = {"row": edit_row, "whitened": edit_whitened}
UNRELATED_FACTS = 40
COLLATERAL_BUDGETS = (0.005, 0.02)
SETTING = ["operator", "component", "layer", "scale"]


def edit_map(
    model: Transformer, n_facts: int = 80, scales: Sequence[float] = (1, 2, 4)
) -> pd.DataFrame:
    """Try every MLP and memory read as the edit site, with the row and the whitened edit.

    "strong" and "collateral" (40 unrelated facts) count all edits, and "strong, gated" those that
    took. The facts are in two halves, so that a setting can be chosen on one and judged on the
    other.

    Args:
        model: The model.
        n_facts: How many facts to edit, each alone.
        scales: Multiples of each edit's first strength that succeeds.

    Returns:
        Rates by operator, component, layer, scale and half.
    """
    kg, config = model.graph, model.config
    facts, tails = drawn_edits(kg, n_facts)
    unrelated = sample(kg.split("atomic"), UNRELATED_FACTS)
    sites = [Site("mlp", layer=layer) for layer in range(config.n_layers)]
    sites += [Site("memory", layer=layer) for layer in config.memory_layers]
    listed = []
    for operator, make in OPERATORS.items():
        for site in sites:
            with failures_counted():
                edits = make(model, facts, tails, key_at=site, overshoot=1)
            for scale in scales:
                scaled = edits.at(scale=scale)
                report = propagation(
                    model, scaled, unrelated=unrelated, co_resident=False, only_direct=False
                )
                setting = (operator, site.component, site.layer, scale)
                listed += _halves(report, dict(zip(SETTING, setting, strict=True)))
    return table(listed)


def equal_collateral(edit_map: pd.DataFrame) -> pd.DataFrame:
    """Compare edits that do equal damage, from one model's `edit_map`.

    The layer and strength are the best within the budget on the first half of the facts, and the
    figures are those of the second half. Where nothing is within it, there is no row.

    Returns:
        The rates of each operator and component, within each budget of collateral.
    """
    first = edit_map[edit_map["half"] == 0].pivot(index=SETTING, columns="measure", values="value")
    second = edit_map[edit_map["half"] == 1].drop(columns="half")
    listed: list[Row] = []
    for budget in COLLATERAL_BUDGETS:
        within = first.loc[first["collateral"] <= budget, "strong"].dropna()
        best = within.groupby(["operator", "component"]).idxmax()
        chosen = pd.DataFrame(best.tolist(), columns=SETTING).astype(second[SETTING].dtypes)
        listed += [{"budget": budget, **row} for row in chosen.merge(second).to_dict("records")]
    return table(listed)


def _halves(report: Report, setting: Row) -> list[Row]:
    counted = report.rows[report.rows["excluded"].isna()]
    edit, kind, before, expected, after = (
        counted[name].to_numpy() for name in ("edit", "kind", "before", "expected", "after")
    )
    right = after == expected
    took = pd.Index(edit).isin(edit[(kind == "direct") & right])
    measures = {
        "direct": (right, kind == "direct"),
        "strong": (right, kind == "probe"),
        "strong, gated": (right, (kind == "probe") & took),
        "collateral": (after != before, kind == "unrelated 1-hop"),
    }
    listed = []
    for half in (0, 1):
        own = edit % 2 == half
        rates = {name: Rate.of(hit[among & own]) for name, (hit, among) in measures.items()}
        listed += rows(rates, **setting, half=half)
    return listed
