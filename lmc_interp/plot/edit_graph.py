"""The graph around an edited fact, as the model answers it before and after."""

from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lmc_interp.descriptions.views import Model
from lmc_interp.editing.edit import Edit
from lmc_interp.editing.propagation import propagation
from lmc_interp.plot.style import COLOURS, FAINT, INK, styled, text

MOST_PROBES, MOST_FLEXIBLE_LETTERS = 12, 6
_AFTER = {"follows the edit": COLOURS[2], "unchanged": "#7f7f7f", "something else": COLOURS[5]}


def edit_graph(model: Model, edit: Edit) -> go.Figure:
    """Show how one edit changes a fact and its first twelve 2-hop answers.

    Returns:
        A figure with two trees, before and after.
    """
    if not isinstance(edit, Edit) or len(edit.facts) != 1:
        raise ValueError("This figure shows the edit of one fact; pick one with `edits[i]`.")
    options: dict[str, Any] = {"only_correct": False, "only_direct": False, "co_resident": False}
    report = propagation(model, edit, unrelated=0, **options)
    assert report.queries is not None
    if (kg := report.queries.kg) is None:
        raise ValueError("This figure needs a model with a knowledge graph.")
    table = report.table.assign(relation=kg.vocab.decode(report.queries.tokens[:, -1].tolist()))
    table = table[table["excluded"].isna()].head(1 + MOST_PROBES)
    direct, *probes = table.itertuples()
    figure = make_subplots(1, 2, subplot_titles=["before", "after"], horizontal_spacing=0.04)
    shown: set[str] = set()
    for col, when in enumerate(("before", "after"), start=1):
        # The head stands over the bridge, from which one row per second hop branches off.
        edges = [(direct, [0, 0], [2, 0])]
        edges += [(probe, [0, 0, 1], [0, -n, -n]) for n, probe in enumerate(probes, start=1)]
        for row, xs, ys in reversed(edges):
            answer = getattr(row, when)
            outcome = 0 if answer == row.expected else 1 if answer == row.before else 2
            name, colour = list(_AFTER.items())[outcome if when == "after" else 1]
            figure.add_scatter(
                x=xs,
                y=ys,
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
            _box(figure, col, xs[-1], ys[-1], answer, bordercolor=colour, hovertext=hover)
            middle = (xs[-2] + xs[-1]) / 2, (ys[-2] + ys[-1]) / 2
            _box(figure, col, *middle, row.relation, font_size=11, borderpad=1)
        _box(figure, col, 0, 2, edit.facts[0].head, bordercolor=FAINT)
    figure.update_xaxes(visible=False, range=[-0.6, 2])
    figure.update_yaxes(visible=False, range=[-len(probes) - 0.6, 2.7])
    longest = table[["before", "after", "relation"]].map(len).max(axis=None)
    if longest > MOST_FLEXIBLE_LETTERS:  # It scrolls, where its names would be cut off.
        figure.update_layout(width=100 + 44 * longest)
    fact, total = edit.facts[0], report.strong.total
    title = f"{fact.head}, {fact.relation}: from {fact.tail} to {edit.to[0]}"
    title += f" ({len(probes)} of {total} probes)" * (total > len(probes))
    return styled(figure, title, height=240 + 34 * len(probes))


def _box(figure: go.Figure, col: int, x: float, y: float, name: str, **style: Any) -> None:
    figure.add_annotation(
        {"font_color": INK, "bgcolor": "white", "borderwidth": 2, "borderpad": 3, **style},
        x=x,
        y=y,
        text=text(name),
        xanchor="left" if x == 1 else "center",
        showarrow=False,
        row=1,
        col=col,
    )
