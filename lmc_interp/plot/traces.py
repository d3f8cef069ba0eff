"""The figure of a causal trace."""

import plotly.graph_objects as go
from plotly.subplots import make_subplots
lazy import xarray as xr

from lmc_interp.plot.grids import tick_labels
from lmc_interp.plot.style import styled, text


def trace(grid: xr.DataArray, *, title: str | None = None) -> go.Figure:
    """Show what restoring each layer and position gains over the corrupted run.

    This is the indirect effect of `causal_trace`'s grid, averaged over its queries. Each panel
    has its own colour scale, since a residual restores far more than one sublayer does.

    Returns:
        A figure with a heatmap for each site.
    """
    if "corrupted" not in grid.coords or not {"layer", "pos"} <= set(grid.dims):
        raise ValueError("This figure needs the grid of `causal_trace`, with layers and positions.")
    positions, gains = tick_labels(grid, "pos"), grid - grid["corrupted"]
    gains = gains if "query" in gains.dims else gains.expand_dims("query")
    panels = list(gains.transpose("site", ...)) if "site" in gains.dims else [gains]
    names = [text(panel["site"].item()) if "site" in panel.coords else "" for panel in panels]
    figure = make_subplots(len(panels), shared_xaxes=True, subplot_titles=names)
    for row, panel in enumerate(panels, start=1):
        panel = panel.transpose("pos", "layer", "query")
        bottom, top = figure.get_subplot(row, 1).yaxis.domain
        figure.add_heatmap(
            z=panel.mean("query").to_numpy(),
            x=panel["layer"].to_numpy(),
            y=positions,
            customdata=panel.count("query").to_numpy(),
            hovertemplate="layer %{x}, %{y}<br>%{z:+.3f}<br>queries: %{customdata}<extra></extra>",
            colorscale="RdBu",
            zmid=0,
            colorbar={"thickness": 12, "y": (bottom + top) / 2, "len": top - bottom, "ypad": 0},
            row=row,
            col=1,
        )
    figure.update_yaxes(type="category", autorange="reversed", showgrid=False, dtick=1)
    figure.update_xaxes(showgrid=False).update_xaxes(title="layer", row=len(panels), col=1)
    height = 120 + len(panels) * (50 + 22 * len(positions))
    return styled(figure, title or f"Gain in {grid.name} from restoring a site", height)
