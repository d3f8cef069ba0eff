"""What `propagation` found, query by query and as rates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from lmc_interp.counting import Rate, first_failed
from lmc_interp.data.facts import Fact
from lmc_interp.data.queries import Queries
from lmc_interp.editing.probes import PROBE_SPLITS
from lmc_interp.editing.trials import KINDS, Trials
from lmc_interp.errors import unknown

GRAPH_MEASURES = ("direct", "strong", "weak", "unrelated 1-hop", "unrelated 2-hop", "co-resident")
# ROME's scores, and the kind of prompt on which each compares the new answer with the old.
SCORES = {"efficacy": "direct", "paraphrase": "paraphrase", "neighbourhood": "neighbour"}
TEXT_MEASURES = ("direct", *SCORES, "strong", "weak", "unrelated 1-hop")
COSINE_BINS = (-1.0, 0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


@dataclass(frozen=True, eq=False)
class Report:
    """The effects of edits. Every rate but "direct" and "efficacy" counts only direct successes.

    Intervals resample edited facts, since the queries of one edit are not independent.

    Attributes:
        rows: `table` with token ids in place of names.
        long_names: The answers of several tokens, by the numbers that stand for them in `rows`.
    """

    facts: tuple[Fact, ...]
    queries: Queries
    rows: pd.DataFrame
    long_names: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        facts: tuple[Fact, ...],
        trials: Trials,
        before: Int[Tensor, " trial"],
        after: Int[Tensor, " trial"],
    ) -> Report:
        """The report of joined trials and their answers."""
        columns = {name: values.numpy() for name, values in trials.columns.items()}
        rows: dict[str, Any] = {
            "edit": trials.edits.numpy(),
            "kind": pd.Categorical.from_codes(columns["kind"], KINDS),
            "split": pd.Categorical.from_codes(columns["split"], PROBE_SPLITS),
            "before": before.numpy(),
            "expected": columns["expected"],
            "after": after.numpy(),
            "cosine": columns["cosine"],
            "excluded": first_failed(trials.gates),
        }
        rows |= {name: values for name, values in columns.items() if name.startswith("margin")}
        return cls(facts, trials.queries, pd.DataFrame(rows))

    def __repr__(self) -> str:
        lines = [f"Edited facts: {len(self.facts):,}"]
        for name in self.measures:
            lines.append(f"{name:<16} {self.rate(name)}")
            if name == "strong":
                by_split = {split: self.rate(name, split) for split in PROBE_SPLITS}
                lines += [f"  {split:<14} {rate}" for split, rate in by_split.items() if rate.total]
        for (kind, gate), count in self.excluded.items():
            lines.append(f"excluded: {count:,} {kind}, {gate}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        summary = self.summary
        shown = summary[summary["total"] > 0].to_html(float_format="{:.3f}".format)
        left_out = self.excluded.to_frame("queries").to_html() if len(self.excluded) else ""
        folded = left_out and f"<details><summary>Excluded queries</summary>{left_out}</details>"
        return f"<p>Edited facts: {len(self.facts):,}</p>{shown}{folded}"

    @property
    def measures(self) -> tuple[str, ...]:
        """The names that `rate` takes."""
        return TEXT_MEASURES if self.queries.kg is None else GRAPH_MEASURES

    @property
    def direct(self) -> Rate:
        """Edited facts whose direct query gives the new tail."""
        return self.rate("direct")

    @property
    def strong(self) -> Rate:
        """Probes that give the answer that the edit implies (Eq. 3)."""
        return self.rate("strong")

    @property
    def weak(self) -> Rate:
        """Probes whose answer changed at all."""
        return self.rate("weak")

    @property
    def unrelated_1hop(self) -> Rate:
        """Other facts whose answer moved."""
        return self.rate("unrelated 1-hop")

    @property
    def unrelated_2hop(self) -> Rate:
        """2-hop queries that use no edited fact and whose answer moved."""
        return self.rate("unrelated 2-hop")

    @property
    def co_resident(self) -> Rate:
        """Facts with an edited fact's dominant expert whose answer moved."""
        return self.rate("co-resident")

    def rate(self, measure: str, split: str | None = None) -> Rate:
        """Any rate. "strong" and "weak" take a split: "train", "id", "ood" or "mixed"."""
        if measure not in self.measures:
            raise unknown("measure", measure, self.measures)
        on_probes = measure in ("strong", "weak")
        if split is not None and (not on_probes or split not in PROBE_SPLITS):
            raise unknown(f"split of {measure!r}:", split, PROBE_SPLITS if on_probes else [None])
        if measure in SCORES:
            rows = self._counted(SCORES[measure])
            margins = rows["margin_after"]
            return _clustered(margins < 0 if measure == "neighbourhood" else margins > 0, rows)
        rows = self._counted("probe" if on_probes else measure)
        if split is not None:
            rows = rows[rows["split"] == split]
        return _rate(rows, to_expected=measure in ("direct", "strong"))

    @property
    def summary(self) -> pd.DataFrame:
        """Every rate with its counts and 95% interval."""
        rates = {name: self.rate(name) for name in self.measures}
        for name in ("strong", "weak") if self.queries.kg else ():
            rates |= {f"{name}, {split}": self.rate(name, split) for split in PROBE_SPLITS}
        return pd.DataFrame([rate.as_row() for rate in rates.values()], index=list(rates))

    def leakage(self, bins: Sequence[float] = COSINE_BINS) -> pd.DataFrame:
        """Co-resident facts that moved, by their hidden vector's cosine with the edited one."""
        rows = self._counted("co-resident")
        cosines = pd.cut(rows["cosine"].clip(-1, 1 - 1e-6), list(bins), right=False)
        groups = rows.groupby(cosines, observed=False)
        table = {cosine: _rate(group, to_expected=False).as_row() for cosine, group in groups}
        return pd.DataFrame.from_dict(table, orient="index").rename_axis("cosine")

    @property
    def excluded(self) -> pd.Series:
        """How many queries of each kind each gate kept out of the rates."""
        return self.rows.groupby(["kind", "excluded"], observed=True).size()

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per edit and query, with its answers before, expected and after, and any gate.

        "edit" indexes `facts`; it is -1 for queries that belong to no single fact of a joint edit.
        """
        table = self.rows.copy()
        for column in ("before", "expected", "after"):
            tokens = table[column].where(table[column] >= 0)
            known = torch.tensor(list({*tokens.dropna()} - {*self.long_names}), dtype=torch.long)
            names = dict(zip(known.tolist(), self.queries.like(known[:, None]).text, strict=False))
            table[column] = tokens.map({**names, **self.long_names})
        table.insert(2, "query", self.queries.text)
        return table

    def _counted(self, kind: str) -> pd.DataFrame:
        return self.rows[(self.rows["kind"] == kind) & self.rows["excluded"].isna()]


def _rate(rows: pd.DataFrame, *, to_expected: bool) -> Rate:
    hits = rows["after"] == rows["expected"] if to_expected else rows["after"] != rows["before"]
    return _clustered(hits, rows)


def _clustered(hits: pd.Series, rows: pd.DataFrame) -> Rate:
    one_edit = rows["edit"].nunique() < 2
    return Rate.of(hits, clusters=None if one_edit else rows["edit"])
