"""Study 2: whether an edit carries through (§6, §8, Appendices E to G)."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.counting import Rate
from lmc_interp.data.facts import Fact
from lmc_interp.data.graph import KnowledgeGraph, split_name
from lmc_interp.editing.edit import Edits
from lmc_interp.editing.probes import editable
from lmc_interp.editing.propagation import propagation as measure
from lmc_interp.editing.report import Report
from lmc_interp.editing.rows import edit_row
from lmc_interp.editing.strength import failures_counted
from lmc_interp.engine.sweep import accuracy
from lmc_interp.localization.keys import Choice
from lmc_interp.studies.tidy import confident, rows, sample, table
from lmc_interp.zoo.checkpoint import load_checkpoint, snapshot_steps

FACTS, CONFIDENT_FACTS, HOP_FACTS = 200, 100, 100
ROW_COUNTS = (1, 4, 22)
ADDED_STEPS = (0, 1, 2)


def edit_report(
    model: Transformer, shared_with: Iterable[Transformer] = (), choose: Choice = "first"
) -> Report:
    """The paper's protocol on 200 facts: the first strength that succeeds, and 50 unrelated."""
    edits = paper_edits(model, FACTS, choose=choose)
    return measure(model, edits, shared_with=shared_with, co_resident=False)


def propagation(
    model: Transformer, shared_with: Iterable[Transformer] = (), choose: Choice = "first"
) -> pd.DataFrame:
    """Repeat the paper's main experiment (Tables 4 and 11 to 15, Figure 4).

    Args:
        model: The model to edit.
        shared_with: The models that must also answer a probe correctly: Dense, Loop and LMC.
        choose: The reading of the paper's edit site, as in `locate`.

    Returns:
        The rates of `lmc_interp.propagation`, as rows.
    """
    report = edit_report(model, shared_with, choose)
    measures = _rates(report, "direct", "strong", "weak", "unrelated 1-hop", "unrelated 2-hop")
    by_split = {"trained": "train", "held out": "id"}
    measures |= {f"strong, {name}": report.rate("strong", s) for name, s in by_split.items()}
    excluded = report.excluded.items()
    return table(rows({**measures, **{f"excluded {k}: {gate}": n for (k, gate), n in excluded}}))


def precision(model: Transformer) -> pd.DataFrame:
    """Edit more and more rows, on the model's own confident facts (Tables 5 and 16).

    The strength is searched again for each number of rows, or fixed at the median for one row.

    Returns:
        Rates by the number of rows.
    """
    facts, width = confident(model).facts, model.config.d_expert
    one_row = paper_edits(model, CONFIDENT_FACTS, facts)
    strengths = {
        "searched": None,
        "fixed": float(one_row.table.query("succeeded").strength.median()),
    }
    listed = []
    for m in (*(m for m in ROW_COUNTS if m < width), width):
        for name, strength in strengths.items() if one_row.direct.hits else [("searched", None)]:
            report = measure(
                model, paper_edits(model, CONFIDENT_FACTS, facts, m=m, strength=strength)
            )
            rates = _rates(report, *report.measures)
            listed += rows(rates, rows="all" if m == width else str(m), strength=name)
    return table(listed)


def leakage(model: Transformer) -> pd.DataFrame:
    """Count the co-resident facts that a one-row edit moves (Appendix G.2).

    Returns:
        Rates by the lower end of the bin of their cosine with the edited fact.
    """
    edits = paper_edits(model, CONFIDENT_FACTS, confident(model).facts)
    bins = measure(model, edits, unrelated=0).leakage()
    counts = zip(bins.index, bins["hits"], bins["total"], strict=True)
    return table(
        row
        for cosine, hits, total in counts
        for row in rows({"moved": Rate(int(hits), int(total))}, cosine=cosine.left)
    )


def hops(model: Transformer, choose: Choice = "first") -> pd.DataFrame:
    """Follow edits through two and three hops, also with added steps (§8).

    Returns:
        Rates by the length of the chain and the hop that is edited.
    """
    config, edits, listed = model.config, paper_edits(model, HOP_FACTS, choose=choose), []
    can_add = config.looped and config.shared_memory and config.memory_steps is None
    strong: dict[tuple[int, int, int], Rate] = {}
    for added in ADDED_STEPS if can_add else (0,):
        longer = model.with_steps(config.n_steps + added) if added else model
        for length in range(2, min(model.graph.hops, 3) + 1):
            keys = {"added steps": added, "hops": length}
            splits = {name: model.graph.split(split_name(name, length)) for name in ("id", "ood")}
            scores = {n: accuracy(longer, sample(q, 1000)) for n, q in splits.items() if len(q)}
            listed += rows(scores, **keys)
            for hop in range(1, length + 1):
                report = measure(
                    longer, edits, hop=hop, hops=length, unrelated=0, co_resident=False
                )
                strong[added, length, hop] = report.strong
                listed += rows(_rates(report, "direct", "strong"), **keys, **{"edited hop": hop})
    if (0, 3, 1) in strong:
        fall = strong[0, 2, 1].value - strong[0, 3, 1].value
        listed += rows({"fall with a third hop": fall, "strong as trained": strong[0, 3, 1]})
    if (2, 3, 1) in strong:
        listed += rows({"strong with two more steps": strong[2, 3, 1]})
    return table(listed)


def editability(
    run: str | Path, steps: Iterable[int] | None = None, device: str = "cpu"
) -> pd.DataFrame:
    """See when in training edits begin to propagate.

    Args:
        run: A run's folder, or with `steps` a shipped model's name.
        steps: Which snapshots; by default all in the folder.
        device: Where to run them.

    Returns:
        Accuracy and propagation at each snapshot of the run.
    """
    listed = []
    for step in snapshot_steps(Path(run)) if steps is None else steps:
        model = load_checkpoint(run, step=step, device=device)
        splits = {name: sample(model.graph.split(name), 1000) for name in ("atomic", "id", "ood")}
        scores = {
            name: accuracy(model, queries) for name, queries in splits.items() if len(queries)
        }
        listed += rows(
            scores | _rates(edit_report(model), "direct", "strong", "unrelated 1-hop"), step=step
        )
    if not listed:
        raise ValueError(f"{run} has no snapshots. Train with snapshot_every, or give `steps`.")
    return table(listed)


def drawn_edits(
    kg: KnowledgeGraph, most: int, among: Iterable[Fact] | None = None
) -> tuple[list[Fact], list[str]]:
    """What `sample_edits` draws, or all that a small graph has."""
    facts, tails = editable(kg, most, among=among)
    if not facts:
        raise ValueError("No fact of this graph has a probe, so no edit can be studied.")
    return facts, tails


def paper_edits(
    model: Transformer, most: int, among: Iterable[Fact] | None = None, **options: Any
) -> Edits:
    """Row edits at the first strength that succeeds, of the same facts in every study."""
    with failures_counted():
        return edit_row(model, *drawn_edits(model.graph, most, among), overshoot=1, **options)


def _rates(report: Report, *measures: str) -> dict[str, Rate]:
    return {name: report.rate(name) for name in measures}
