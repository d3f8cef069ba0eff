"""Figures that are still there when their notebook is exported to HTML.

In Jupyter and VS Code, plotly stores a figure only in a format of its own, which an export leaves
out. Ours also store HTML. Plotly's settings, and so other people's figures, stay as they are.
"""

from typing import Any

import plotly.graph_objects as go
import plotly.io as pio
from plotly.io.base_renderers import MimetypeRenderer

_WITHOUT_HTML = ("plotly_mimetype", "jupyterlab", "vscode", "nteract")


class _Html(MimetypeRenderer):
    def to_mimebundle(self, figure: dict[str, Any]) -> dict[str, str]:
        # Plotly.js itself would add 5 MB to the notebook for each figure.
        return {"text/html": pio.to_html(figure, include_plotlyjs="cdn", full_html=False)}


class Figure(go.Figure):
    """A plotly figure that a notebook also keeps as HTML."""

    def show(self, renderer: str | None = None, *args: Any, **options: Any) -> None:
        if renderer is None and pio.renderers.default in _WITHOUT_HTML:
            pio.renderers["lmc_interp"] = _Html()
            renderer = f"{pio.renderers.default}+lmc_interp"
        super().show(renderer, *args, **options)

    def _ipython_display_(self) -> None:
        if pio.renderers.render_on_display and pio.renderers.default:
            self.show()
        else:
            super()._ipython_display_()
