"""Plotly figures, in one look."""

from lmc_interp.plot.depth import depth
from lmc_interp.plot.edit_graph import edit_graph
from lmc_interp.plot.edit_sites import edit_map
from lmc_interp.plot.grids import heatmap, lines
from lmc_interp.plot.reports import leakage, propagation
from lmc_interp.plot.routes import path, routing
from lmc_interp.plot.seeds import curves, ladder, lesions, onsets, trend
from lmc_interp.plot.traces import trace

__all__ = [
    "curves",
    "depth",
    "edit_graph",
    "edit_map",
    "heatmap",
    "ladder",
    "leakage",
    "lesions",
    "lines",
    "onsets",
    "path",
    "propagation",
    "routing",
    "trace",
    "trend",
]
