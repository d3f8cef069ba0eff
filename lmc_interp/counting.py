"""Rates that keep their counts, and gates that say what they left out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd
from jaxtyping import Int
from numpy.typing import ArrayLike
lazy import xarray as xr
lazy from scipy import stats


@dataclass(frozen=True)
class Rate:
    """So many hits out of so many trials.

    Attributes:
        clusters: Hits and trials of each group of trials that are not independent, if any.
    """

    hits: int
    total: int
    clusters: Int[np.ndarray, "2 cluster"] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, outcomes: ArrayLike, clusters: ArrayLike | None = None) -> Rate:
        """The rate of true outcomes, optionally with the cluster that each belongs to."""
        hit = np.asarray(outcomes, dtype=bool)
        if clusters is None:
            return cls(int(hit.sum()), hit.size)
        members = np.unique(np.asarray(clusters), return_inverse=True)[1]
        counts = np.stack([np.bincount(members, hit), np.bincount(members)]).astype(int)
        return cls(int(hit.sum()), hit.size, counts)

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        share = f"{self.value:.3f}" if self.total else "no data"
        return f"{share} ({self.hits:,}/{self.total:,})"

    @property
    def value(self) -> float:
        """Hits over trials; NaN if there were no trials."""
        return self.hits / self.total if self.total else float("nan")

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The 95% interval, by a bootstrap over clusters if there are any, else Wilson's."""
        if not self.total:
            return float("nan"), float("nan")
        trials = self.total if self.clusters is None else self.clusters.shape[1]
        # If all clusters agree, a bootstrap has no width; they are then the independent trials.
        if self.clusters is None or np.ptp(self.clusters[0] / self.clusters[1]) == 0:
            low, high = _wilson(round(self.value * trials), trials)
        else:
            low, high = stats.bootstrap(
                tuple(self.clusters),
                lambda hits, totals, axis: hits.sum(axis) / totals.sum(axis),
                paired=True,
                method="percentile",
                n_resamples=2000,
                batch=200,
                rng=0,
            ).confidence_interval
        return float(low), float(high)

    def as_row(self) -> dict[str, float]:
        """The rate, its counts and its interval, as a row of a table."""
        low, high = self.interval
        return {
            "rate": self.value,
            "hits": self.hits,
            "total": self.total,
            "low": low,
            "high": high,
        }


def rates(grid: xr.DataArray) -> pd.DataFrame:
    """Count the hits in each cell of a yes-or-no grid.

    Queries that a gate excluded are NaN in the grid, and are counted under "excluded".

    Returns:
        A row for each cell, with its rate, counts and 95% interval.
    """
    outcomes = grid.transpose(..., "query").to_numpy().reshape(-1, grid.sizes["query"])
    if not np.isin(outcomes[~np.isnan(outcomes)], (0, 1)).all():
        raise ValueError(f"Rates need a yes-or-no metric, and {grid.name!r} has other values.")
    table = pd.DataFrame(
        Rate.of(cell[~np.isnan(cell)]).as_row() | {"excluded": np.isnan(cell).sum()}
        for cell in outcomes
    )
    if grid.ndim > 1:
        table.index = grid.isel(query=0).to_series().index
    return table


def first_failed(gates: Mapping[str, ArrayLike]) -> pd.Categorical:
    """For each item, the name of the first gate that excludes it; missing if none does."""
    excludes = [np.asarray(mask) for mask in gates.values()]
    return pd.Categorical.from_codes(np.select(excludes, range(len(gates)), -1), list(gates))


@lru_cache(4096)  # SciPy takes a millisecond, and the cells of a table often have equal counts.
def _wilson(hits: int, trials: int) -> tuple[float, float]:
    return stats.binomtest(hits, trials).proportion_ci(method="wilson")
