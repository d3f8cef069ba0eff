"""Figures of where queries go: all facts through the router, or one query through the model."""

import pandas as pd
import plotly.graph_objects as go

from lmc_interp.data.queries import QueriesLike
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.metrics import Metric, prediction
from lmc_interp.errors import unknown
from lmc_interp.localization import routing as router
from lmc_interp.localization.lens import logit_lens
from lmc_interp.plot.style import INK, styled, text

_PARTS = ("head", "relation", "tail")
MOST_GROUPS, MOST_FLEXIBLE_COLUMNS = 2000, 4


def routing(model: Model, by: str = "relation", *, step: int | None = None) -> go.Figure:
    """Show what the router keys on.

    Args:
        model: A model with a memory.
        by: "relation", "head" or "tail". They are sorted by their commonest expert.
        step: Which read; by default the first.

    Returns:
        A heatmap of how many facts of each relation, head or tail have each dominant expert.
    """
    if by not in _PARTS:
        raise unknown("part of a fact", by, _PARTS)
    kg, reads = view_of(model).task.graph, router.routing(model)
    steps = reads["step"].unique().tolist()
    step = steps[0] if step is None else step
    if step not in steps:
        raise unknown("step with a memory read:", step, steps)
    experts = reads.loc[reads["step"] == step, "expert"].to_numpy()
    tokens = kg.triples[:, _PARTS.index(by)].numpy()
    if (count := len(set(tokens))) > MOST_GROUPS:
        raise ValueError(f"There are {count:,} {by}s, and the figure holds {MOST_GROUPS:,}.")
    counts = pd.crosstab(experts, tokens).reindex(
        range(view_of(model).description.n_experts), fill_value=0
    )
    counts = counts[counts.idxmax().sort_values(kind="stable").index]
    figure = go.Figure(
        go.Heatmap(
            z=counts / counts.sum(),
            x=[text(name) for name in kg.vocab.decode(counts.columns)],
            customdata=counts.astype(str) + " of " + counts.sum().astype(str),
            hovertemplate=f"{by} %{{x}}, expert %{{y}}<br>%{{customdata}} facts<extra></extra>",
            colorscale="Blues",
            zmin=0,
            zmax=1,
            colorbar={"title": "share", "thickness": 12},
        )
    )
    figure.update_xaxes(title=by, type="category", tickfont_size=10).update_yaxes(title="expert")
    return styled(figure, f"Dominant expert at step {step}, by {by}", height=460)


def path(model: Model, query: QueriesLike, *interventions: Intervention) -> go.Figure:
    """Follow one query through the layers.

    Returns:
        A heatmap of what the logit lens reads, with each memory read's expert.
    """
    view = view_of(model)
    checked, description = view.task.queries(query), view.description
    if len(checked) != 1:
        raise ValueError(f"A path is of one query, not {len(checked)}.")
    sureness = Metric(
        "probability",
        lambda r: r.answer_logits.float().softmax(1).cpu().gather(1, r.predictions[:, None])[:, 0],
    )
    metrics = {"top": prediction(), "probability": sureness}
    tops, chances = logit_lens(model, checked, *interventions, metric=metrics).to_numpy()[..., 0]

    def named(token: float) -> str:
        return text(checked.like(checked.tokens.new_tensor([[int(token)]])).text[0])

    cells = [[named(token) for token in layer] for layer in tops]
    hovers = [list(layer) for layer in cells]
    routed = [n for n, matrix in description.matrices.get("memory", {}).items() if matrix.ids]
    for pos in range(tops.shape[1]) if routed else ():
        reads = router.routing(model, checked, *interventions, pos=pos).itertuples()
        for layer, read in zip(routed, reads, strict=True):
            hovers[layer][pos] += f"<br>expert {read.expert}, weight {read.weight:.2f}"
            cells[layer][pos] = f"<b>{cells[layer][pos]}</b><br>expert {read.expert}"
    figure = go.Figure(
        go.Heatmap(
            z=chances,
            text=cells,
            texttemplate="%{text}",
            hovertext=hovers,
            textfont_size=11,
            xgap=2,
            ygap=2,
            hovertemplate="after layer %{y}<br>%{hovertext}<br>p = %{z:.3f}<extra></extra>",
            colorscale="Blues",
            zmin=0,
            zmax=1,
            colorbar={"title": {"text": "probability", "side": "right"}, "thickness": 12},
        )
    )
    in_steps = description.layers_per_step > 1
    for step in range(1, description.n_steps) if in_steps else ():
        figure.add_hline(step * description.layers_per_step - 0.5, line={"color": INK, "width": 1})
    layers = list(range(description.n_layers))
    tokens = [named(token) for token in checked.tokens[0].tolist()]
    figure.update_xaxes(
        tickvals=list(range(len(tokens))),
        ticktext=tokens,
        title="input token",
        showgrid=False,
        zeroline=False,
    )
    figure.update_yaxes(tickvals=layers, title="layer", showgrid=False, zeroline=False)
    if len(tokens) > MOST_FLEXIBLE_COLUMNS:  # It scrolls, where its labels would overprint.
        longest = max(len(named(token)) for token in {*tops.flat})
        figure.update_layout(width=150 + len(tokens) * 7 * max(longest, 9 if routed else 6))
    height = 140 + (32 if routed else 24) * len(layers)
    return styled(figure, "What the logit lens reads after each layer", height)
