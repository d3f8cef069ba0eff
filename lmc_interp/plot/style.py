"""The look that all figures share."""

import html
import textwrap
from collections.abc import Iterable
from itertools import cycle

import plotly.graph_objects as go

from lmc_interp.plot.exporting import Figure

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")
# Past the colours, lines differ by these.
DASHES, SYMBOLS = ("solid", "dash", "dot"), ("circle", "square", "diamond")
TITLE_WIDTH = 44  # In letters; it fits a phone.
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
    """Each name once: the four models first, then the others as they come."""
    names = list(dict.fromkeys(runs))
    return [name for name in CELLS if name in names] + [n for n in names if n not in CELLS]


def colours(runs: Iterable[str], *, variants: bool = False) -> dict[str, str]:
    """Each model's own colour, and with `variants` that of the model that a name starts with."""
    spare, found = cycle(COLOURS[3:]), {}
    for run in in_order(runs):
        name = str(run).lower().replace("+", "-")
        cells = [c for c in CELLS if name == c or (variants and name.startswith(f"{c}-"))]
        found[run] = CELLS[max(cells, key=len)][1] if cells else next(spare)
    return found


def line_style(number: int) -> tuple[str, str, str]:
    """The colour, dashes and marker of one of many lines."""
    lap, place = divmod(number, len(COLOURS))
    return COLOURS[place], DASHES[lap % len(DASHES)], SYMBOLS[lap % len(SYMBOLS)]


def styled(figure: go.Figure, title: str, height: int = 400) -> go.Figure:
    """The figure in the common look. It brings its own white paper, so dark themes can show it."""
    figure.update_xaxes(automargin=True).update_yaxes(automargin=True)
    title_lines = [text(line) for line in textwrap.wrap(title, TITLE_WIDTH)]
    return Figure(figure).update_layout(
        template="plotly_white",
        title={"text": "<br>".join(title_lines), "font_size": 15, "x": 0.01},
        colorway=COLOURS,
        font={"family": "system-ui, sans-serif", "size": 13, "color": INK},
        height=height,
        margin={"l": 50, "r": 10, "t": 50 + 20 * len(title_lines), "b": 50},
        # Beside the plot, a legend would take half of a narrow window.
        legend={"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "x": 0},
    )
