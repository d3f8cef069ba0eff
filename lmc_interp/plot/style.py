"""The look that all figures share."""

import html

import plotly.graph_objects as go

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")


def text(value: object) -> str:
    """A label that plotly shows as it is, and does not read as markup."""
    return html.escape(str(value), quote=False)


def styled(figure: go.Figure, title: str) -> go.Figure:
    """The figure with the common template and a title."""
    return figure.update_layout(template="plotly_white", title=text(title), colorway=COLOURS)
