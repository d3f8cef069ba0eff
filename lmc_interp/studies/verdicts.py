"""The rules that decide whether a claim of the paper holds here. They read per-seed values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

Verdict = Literal[
    "holds", "same direction, other size", "depends on the reading", "differs", "undecided"
]
Values = Float[np.ndarray, " seed"]

SIGNIFICANCE = 0.05
NEVER_NEEDS = 3
OTHER_SIZE: Verdict = "same direction, other size"
# A gap has the paper's size if it is within this factor of it.
SAME_SIZE_FACTOR = 2
# A range is widened at each end by half of that end, within these bounds.
LEAST_MARGIN, MOST_MARGIN = 0.01, 0.1
# What a mechanism's figure must have over its control's, and one single run's over another's.
LEAST_GAP = 0.1


class Figure:
    """One number per seed: a measure of one or more runs in one study's table."""

    def __init__(self, study: str, runs: str, measure: str, **keys: Any) -> None:
        self.study, self.runs, self.measure, self.keys = study, runs.split(), measure, keys

    def rows(self, tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
        """Its rows, in the order of runs and seeds."""
        if self.study not in tables:
            return pd.DataFrame(columns=["run", "seed", "value", "hits", "total", "source"])
        table = tables[self.study]
        chosen = table["run"].isin(self.runs) & (table["measure"] == self.measure)
        for key, value in self.keys.items():
            chosen &= table[key] == value
        return table[chosen & table["value"].notna()]


@dataclass(frozen=True)
class Rule:
    """A test of some figures. With fewer than `seeds` seeds of any run, it decides nothing."""

    figures: tuple[Figure, ...]
    seeds: int = 5

    def judge(self, tables: Mapping[str, pd.DataFrame]) -> tuple[Verdict, str]:
        """The verdict, and the statistic or the lack that it rests on."""
        found = [figure.rows(tables) for figure in self.figures]
        for figure, rows in zip(self.figures, found, strict=True):
            for run in figure.runs:
                if (count := (rows["run"] == run).sum()) < self.seeds:
                    return "undecided", f"{count} of {self.seeds} seeds of {run}"
        return self.decide(*(rows["value"].to_numpy(float) for rows in found))

    def decide(self, *values: Values) -> tuple[Verdict, str]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Within(Rule):
    """Holds if the 95% interval of the mean over seeds lies inside the paper's widened range.

    If it lies wholly outside, it has the same direction provided that both are rates on the same
    side of one half, and differs otherwise. A second figure is a control: if that is about as high,
    agreement shows nothing.
    """

    low: float
    high: float

    def decide(self, *values: Values) -> tuple[Verdict, str]:
        own, *controls = values
        low, high = mean_interval(own)
        least, most = self.low - _margin(self.low), self.high + _margin(self.high)
        evidence = f"mean in [{low:.3f}, {high:.3f}], against [{least:.3f}, {most:.3f}]"
        if high < least or most < low:
            ends = np.array([low, high, self.low, self.high])
            if not ((ends < 0.5).all() or ((ends > 0.5) & (ends <= 1)).all()):
                return "differs", evidence
            verdict = OTHER_SIZE
        else:
            verdict = "holds" if least <= low and high <= most else "undecided"
        for control in controls:
            if abs(own.mean() - control.mean()) <= LEAST_GAP:
                return "undecided", f"its control has {control.mean():.3f}; {evidence}"
        return verdict, evidence


def _margin(end: float) -> float:
    return min(max(end / 2, LEAST_MARGIN), MOST_MARGIN)


class Always(Rule):
    """Holds if it is true of every seed. Differs otherwise."""

    def decide(self, *values: Values) -> tuple[Verdict, str]:
        evidence = f"{int(values[0].sum())} of {len(values[0])} runs"
        return "holds" if values[0].all() else "differs", evidence


class Never(Rule):
    """Differs if any seed has an onset. Holds if none has, though each ran three times as long
    as the slowest onset of the other runs, all of which have one."""

    def decide(self, *values: Values) -> tuple[Verdict, str]:
        onsets, lengths, others = values
        if crossed := int(np.isfinite(onsets).sum()):
            return "differs", f"{crossed} of {len(onsets)} runs cross"
        evidence = f"none in {lengths.min():,.0f} steps; slowest other onset {others.max():,.0f}"
        return "holds" if lengths.min() >= NEVER_NEEDS * others.max() else "undecided", evidence


class Separated(Rule):
    """Holds if every seed of the first figure exceeds every seed of the second. Differs
    otherwise."""

    def decide(self, *values: Values) -> tuple[Verdict, str]:
        first, second = values
        return "holds" if first.min() > second.max() else "differs", comparison(first, second)


@dataclass(frozen=True, kw_only=True)
class Gap(Rule):
    """The base of rules that want the first figure above the second.

    Attributes:
        paper: The paper's two figures, if it has them.
        as_ratio: Whether their gap is the logarithm of their ratio, as for onsets.
    """

    paper: tuple[float, float] | None = None
    as_ratio: bool = False

    def sized(self, first: Values, second: Values) -> Verdict:
        """The verdict on a gap that has the paper's direction."""
        if self.paper is None:
            return "holds"
        pairs = np.array([(first.mean(), second.mean()), self.paper])
        ours, theirs = -np.diff(np.log(pairs) if self.as_ratio else pairs)[:, 0]
        return "holds" if 1 / SAME_SIZE_FACTOR <= ours / theirs <= SAME_SIZE_FACTOR else OTHER_SIZE


class Above(Gap):
    """The first figure must be higher by an exact two-sided Mann-Whitney test at 0.05.
    Differs if it is lower by that test."""

    def decide(self, *values: Values) -> tuple[Verdict, str]:
        first, second = values
        u, p = mann_whitney(first, second)
        if p >= SIGNIFICANCE:
            return "undecided", comparison(first, second)
        is_higher = u > len(first) * len(second) / 2
        return self.sized(first, second) if is_higher else "differs", comparison(first, second)


class Exceeds(Gap):
    """For single runs. The first figure's mean must be above the second's by more than 0.1.
    Differs if it is not above it at all."""

    def decide(self, *values: Values) -> tuple[Verdict, str]:
        gap = values[0].mean() - values[1].mean()
        evidence = f"difference {gap:+.3f}, against a margin of {LEAST_GAP}"
        if gap > LEAST_GAP:
            return self.sized(*values), evidence
        return "undecided" if gap > 0 else "differs", evidence


class Alike(Rule):
    """Differs if an exact two-sided Mann-Whitney test at 0.05 finds a difference. Holds if it finds
    none and the interval of the difference includes zero. That does not show that there is none."""

    def decide(self, *values: Values) -> tuple[Verdict, str]:
        if mann_whitney(*values)[1] < SIGNIFICANCE:
            return "differs", comparison(*values)
        low, high = mean_interval(*values) if np.isfinite(np.concatenate(values)).all() else (1, 1)
        return "holds" if low <= 0 <= high else "undecided", comparison(*values)


def mann_whitney(first: Values, second: Values) -> tuple[float, float]:
    """U and the two-sided p over every regrouping of the seeds, which is exact with ties too."""
    ranks = stats.rankdata(np.concatenate([first, second]))  # An onset of never is infinite.
    # Past this many regroupings, as with ten seeds a side, a seeded sample stands in for them.
    method = stats.PermutationMethod(n_resamples=200_000, rng=0)
    u, p = stats.mannwhitneyu(ranks[: len(first)], ranks[len(first) :], method=method)
    return float(u), float(p)


def mean_interval(*samples: Values) -> tuple[float, float]:
    """The 95% bootstrap interval of one sample's mean, or of the first's less the second's."""

    def statistic(*drawn: np.ndarray, axis: int = -1) -> np.ndarray:
        return drawn[0].mean(axis) - sum(other.mean(axis) for other in drawn[1:])

    if all(np.ptp(sample) == 0 for sample in samples):
        return (float(statistic(*samples)),) * 2
    low, high = stats.bootstrap(samples, statistic, method="percentile", rng=0).confidence_interval
    return float(low), float(high)


def comparison(first: Values, second: Values) -> str:
    """The test of two samples and the interval of their difference, in words."""
    u, p = mann_whitney(first, second)
    test = f"U = {u:g}/{len(first) * len(second)}, p = {p:.4f}"
    if not np.isfinite(np.concatenate([first, second])).all():
        return test
    low, high = mean_interval(first, second)
    digits = 0 if max(abs(low), abs(high)) >= 10 else 3  # Steps, or rates.
    return f"{test}; difference of means in [{low:,.{digits}f}, {high:,.{digits}f}]"
