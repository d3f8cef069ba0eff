"""Figures of propagation reports."""

from collections.abc import Mapping, Sequence

import plotly.graph_objects as go

from lmc_interp.editing.report import Report
from lmc_interp.plot.style import styled, text


def propagation(
    reports: Mapping[str, Report],
    measures: Sequence[str] = ("direct", "strong", "unrelated 1-hop", "unrelated 2-hop"),
    *,
    title: str = "Edit propagation",
) -> go.Figure:
    """Bars of some rates for each named report, with 95% intervals, and counts on hover."""
    figure = go.Figure()
    for measure in measures:
        rates = [report.rate(measure) for report in reports.values()]
        figure.add_bar(
            name=measure,
            x=[text(name) for name in reports],
            y=[rate.value for rate in rates],
            error_y={
                "array": [rate.interval[1] - rate.value for rate in rates],
                "arrayminus": [rate.value - rate.interval[0] for rate in rates],
            },
            hovertext=[f"{measure}: {rate}" for rate in rates],
            hoverinfo="x+text",
        )
    figure.update_xaxes(type="category").update_yaxes(title="rate", range=[0, 1.05])
    return styled(figure, title)
