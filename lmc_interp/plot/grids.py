"""Figures of the grids that sweeps give."""

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
lazy import xarray as xr
lazy from scipy import stats

from lmc_interp.counting import Rate
from lmc_interp.plot.style import line_style, styled, text

MOST_LABELLED_CELLS, MOST_LABELLED_TOKENS = 100, 40


def heatmap(grid: xr.DataArray, *, title: str | None = None) -> go.Figure:
    """Show a grid's mean over queries, by one or two other axes. The first runs across.

    Hovering shows how many queries are behind each cell. NaN queries are left out. A position
    is labelled with its token, where all queries have the same one.

    Returns:
        A heatmap.
    """
    axes = _axes(grid)
    has_queries = "query" in grid.dims
    means = np.atleast_2d((grid.mean("query") if has_queries else grid).to_numpy().T)
    counts = np.atleast_2d(grid.count("query").to_numpy().T) if has_queries else None
    known = means[np.isfinite(means)]
    if known.size and known.min() < 0 < known.max():
        colours = {"colorscale": "RdBu", "zmid": 0}
    else:
        is_share = ((known >= 0) & (known <= 1)).all()
        colours = {"colorscale": "Blues", **({"zmin": 0, "zmax": 1} if is_share else {})}
    name = str(grid.name or "value")
    labels = [tick_labels(grid, axis) for axis in axes]
    hover = [f"{text(axis)} %{{{side}}}" for axis, side in zip(axes, "xy", strict=False)]
    hover.append(f"{text(name)} %{{z:.3f}}")
    if has_queries:
        hover.append("queries: %{customdata:,}")
    figure = go.Figure(
        go.Heatmap(
            z=means,
            x=labels[0],
            y=labels[1] if len(axes) == 2 else [""],
            customdata=counts,
            hovertemplate="<br>".join(hover) + "<extra></extra>",
            texttemplate="%{z:.2f}" if means.size <= MOST_LABELLED_CELLS else None,
            colorbar={"title": {"text": text(name), "side": "right"}, "thickness": 12},
            xgap=1,
            ygap=1,
            **colours,
        )
    )
    figure.update_xaxes(title=text(axes[0]), type="category", showgrid=False)
    figure.update_yaxes(
        title=text(axes[1]) if len(axes) == 2 else None, type="category", showgrid=False
    )
    height = 400
    if "token" in grid.coords and "pos" in axes and grid.sizes["pos"] <= MOST_LABELLED_TOKENS:
        # Plotly would leave out every other token for lack of room.
        side = "xy"[axes.index("pos")]
        figure.update_layout({f"{side}axis_dtick": 1})
        height = max(height, 160 + 18 * grid.sizes["pos"]) if side == "y" else height
    return styled(figure, title or f"{name} by {' and '.join(axes)}", height)


def lines(grid: xr.DataArray, *, title: str | None = None) -> go.Figure:
    """Show a grid's mean over queries along its first axis.

    The bars are 95% intervals: Wilson's for a yes-or-no metric, and Student's for any other.

    Returns:
        A figure with a line for each value of any second axis.
    """
    along, *others = _axes(grid)
    if "query" not in grid.dims:
        raise ValueError("Intervals need the grid's 'query' axis; pass it without averaging.")
    name, values = str(grid.name or "value"), grid.transpose(*others, along, "query").to_numpy()
    is_rate = bool(np.isin(values[~np.isnan(values)], (0, 1)).all())
    labels = grid[others[0]].to_numpy().tolist() if others else [name]
    figure, ticks = go.Figure(), grid[along].to_numpy().tolist()
    is_scale = grid[along].dtype.kind in "if" and ticks == sorted(ticks)
    ticks = ticks if is_scale else [text(tick) for tick in ticks]
    for number, (label, cells) in enumerate(
        zip(labels, values if others else [values], strict=True)
    ):
        known = [cell[~np.isnan(cell)] for cell in cells]
        means, lows, highs = np.array([_estimate(cell, is_rate) for cell in known]).T
        colour, dash, symbol = line_style(number)
        figure.add_scatter(
            x=ticks,
            y=means,
            name=text(label),
            mode="lines+markers",
            line={"color": colour, "dash": dash},
            marker_symbol=symbol,
            error_y={"array": highs - means, "arrayminus": means - lows, "thickness": 1},
            customdata=[len(cell) for cell in known],
            hovertemplate=f"{text(along)} %{{x}}<br>%{{y:.3f}}<br>queries: %{{customdata:,}}",
        )
    figure.update_xaxes(title=text(along), type="linear" if is_scale else "category")
    figure.update_yaxes(title=text(name))
    figure.update_layout(legend_title=text(others[0]) if others else None)
    return styled(figure, title or f"{name} by {' and '.join([along, *others])}")


def tick_labels(grid: xr.DataArray, axis: str) -> list[str]:
    """An axis's labels. Tokens keep their positions, since plotly merges equal labels."""
    labels = grid[axis].to_numpy().tolist()
    if axis == "pos" and "token" in grid.coords:
        tokens = grid["token"].transpose("pos", ...).to_numpy().reshape(len(labels), -1)
        labels = [
            f"{own[0].strip() or repr(own[0])} ({pos})" if len(set(own)) == 1 and own[0] else pos
            for pos, own in zip(labels, tokens, strict=True)
        ]
    return [text(label) for label in labels]


def _axes(grid: xr.DataArray) -> list[str]:
    axes = [str(axis) for axis in grid.dims if axis != "query"]
    if len(axes) not in (1, 2):
        raise ValueError(
            f"A figure needs one or two axes besides 'query', and this grid has {axes}. Choose "
            "with grid.sel(...) or average with grid.mean(...)."
        )
    return axes


def _estimate(values: Float[np.ndarray, " query"], is_rate: bool) -> tuple[float, float, float]:
    """The mean and its interval."""
    if is_rate or not len(values):
        rate = Rate.of(values)
        return rate.value, *rate.interval
    if len(values) < 2:
        return values.mean(), np.nan, np.nan
    half = stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5
    return values.mean(), values.mean() - half, values.mean() + half
