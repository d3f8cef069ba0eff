"""What the explorer shows for one choice of fact, tail, site and strength."""

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape

import pandas as pd

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.data.graph import Fact
from lmc_interp.editing.edit import Edit
from lmc_interp.editing.propagation import propagation
from lmc_interp.editing.report import Report
from lmc_interp.editing.rows import edit_row
from lmc_interp.editing.strength import failures_counted
from lmc_interp.plot.style import label
from lmc_interp.sites import Site

MOST_PROBES = 40
_OPTIONS = {"only_correct": False, "only_direct": False, "co_resident": False}


@dataclass(frozen=True)
class Choice:
    """An edit to try on several models. Without a site, each uses its own default."""

    fact: Fact
    to: str
    site: Site | None

    def edit(self, model: Transformer) -> Edit:
        """The edit at the first strength that succeeds."""
        with failures_counted():
            return edit_row(model, self.fact, to=self.to, key_at=self.site, overshoot=1)

    def code(self, names: list[str], scale: float, loading: str) -> str:
        """The lines that give the same reports."""
        fact = f"li.Fact({self.fact.head!r}, {self.fact.relation!r}, {self.fact.tail!r})"
        site = "" if self.site is None else f", key_at=li.{self.site!r}"
        options = ", ".join(f"{name}={value}" for name, value in _OPTIONS.items())
        return (
            f"fact, reports = {fact}, {{}}\n"
            f"for name in {names!r}:\n"
            f"    model = {loading}\n"
            f"    edit = li.edit_row(model, fact, to={self.to!r}{site}, overshoot=1)\n"
            f"    reports[name] = li.propagation(\n"
            f"        model, edit.at(scale={scale:g}), {options}\n"
            f"    )"
        )


def measure(model: Transformer, edit: Edit, scale: float) -> Report:
    """The report of the edit at a multiple of its strength, whether or not it takes."""
    return propagation(model, edit.at(scale=scale), **_OPTIONS)  # type: ignore[arg-type]


def answers_html(edits: Mapping[str, Edit], reports: Mapping[str, Report]) -> str:
    """The models side by side: where each is edited, and every answer before and after."""
    columns = {label(name): _column(edits[name], report) for name, report in reports.items()}
    table = pd.DataFrame(columns).to_html(escape=False, border=0, classes="lmc-answers")
    return (
        "<style>.lmc-answers th, .lmc-answers td { padding: 0 .8em; text-align: left; "
        f"line-height: 1.7 }} .lmc-answers thead th {{ border-bottom: 1px solid #999 }}</style>{table}"
    )


def _column(edit: Edit, report: Report) -> dict[str, str]:
    terms, kg = edit.terms, report.queries.kg
    assert kg is not None
    matrix = f"expert {int(terms.experts)}" if terms.component == "memory" else "MLP"
    cells = {"routed to": f"{matrix}, layer {int(terms.layers)}"}
    cells["strength"] = f"{float(edit.strengths):.3g}" if edit.succeeded else "none succeeds"
    rows = report.rows
    asked = rows[rows["kind"].isin(["direct", "probe"])].head(1 + MOST_PROBES)
    # The queries that the edit implies an answer to come first.
    asked = asked.sort_values("excluded", na_position="first", kind="stable")
    for row, query in zip(
        asked.itertuples(), report.queries[asked.index.to_numpy().copy()].text, strict=True
    ):
        if pd.isna(row.excluded):
            before, expected, after = map(
                escape, kg.vocab.decode([row.before, row.expected, row.after])
            )
            mark, colour = ("✓", "#007a5a") if row.after == row.expected else ("✗", "#c2500a")
            cells[f"{escape(query)} ⇒ {expected}"] = (
                f'{before} → <b style="color:{colour}">{after} {mark}</b>'
            )
    for name in ("strong", "unrelated 1-hop", "unrelated 2-hop"):
        cells[name] = str(report.rate(name))
    return cells
