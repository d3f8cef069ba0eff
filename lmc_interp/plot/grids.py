"""Figures of the grids that sweeps give."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import plotly.graph_objects as go

from lmc_interp.plot.style import styled, text

if TYPE_CHECKING:
    import xarray as xr

MOST_LABELLED_CELLS = 100


def heatmap(grid: xr.DataArray, *, title: str | None = None) -> go.Figure:
    """The mean over queries of a grid with one or two other axes; the first runs across.

    Hovering shows how many queries are behind each cell. NaN queries are left out.
    """
    axes = [str(axis) for axis in grid.dims if axis != "query"]
    if len(axes) not in (1, 2):
        raise ValueError(
            f"A heatmap needs one or two axes besides 'query', and this grid has {axes}. Choose "
            "with grid.sel(...) or average with grid.mean(...)."
        )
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
    labels = [[text(label) for label in grid[axis].to_numpy().tolist()] for axis in axes]
    hover = [f"{text(axis)} %{{{side}}}" for axis, side in zip(axes, "xy", strict=False)]
    hover.append(f"{text(name)} %{{z:.3f}}" + (" of %{customdata:,} queries" * has_queries))
    figure = go.Figure(
        go.Heatmap(
            z=means,
            x=labels[0],
            y=labels[1] if len(axes) == 2 else [""],
            customdata=counts,
            hovertemplate="<br>".join(hover) + "<extra></extra>",
            texttemplate="%{z:.2f}" if means.size <= MOST_LABELLED_CELLS else None,
            colorbar_title=text(name),
            **colours,
        )
    )
    figure.update_xaxes(title=text(axes[0]), type="category")
    figure.update_yaxes(title=text(axes[1]) if len(axes) == 2 else None, type="category")
    return styled(figure, title or f"{name} by {' and '.join(axes)}")
