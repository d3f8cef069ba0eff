"""The figure of edit site by strength."""

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lmc_interp.errors import unknown
from lmc_interp.plot.seeds import measured
from lmc_interp.plot.style import in_order, label, styled

_MEANINGS = {"strong": "Strong propagation", "collateral": "Unrelated facts moved"}


def edit_map(
    table: pd.DataFrame, measure: str = "strong", operator: str = "row", *, title: str | None = None
) -> go.Figure:
    """Show which sites and strengths work, from `studies.edit_map`.

    Args:
        table: The study's table.
        measure: "direct", "strong", "strong, gated" or "collateral".
        operator: "row" or "whitened".
        title: In place of the default.

    Returns:
        A figure with a heatmap for each run, in which the counts of all seeds are pooled.
    """
    rows = measured(table, "edit_map", "operator", "component", "layer", "scale", measure=measure)
    if operator not in (operators := list(rows["operator"].unique())):
        raise unknown("operator", operator, operators)
    rows = rows[rows["operator"] == operator].sort_values(
        ["component", "layer"], ascending=[False, True]
    )
    kinds = rows["component"].map({"mlp": "MLP", "memory": "mem"})
    rows = rows.assign(site=kinds + " " + rows["layer"].astype(str))
    runs, sites = in_order(rows["run"]), list(dict.fromkeys(rows["site"]))
    figure = make_subplots(len(runs), shared_xaxes=True, vertical_spacing=0.12 / len(runs))
    for number, run in enumerate(runs, start=1):
        counts = rows[rows["run"] == run].groupby(["scale", "site"])[["hits", "total"]].sum()
        hits, totals = (
            counts[name].astype(float).unstack().reindex(columns=sites) for name in counts
        )
        rates = hits / totals.where(totals > 0)
        figure.add_heatmap(
            z=rates,
            x=sites,
            y=[f"×{scale:g}" for scale in hits.index],
            text=rates.map("{:.2f}".format).where(rates.notna(), ""),
            texttemplate="%{text}",
            customdata=hits.map("{:,.0f}/".format) + totals.map("{:,.0f}".format),
            name=label(run),
            hovertemplate="%{x}, %{y}<br>%{z:.3f} (%{customdata})",
            coloraxis="coloraxis",
            xgap=1,
            ygap=1,
            hoverongaps=False,
            row=number,
            col=1,
        )
        figure.update_yaxes(title=label(run), type="category", showgrid=False, row=number)
    figure.update_xaxes(type="category", showgrid=False, dtick=1, tickfont_size=11)
    figure.update_xaxes(title="where the key is taken, and its layer", row=len(runs))
    scale = "Oranges" if measure == "collateral" else "Blues"
    figure.update_layout(
        coloraxis={"colorscale": scale, "cmin": 0, "cmax": 1, "colorbar_thickness": 12}
    )
    shown = _MEANINGS.get(measure, measure.capitalize())
    default = f"{shown} by site and strength, under the {operator} edit"
    return styled(figure, title or default, height=150 + 105 * len(runs))
