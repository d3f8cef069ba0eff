"""Figures of the tables that `studies` gives, with one mark per seed."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from lmc_interp.architectures.history import ONSET_ACCURACY
from lmc_interp.plot.style import (
    COLOURS,
    FAINT,
    INK,
    colours,
    in_order,
    label,
    line_style,
    styled,
    text,
)

_SPLITS = {"atomic": "atomic recall", "ood": "OOD accuracy", "id": "held-out ID accuracy"}
MOST_UPRIGHT_BARS = 4
RATE_AXIS = {"range": [-0.02, 1.04]}


def measured(
    table: pd.DataFrame, study: str, *columns: str, measure: str | None = None
) -> pd.DataFrame:
    """A study's rows, of one measure if it is named, each with a run, a seed and a hover text."""
    needed = {"measure", "value", *columns}
    if not isinstance(table, pd.DataFrame) or not needed <= set(table):
        raise ValueError(f"Expected a table from `studies.{study}`, with {sorted(needed)}.")
    table = table.assign(**{k: v for k, v in {"run": "model", "seed": 0}.items() if k not in table})
    if measure is not None:
        if measure not in (known := list(table["measure"].unique())):
            raise ValueError(f"The table has no measure {measure!r}. It has: {', '.join(known)}.")
        table = table[table["measure"] == measure]
    hover = [
        f"{label(row.run)}, seed {row.seed}<br>{text(row.measure)} {row.value:,.4g}"
        + ("" if pd.isna(row.total) else f" ({row.hits:,}/{row.total:,})")
        for row in table.itertuples()
    ]
    return table.assign(hover=hover)


def curves(table: pd.DataFrame, split: str = "ood", *, title: str = "Grokking") -> go.Figure:
    """Show a split's accuracy through training, from `studies.curve`.

    Returns:
        A figure with a line for each run and seed.
    """
    rows, figure = measured(table, "curve", "step", measure=split), go.Figure()
    for run, colour in colours(rows["run"]).items():
        for number, (_, own) in enumerate(rows[rows["run"] == run].groupby("seed")):
            figure.add_scatter(
                x=own["step"],
                y=own["value"],
                hovertext=own["hover"],
                hoverinfo="x+text",
                name=label(run),
                legendgroup=run,
                showlegend=number == 0,
                mode="lines",
                line={"color": colour, "width": 1.6},
                opacity=0.85,
            )
    if split == "ood":
        figure.add_hline(ONSET_ACCURACY, line={"dash": "dot", "color": INK, "width": 1})
    figure.update_xaxes(title="training step", rangemode="tozero")
    return styled(figure.update_yaxes(RATE_AXIS, title=_SPLITS.get(split, text(split))), title)


def onsets(table: pd.DataFrame, *, title: str = "Grokking onset") -> go.Figure:
    """Show when runs grok, from `studies.onset` (Figure 2).

    Returns:
        A bar chart. A run that has not crossed is a triangle where it ended.
    """
    steps = measured(table, "onset", measure="step")
    lengths = measured(table, "onset", measure="steps run")["value"].to_numpy()
    crossed = np.isfinite(steps["value"].to_numpy())
    steps = steps.assign(value=steps["value"].where(crossed, lengths), crossed=crossed)
    steps.loc[~crossed, "hover"] = [
        f"{label(row.run)}, seed {row.seed}<br>no onset in {row.value:,.0f} steps"
        for row in steps[~crossed].itertuples()
    ]
    return styled(_by_run(steps).update_yaxes(title="first step with OOD > 0.1"), title, 460)


def ladder(
    table: pd.DataFrame, measure: str = "strong", *, title: str = "Edit propagation"
) -> go.Figure:
    """Compare how far edits propagate in each run, from `studies.propagation` (Figure 4).

    Returns:
        A figure with each run's mean as a bar, and its seeds as dots.
    """
    figure = _by_run(measured(table, "propagation", measure=measure).assign(crossed=True))
    name = f"{measure} propagation" if measure in ("strong", "weak") else text(measure)
    return styled(figure.update_yaxes(RATE_AXIS, title=name), title, 460)


