"""What all studies share: the rows of their tables, and their samples."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.counting import Rate
from lmc_interp.data.queries import Queries
from lmc_interp.localization.probes import ProbeSet, confident_facts

VALUES = ["measure", "value", "hits", "total"]

Row = dict[str, Any]


def rows(measures: Mapping[str, Rate | float], **keys: Any) -> list[Row]:
    """One row per measure, all with the same keys."""
    return [
        {**keys, "measure": name, "value": float(value)}
        | ({"hits": value.hits, "total": value.total} if isinstance(value, Rate) else {})
        for name, value in measures.items()
    ]


def table(listed: Iterable[Row]) -> pd.DataFrame:
    """Rows as a table, with the keys first. A key that a row lacks is missing there."""
    frame = pd.DataFrame(list(listed))
    keys = [name for name in frame if name not in VALUES]
    frame = frame.reindex(columns=[*keys, *VALUES])
    numbers = frame[keys].select_dtypes("number")  # A missing step must not make the others 1.0.
    frame[numbers.columns] = numbers.convert_dtypes()
    return frame.astype({"value": float, "hits": "Int64", "total": "Int64"})


def rate_of(grid: xr.DataArray) -> Rate:
    """A yes-or-no grid as one rate, without the queries that a gate excluded."""
    outcomes = grid.to_numpy().ravel()
    return Rate.of(outcomes[~np.isnan(outcomes)])


def sample(queries: Queries, most: int) -> Queries:
    """The same random queries every time."""
    return queries[np.sort(np.random.default_rng(0).permutation(len(queries))[:most])]


def confident(model: Transformer, most: int | None = None) -> ProbeSet:
    """`confident_facts`, for a study that needs some."""
    if not (probes := confident_facts(model, most)):
        raise ValueError(f"The model is confident of no fact with a probe: {probes}.")
    return probes


def across(
    study: Callable[[Transformer], pd.DataFrame],
    models: Mapping[str, Transformer | Iterable[Transformer]],
) -> pd.DataFrame:
    """Run a study on several named models, or on lists of them.

    Returns:
        One table, with "run" and "seed" columns.
    """
    listed: list[Row] = []
    for name, given in models.items():
        for number, model in enumerate([given] if isinstance(given, Transformer) else given):
            seed = (model.history.recipe or {}).get("seed", number)
            listed += [
                {"run": name, "seed": seed, **row} for row in study(model).to_dict("records")
            ]
    return table(listed)
