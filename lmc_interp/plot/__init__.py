"""Plotly figures of grids and reports."""

from lmc_interp.plot.grids import heatmap
from lmc_interp.plot.reports import propagation

__all__ = ["heatmap", "propagation"]
