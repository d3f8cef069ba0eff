"""Figures of propagation reports."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from lmc_interp.counting import Rate
from lmc_interp.editing.report import Report
from lmc_interp.plot.seeds import RATE_AXIS, measured
from lmc_interp.plot.style import INK, colours, label, styled, text


def propagation(
    reports: Report | Mapping[str, Report],
    measures: Sequence[str] | None = None,
    *,
    title: str = "Edit propagation",
) -> go.Figure:
    """Compare the rates of named reports.

    By default, the measures that any of the reports has queries for.

    Returns:
        A bar chart, with 95% intervals and with counts on hover.
    """
    named, figure = _named(reports), go.Figure()
    if measures is None:
        counted = (m for report in named.values() for m in report.measures if report.rate(m).total)
        measures = list(dict.fromkeys(counted))
    for name, colour in colours(named).items():
        rates = [named[name].rate(measure) for measure in measures]
        figure.add_bar(x=list(map(text, measures)), marker_color=colour, **_marks(name, rates))
    figure.update_xaxes(type="category").update_yaxes(RATE_AXIS, title="rate")
    return styled(figure, title)


def leakage(
    source: Report | Mapping[str, Report] | pd.DataFrame, *, title: str = "Leakage by cosine"
) -> go.Figure:
    """Show which co-resident facts an edit moves (Appendix G.2).

    It takes reports, or the table of `studies.leakage`, whose seeds are pooled.

    Returns:
        A bar chart, by their cosine with the edited fact.
    """
    if isinstance(source, pd.DataFrame):
        rows = measured(source, "leakage", "cosine", measure="moved")
        by_run = {
            run: own.groupby("cosine")[["hits", "total"]].sum() for run, own in rows.groupby("run")
        }
    else:
        bins = {name: report.leakage() for name, report in _named(source).items()}
        by_run = {name: each.set_axis([b.left for b in each.index]) for name, each in bins.items()}
    figure = go.Figure()
    for name, colour in colours(by_run).items():
        counts = by_run[name]
        lows = counts.index.tolist()
        names = [f"{low:g} to {high:g}" for low, high in zip(lows, [*lows[1:], 1], strict=True)]
        rates = [Rate(int(h), int(n)) for h, n in zip(counts["hits"], counts["total"], strict=True)]
        figure.add_bar(x=names, marker_color=colour, **_marks(name, rates))
    figure.update_xaxes(title="cosine of hidden vectors", type="category")
    return styled(figure.update_yaxes(RATE_AXIS, title="co-resident facts moved"), title)


def _named(reports: Report | Mapping[str, Report]) -> Mapping[str, Report]:
    return {"model": reports} if isinstance(reports, Report) else reports


def _marks(name: str, rates: Sequence[Rate]) -> dict[str, Any]:
    return {
        "name": label(name),
        "y": [rate.value for rate in rates],
        "error_y": {
            "array": [rate.interval[1] - rate.value for rate in rates],
            "arrayminus": [rate.value - rate.interval[0] for rate in rates],
            "color": INK,
            "thickness": 1,
        },
        "hovertext": [f"{label(name)}: {rate}" for rate in rates],
        "hoverinfo": "x+text",
    }
