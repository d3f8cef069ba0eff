"""The look that all figures share."""

import html
from collections.abc import Iterable
from itertools import cycle

import plotly.graph_objects as go

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
INK, FAINT = "#1d2430", "#c9ced6"
# In the paper's order, each with its label and colour.
CELLS = {
    "dense": ("Dense", "#7f7f7f"),
    "loop": ("Loop", "#E69F00"),
    "dense-mem": ("Dense+Mem", "#009E73"),
    "lmc": ("LMC", "#0072B2"),
}


def text(value: object) -> str:
    """A label that plotly shows as it is, and does not read as markup."""
    return html.escape(str(value), quote=False)


def label(run: str) -> str:
    """How a run's name is shown."""
    return CELLS[run][0] if run in CELLS else text(run)


def in_order(runs: Iterable[str]) -> list[str]:
    """Each name once: the four cells first, then the others as they come."""
    names = list(dict.fromkeys(runs))
    return [name for name in CELLS if name in names] + [n for n in names if n not in CELLS]


def colours(runs: Iterable[str], *, variants: bool = False) -> dict[str, str]:
    """Each cell's own colour, and with `variants` that of the cell that a name starts with."""
    spare, found = cycle(COLOURS[3:]), {}
    for run in in_order(runs):
        name = str(run).lower().replace("+", "-")
        cells = [c for c in CELLS if name == c or (variants and name.startswith(f"{c}-"))]
        found[run] = CELLS[max(cells, key=len)][1] if cells else next(spare)
    return found


def styled(figure: go.Figure, title: str, height: int = 400) -> go.Figure:
    """The figure with the common template and a title."""
    figure.update_xaxes(automargin=True).update_yaxes(automargin=True)
    return figure.update_layout(
        template="plotly_white",
        title={"text": text(title), "font_size": 16, "x": 0.01},
        colorway=COLOURS,
        font={"family": "system-ui, sans-serif", "size": 13, "color": INK},
        height=height,
        margin={"l": 60, "r": 20, "t": 70, "b": 50},
    )