def lesions(table: pd.DataFrame, *, title: str = "Lesions") -> go.Figure:
    """Show what lesions cost one run, from `studies.lesions` (Figure 3).

    Returns:
        A figure with bars for whole groups, and lines for fractions of the experts.
    """
    rows = measured(table, "lesions", "lesion")
    if rows["run"].nunique() > 1:
        raise ValueError(f"Choose one of the runs {in_order(rows['run'])} for this figure.")
    has_fractions = "fraction" in rows and bool(rows["fraction"].notna().any())
    fraction = rows["fraction"] if has_fractions else pd.Series(np.nan, rows.index)
    whole = rows[fraction.isna()]
    ends = rows["lesion"].map({"none": 0.0, "experts": 1.0})
    partial = rows.assign(fraction=fraction.astype(float).fillna(ends)).dropna(subset="fraction")
    figure = make_subplots(
        1,
        1 + has_fractions,
        shared_yaxes=True,
        column_widths=[2, 1][: 1 + has_fractions],
        horizontal_spacing=0.04,
    )
    names = list(dict.fromkeys(whole["lesion"]))
    for shift, split, number in ((-0.2, "atomic", 3), (0.2, "ood", 4)):
        own = whole[whole["measure"] == split]
        own = own.assign(x=own["lesion"].map(names.index) + shift)
        _bars(figure, own, COLOURS[number], width=0.38, name=_SPLITS[split], legendgroup=split)
        if has_fractions:
            own = partial[partial["measure"] == split]
            _line(
                figure,
                own,
                "fraction",
                number,
                {"row": 1, "col": 2},
                showlegend=False,
                legendgroup=split,
            )
    figure.update_xaxes(_named_ticks([text(name) for name in names]), col=1)
    figure.update_xaxes(title="zeroed", tickfont_size=11, col=1)
    figure.update_xaxes(title="of expert<br>parameters", tickformat=".0%", col=2)
    figure.update_yaxes(RATE_AXIS).update_yaxes(title="accuracy", col=1)
    return styled(figure, title, 460)


def trend(table: pd.DataFrame, along: str, *, title: str | None = None) -> go.Figure:
    """Show every rate of any study along one of its keys.

    Returns:
        A figure with lines through the means, and dots for seeds.
    """
    rows, figure = measured(table, "...", along).dropna(subset="total"), go.Figure()
    several = rows["run"].nunique() > 1
    for number, ((run, measure), own) in enumerate(rows.groupby(["run", "measure"], sort=False)):
        name = f"{label(run)}: " * several + _SPLITS.get(measure, text(measure))
        _line(figure, own, along, number, {}, name=name, legendgroup=name)
    figure.update_xaxes(title=text(along)).update_yaxes(RATE_AXIS, title="rate")
    return styled(figure, title or f"Rates by {along}")


def _by_run(rows: pd.DataFrame) -> go.Figure:
    figure, palette = go.Figure(), colours(rows["run"], variants=True)
    for x, (run, colour) in enumerate(palette.items()):
        own = rows[rows["run"] == run].assign(x=x)
        if not (complete := own["crossed"].all()):  # Or its height would read as an onset.
            note = f"{own['crossed'].sum()} of {len(own)}<br>crossed"
            figure.add_annotation(x=x, y=own["value"].max(), text=note, showarrow=False, yshift=24)
        _bars(
            figure,
            own,
            colour,
            width=0.7,
            showlegend=False,
            marker_pattern_shape="" if complete else "/",
        )
    seeds = rows.groupby("run")["seed"].nunique()
    several = seeds.max() > 1
    names = [label(run) + " (1 seed)" * int(several and seeds[run] == 1) for run in palette]
    return figure.update_xaxes(_named_ticks(names))


def _named_ticks(names: list[str]) -> dict[str, Any]:
    """Left to itself, plotly hides the labels that it has no room for."""
    return {
        "tickvals": list(range(len(names))),
        "ticktext": names,
        "tickangle": -60 if len(names) > MOST_UPRIGHT_BARS else None,
        "tickfont_size": 11 if len(names) > MOST_UPRIGHT_BARS else None,
        "ticklabeloverflow": "allow",
    }


def _bars(figure: go.Figure, rows: pd.DataFrame, colour: str, width: float, **options: Any) -> None:
    groups = rows.groupby("x")["value"]
    means = groups.mean()
    hover = [
        f"mean {mean:,.4g} of {n} seeds" for mean, n in zip(means, groups.count(), strict=True)
    ]
    figure.add_bar(
        x=means.index,
        y=means,
        width=width,
        marker_color=colour,
        hovertext=hover,
        hoverinfo="text",
        **options,
    )
    spread = (groups.cumcount() - (groups.transform("size") - 1) / 2) / groups.transform("size")
    symbols = np.where(rows.get("crossed", True), "circle", "triangle-up").tolist()
    figure.add_scatter(
        x=rows["x"] + 0.6 * width * spread,
        y=rows["value"],
        hovertext=rows["hover"],
        hoverinfo="text",
        mode="markers",
        showlegend=False,
        legendgroup=options.get("legendgroup"),
        marker={"color": "white", "size": 6, "symbol": symbols, "line": {"color": INK, "width": 1}},
    )


def _line(
    figure: go.Figure,
    rows: pd.DataFrame,
    along: str,
    number: int,
    where: dict[str, int],
    **options: Any,
) -> None:
    means, (colour, dash, symbol) = rows.groupby(along)["value"].mean(), line_style(number)
    figure.add_scatter(
        x=means.index,
        y=means,
        mode="lines",
        line={"color": colour, "dash": dash},
        hoverinfo="skip",
        **options,
        **where,
    )
    figure.add_scatter(
        x=rows[along],
        y=rows["value"],
        hovertext=rows["hover"],
        hoverinfo="x+text",
        mode="markers",
        marker={"color": colour, "symbol": symbol, "line": {"color": FAINT, "width": 1}},
        showlegend=False,
        legendgroup=options["legendgroup"],
        **where,
    )
