"""The graph around an edited fact, as the model answers it before and after."""

from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lmc_interp.backends.base import Model
from lmc_interp.editing.edit import Edit
from lmc_interp.editing.propagation import propagation
from lmc_interp.plot.style import COLOURS, FAINT, INK, styled, text

MOST_PROBES = 12
_AFTER = {"follows the edit": COLOURS[2], "unchanged": "#7f7f7f", "something else": COLOURS[5]}


def edit_graph(model: Model, edit: Edit) -> go.Figure:
    """The head, its bridge and the first twelve 2-hop answers, before and after one edit."""
    if not isinstance(edit, Edit) or len(edit.facts) != 1:
        raise ValueError("This figure shows the edit of one fact; pick one with `edits[i]`.")
    options: dict[str, Any] = {"only_correct": False, "only_direct": False, "co_resident": False}
    report = propagation(model, edit, unrelated=0, **options)
    if (kg := report.queries.kg) is None:
        raise ValueError("This figure needs a model with a knowledge graph.")
    table = report.table.assign(relation=kg.vocab.decode(report.queries.tokens[:, -1].tolist()))
    table = table[table["excluded"].isna()].head(1 + MOST_PROBES)
    direct, *probes = table.itertuples()
    figure = make_subplots(1, 2, subplot_titles=["before", "after"], horizontal_spacing=0.04)
    shown = set()
    for col, when in enumerate(("before", "after"), start=1):
        ends = [(1.0, 0.0), *((2.3, (len(probes) - 1) / 2 - i) for i in range(len(probes)))]
        for row, (x, y) in zip((direct, *probes), ends, strict=True):
            answer, start = getattr(row, when), 0.0 if row is direct else 1.0
            outcome = 0 if answer == row.expected else 1 if answer == row.before else 2
            name, colour = list(_AFTER.items())[outcome if when == "after" else 1]
            figure.add_scatter(
                x=[start, x],
                y=[0, y],
                mode="lines",
                line={"color": colour, "width": 2},
                name=name,
                legendgroup=name,
                showlegend=when == "after" and name not in shown,
                hoverinfo="skip",
                row=1,
                col=col,
            )
            shown |= {name} if when == "after" else set()
            hover = f"{text(row.query)} → {text(answer)}<br>the edit implies {text(row.expected)}"
            _node(figure, col, x, y, answer, colour, hover)
            figure.add_annotation(
                x=start + 0.6 * (x - start) - 0.1 * (row is direct),
                y=0.6 * y,
                text=text(row.relation),
                showarrow=False,
                font_size=11,
                bgcolor="white",
                row=1,
                col=col,
            )
        _node(figure, col, 0, 0, edit.facts[0].head, FAINT, text(edit.facts[0].head))
    figure.update_xaxes(visible=False, range=[-0.3, 2.7])
    reach = max(len(probes), 2) / 2 + 0.2
    figure.update_yaxes(visible=False, range=[-reach, reach])
    figure.update_layout(legend={"orientation": "h", "y": 0, "x": 1, "xanchor": "right"})
    total = report.strong.total
    title = f"{edit.facts[0]} → {edit.to[0]}" + f" ({len(probes)} of {total} probes)" * (
        total > len(probes)
    )
    return styled(figure, title, height=max(300, 160 + 42 * len(probes)))


def _node(
    figure: go.Figure, col: int, x: float, y: float, name: str, colour: str, hover: str
) -> None:
    figure.add_annotation(
        x=x,
        y=y,
        text=text(name),
        hovertext=hover,
        showarrow=False,
        font_color=INK,
        bgcolor="white",
        bordercolor=colour,
        borderwidth=2,
        borderpad=4,
        row=1,
        col=col,
    )
