"""What the explorer shows for one choice of fact, tail, site and strength."""

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape

import pandas as pd

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.counting import Rate
from lmc_interp.data.facts import Fact
from lmc_interp.editing.edit import Edit
from lmc_interp.editing.propagation import propagation
from lmc_interp.editing.report import Report
from lmc_interp.editing.rows import edit_row
from lmc_interp.editing.strength import failures_counted
from lmc_interp.engine.metrics import prediction
from lmc_interp.engine.sweep import sweep
from lmc_interp.plot.style import label
from lmc_interp.sites import Site

MOST_PROBES = 40
RATES = ("strong", "unrelated 1-hop", "unrelated 2-hop")
_STYLE = """<style>
.lmc-answers th, .lmc-answers td { padding: 0 0.8em; text-align: left; line-height: 1.45 }
.lmc-answers thead th { border-bottom: 1px solid #999 }
</style>"""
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


def answers_html(columns: Mapping[str, dict[str, str]]) -> str:
    """The models' columns side by side."""
    table = pd.DataFrame({label(name): cells for name, cells in columns.items()})
    return _STYLE + table.to_html(escape=False, border=0, classes="lmc-answers")


def column(
    model: Transformer, edit: Edit, scale: float, report: Report, rates: Mapping[str, Rate]
) -> dict[str, str]:
    """Where a model is edited, every answer before and after, and the rates."""
    terms, names = edit.terms, model.graph.vocab.names
    matrix = f"expert {int(terms.experts)}" if terms.component == "memory" else "MLP"
    cells = {"routed to": f"{matrix}, layer {int(terms.layers)}"}
    strength = float(edit.strengths) * scale
    cells["strength"] = f"{strength:.3g}" if edit.succeeded else "none succeeds"
    asked = report.rows[report.rows["kind"].isin(["direct", "probe"])]
    asked = asked.sort_values("excluded", na_position="first", kind="stable").head(1 + MOST_PROBES)
    assert report.queries is not None
    queries = report.queries[asked.index.tolist()]
    # The report does not run a query that the edit implies no answer to.
    over = {"scale": [0, scale]}
    answers = sweep(model, queries, edit, over=over, metric=prediction()).to_numpy().astype(int)
    for row, query, before, after in zip(asked.itertuples(), queries.text, *answers, strict=True):
        old, new = escape(names[before]), escape(names[after])
        if pd.notna(row.excluded):
            cells[f"<small>{escape(query)} ({row.excluded})</small>"] = (
                f"<small>{old} → {new}</small>"
            )
            continue
        mark, colour = ("✓", "#007a5a") if after == row.expected else ("✗", "#c2500a")
        title = f"{escape(query)} ⇒ {escape(names[row.expected])}"
        cells[title] = f'{old} → <b style="color:{colour}">{new} {mark}</b>'
    return cells | {name: str(rates[name]) for name in RATES}
