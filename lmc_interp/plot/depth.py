"""The figure of propagation against the depth of an edit's key."""

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lmc_interp.plot.seeds import RATE_AXIS, measured
from lmc_interp.plot.style import FAINT, INK, colours, label, styled

# The range of strong propagation over the paper's five seeds (Tables 12 and 13).
PAPER_PROPAGATION = {
    "dense": (0, 0.033),
    "loop": (0.039, 0.297),
    "dense-mem": (0.713, 0.955),
    "lmc": (0.778, 0.919),
}


def depth(
    table: pd.DataFrame, timing: pd.DataFrame | None = None, *, title: str = "Propagation by depth"
) -> go.Figure:
    """Show how far the paper's edit carries through, by the layer at which its key is taken.

    Args:
        table: From `studies.edit_map`. A model is edited in its memory if it has one.
        timing: From `studies.timing`, to show until which layer a new bridge is still used.
        title: The figure's title.

    Returns:
        A panel for each run, with a dot for each seed and, for the four models, the paper's range.
    """
    rows = measured(table, "edit_map", "operator", "component", "layer", measure="strong, gated")
    rows = rows[(rows["operator"] == "row") & (rows["scale"] == rows["scale"].min())]
    if timing is not None:
        timing = measured(timing, "timing", "layer", measure="state, strong")
    palette = colours(rows["run"], variants=True)
    n_columns = min(2, len(palette))
    n_rows = -(-len(palette) // n_columns)
    figure = make_subplots(
        n_rows,
        n_columns,
        shared_xaxes="all",
        shared_yaxes="all",
        subplot_titles=[label(run) for run in palette],
        horizontal_spacing=0.04,
        vertical_spacing=0.24 / n_rows,
    )
    ends = [-0.5, rows["layer"].max() + 0.5]
    for number, (run, colour) in enumerate(palette.items()):
        where = {"row": 1 + number // n_columns, "col": 1 + number % n_columns}
        own = rows[rows["run"] == run]
        own = own[own["component"] == "memory"] if own["component"].eq("memory").any() else own
        traces = [] if run not in PAPER_PROPAGATION else [_band(ends, *PAPER_PROPAGATION[run])]
        if timing is not None and len(window := timing[timing["run"] == run]):
            traces.append(
                _line(
                    window, "a whole new bridge", line={"color": INK, "dash": "dot", "width": 1.5}
                )
            )
        traces += [_line(own, "the paper's edit", line_color=colour), _seeds(own, colour)]
        for trace in traces:
            figure.add_trace(trace, **where)
    named = set()
    for trace in figure.data:  # Each kind of trace is in the legend once.
        trace.showlegend = trace.name is not None and trace.name not in named
        named.add(trace.name)
    figure.update_xaxes(range=ends, dtick=2, tick0=0).update_xaxes(title="layer", row=n_rows)
    figure.update_yaxes(RATE_AXIS).update_yaxes(title="answers that follow", col=1)
    return styled(figure, title, height=170 + 200 * n_rows).update_annotations(font_size=14)


def _band(ends: list[float], low: float, high: float) -> go.Scatter:
    return go.Scatter(
        x=[*ends, *ends[::-1]],
        y=[low, low, high, high],
        name="the paper's range",
        legendgroup="paper",
        mode="none",
        fill="toself",
        fillcolor=FAINT,
        opacity=0.6,
        hoverinfo="skip",
    )


def _line(rows: pd.DataFrame, name: str, **style: object) -> go.Scatter:
    counts = rows.groupby("layer")[["hits", "total"]].sum()
    return go.Scatter(
        x=counts.index,
        y=_rates(counts),
        hovertext=[f"{hits:,}/{total:,}" for hits, total in counts.to_numpy()],
        name=name,
        legendgroup=name,
        mode="lines",
        **style,
    )


def _seeds(rows: pd.DataFrame, colour: str) -> go.Scatter:
    counts = rows.groupby(["layer", "seed"])[["hits", "total"]].sum()
    return go.Scatter(
        x=counts.index.get_level_values("layer"),
        y=_rates(counts),
        legendgroup="the paper's edit",
        mode="markers",
        marker={"color": colour, "size": 5},
        hoverinfo="skip",
    )


def _rates(counts: pd.DataFrame) -> pd.Series:
    return (counts["hits"] / counts["total"].where(counts["total"] > 0)).astype(float)
