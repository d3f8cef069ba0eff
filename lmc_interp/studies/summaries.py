"""Studies' tables over seeds: means with intervals, and the paper's side-by-side layout."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from lmc_interp.studies.tidy import VALUES
from lmc_interp.studies.verdicts import mean_interval

# Too many cells, and none that a claim rests on.
_NOT_AVERAGED = ("curve", "edit_map", "timing", "skipped")


def keys_of(table: pd.DataFrame) -> list[str]:
    """A study's own keys. The chosen layer and scale of `equal_collateral` are results."""
    results = ["layer", "scale"] if "budget" in table else []
    return list(table.columns.drop(["run", "seed", "source", *VALUES, *results]))


def over_seeds(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """The mean, standard deviation and 95% bootstrap interval over seeds of every measure."""
    rows = []
    for study, table in tables.items():
        if study in _NOT_AVERAGED:
            continue
        keys = keys_of(table)
        groups = table[table["value"].notna()].groupby(
            ["run", *keys, "measure"], dropna=False, sort=False
        )
        for (run, *labels, measure), group in groups["value"]:
            values = group.to_numpy()
            spread = len(values) > 1 and np.isfinite(values).all()
            low, high = mean_interval(values) if spread else (np.nan, np.nan)
            named = (f"{k}={v}" for k, v in zip(keys, labels, strict=True) if not pd.isna(v))
            rows.append(
                {"study": study, "run": run, "condition": ", ".join(named), "measure": measure}
                | {"seeds": len(values), "mean": values.mean(), "low": low, "high": high}
                | {"sd": values.std(ddof=1) if spread else np.nan}
            )
    return pd.DataFrame(rows)


def number(value: float, *, is_rate: bool = True) -> str:
    """A rate, a count or an onset, as the report writes it."""
    if not np.isfinite(value):
        return "none" if np.isinf(value) else "no data"
    is_whole = abs(value) >= 10 or (not is_rate and float(value).is_integer())
    return f"{value:,.0f}" if is_whole else f"{value:.3f}"


def described(rows: pd.DataFrame) -> str:
    """The range over seeds, with the pooled counts."""
    if rows.empty:
        return "not run"
    is_rate = bool(rows["total"].notna().all())
    ends = (number(end, is_rate=is_rate) for end in (rows["value"].min(), rows["value"].max()))
    notes = [f"{rows['hits'].sum():,}/{rows['total'].sum():,}"] if is_rate else []
    if len(rows) == 1:
        notes.append("one seed")
    if rows["source"].eq("recorded").any():
        notes.append("recorded")
    span = "–".join(dict.fromkeys(ends))
    return f"{span} ({', '.join(notes)})" if notes else span


def ranges(table: pd.DataFrame) -> pd.DataFrame:
    """One row per run and keys, with each measure's range over seeds in a column."""
    *labels, measures = _labels(table)
    cells = table.groupby([*labels, measures], sort=False)[list(table)].apply(described)
    rows = cells.index.droplevel("measure").unique()
    return cells.unstack(fill_value="").loc[rows, list(measures.unique())].rename_axis(columns=None)


def by_seed(table: pd.DataFrame) -> pd.DataFrame:
    """One row per run, keys and measure, with each seed's value and counts, and their mean."""
    counted = table["total"].notna()
    counts = " (" + table["hits"].astype(str) + "/" + table["total"].astype(str) + ")"
    plain = table["value"].map(partial(number, is_rate=False))
    cells = (table["value"].map(number) + counts).where(counted, plain)
    cells += table["source"].map({"recorded": " †", "recomputed": ""})
    if "budget" in table:
        cells += " layer " + table["layer"].astype(str) + ", ×" + table["scale"].astype(str)
    labels = _labels(table)
    means = table["value"].groupby(labels, sort=False).agg(["mean", "std", "count"])
    wide = cells.groupby([*labels, table["seed"]]).first().unstack(fill_value="").loc[means.index]
    wide.columns = [f"seed {seed}" for seed in wide.columns]
    spread = (" ± " + means["std"].map(number)).where(means["std"].notna(), "")
    summary = (means["mean"].map(number) + spread).where(means["count"] > 1, "one seed")
    return wide.assign(**{"mean ± sd": summary.where(means["count"] > 0, "")})


def _labels(table: pd.DataFrame) -> list[pd.Series]:
    keys = [key for key in keys_of(table) if table[key].notna().any()]
    return [table[key].astype(object).fillna("").astype(str) for key in ("run", *keys, "measure")]
