"""A claim of the paper, and its row in the table of verdicts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import pandas as pd

from lmc_interp.studies.summaries import described
from lmc_interp.studies.verdicts import Figure, Gap, Rule, Verdict, Within

COLUMNS = ["where", "claim", "paper", "here", "verdict", "evidence"]


@dataclass(frozen=True)
class Side:
    """One of two things that a claim compares, with the paper's figure as a number and in words."""

    name: str
    figure: Figure
    paper: float | None = None
    shown: str | None = None


@dataclass(frozen=True)
class Reading:
    """One way to take a claim: its rule, and our figures to show, by name."""

    rule: Rule
    shown: Mapping[str, Figure]


@dataclass(frozen=True)
class Claim:
    """What the paper says, where, and with what figure. Most have one reading, without a name."""

    where: str
    statement: str
    paper: str
    readings: Mapping[str, Reading]

    def row(self, tables: Mapping[str, pd.DataFrame]) -> tuple[str, ...]:
        """The values of `COLUMNS`."""
        verdicts: set[Verdict] = set()
        ours, evidence = [], []
        for name, reading in self.readings.items():
            verdict, grounds = reading.rule.judge(tables)
            figures = (f"{n} {described(f.rows(tables))}".strip() for n, f in reading.shown.items())
            ours.append(f"{name}: {'; '.join(figures)}" if name else "; ".join(figures))
            evidence.append(f"{name}: {verdict} ({grounds})" if name else grounds)
            verdicts.add(verdict)
        overall = verdicts.pop() if len(verdicts) == 1 else "depends on the reading"
        return self.where, self.statement, self.paper, ". ".join(ours), overall, ". ".join(evidence)


def ruled(where: str, statement: str, paper: str, rule: Rule) -> Claim:
    """A claim that shows the first of its rule's figures."""
    return Claim(where, statement, paper, {"": Reading(rule, {"": rule.figures[0]})})


def near(
    where: str,
    statement: str,
    figure: Figure,
    low: float,
    high: float,
    control: Figure | None = None,
) -> Claim:
    """A claim that a figure lies in a range."""
    shown = {"": figure} | ({} if control is None else {"control": control})
    rule = Within(tuple(shown.values()), low=low, high=high)
    paper = f"{low:g}" if low == high else f"{low:g}–{high:g}"
    return Claim(where, statement, paper, {"": Reading(rule, shown)})


def compared(
    where: str, statement: str, kind: type[Rule], *sides: Side, sooner: bool = False, seeds: int = 5
) -> Claim:
    """A claim about two sides. The first is to be the higher or, of onsets, the `sooner`."""
    higher, lower = sides[::-1] if sooner else sides
    rule = kind((higher.figure, lower.figure), seeds)
    if isinstance(rule, Gap) and higher.paper is not None and lower.paper is not None:
        rule = replace(rule, paper=(higher.paper, lower.paper), as_ratio=sooner)
    figures = (
        f"{s.name} {s.shown or format(s.paper, 'g')}"
        for s in sides
        if s.shown or s.paper is not None
    )
    shown = {side.name: side.figure for side in sides}
    return Claim(where, statement, "; ".join(figures) or "no figure", {"": Reading(rule, shown)})


def either(by_reading: Mapping[str, Claim]) -> Claim:
    """One claim from its forms under several readings of the paper."""
    first = next(iter(by_reading.values()))
    return replace(first, readings={name: each.readings[""] for name, each in by_reading.items()})


def judged(claims: Iterable[Claim], tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Each claim beside our figures, with its verdict and what that rests on."""
    return pd.DataFrame([claim.row(tables) for claim in claims], columns=COLUMNS)
