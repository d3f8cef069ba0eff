"""What `propagation` found, query by query and as rates."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from html import escape
from typing import Any

import pandas as pd
import torch

from lmc_interp.counting import Rate, first_failed
from lmc_interp.data.facts import Fact
from lmc_interp.data.queries import Queries
from lmc_interp.editing.trials import KINDS, Questions, Replies, Trials
from lmc_interp.errors import unknown

GRAPH_MEASURES = ("direct", "strong", "weak", "unrelated 1-hop", "unrelated 2-hop", "co-resident")
# The published measures, and the kind of prompt that each looks at.
PUBLISHED = {
    "efficacy": "direct",
    "paraphrase": "paraphrase",
    "neighbourhood": "neighbour",
    "multi-hop": "probe",
}
GENERATED = {
    "generated": "direct",
    "generated paraphrase": "paraphrase",
    "generated multi-hop": "probe",
}
TEXT_MEASURES = (*PUBLISHED, *GENERATED, "direct", "strong", "weak", "unrelated 1-hop")
ON_PROBES = ("strong", "weak", "multi-hop", "generated multi-hop")
COSINE_BINS = (-1.0, 0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


@dataclass(frozen=True)
class Perplexity:
    """A language model's perplexity on so many tokens, before and after an edit."""

    before: float
    after: float
    tokens: int

    def __repr__(self) -> str:
        return (
            f"{self.before:.2f} -> {self.after:.2f} ({self.change:+.1%} on {self.tokens:,} tokens)"
        )

    @property
    def change(self) -> float:
        """As a share of what it was."""
        return self.after / self.before - 1


@dataclass(frozen=True, eq=False)
class Report:
    """The effects of edits. The published measures count every case, and the others are gated.

    Intervals resample edited facts, since the queries of one edit are not independent.

    Attributes:
        rows: `table` with token ids in place of names.
        measures: The names that `rate` takes.
        perplexity: For a language model, unless the edits are alternatives.
        queries: Those of the rows. A report that was loaded has only their text.
        names: Gives the columns of `table` that hold text.
    """

    facts: tuple[Fact, ...]
    rows: pd.DataFrame
    measures: tuple[str, ...]
    perplexity: Perplexity | None
    queries: Queries | None
    names: Callable[[], pd.DataFrame]

    @classmethod
    def of(
        cls,
        facts: tuple[Fact, ...],
        questions: Questions,
        trials: Trials,
        replies: Mapping[str, Replies],
        perplexity: Perplexity | None,
    ) -> Report:
        """The report of joined trials, and of the replies "before" and "after"."""
        columns = {name: values.numpy() for name, values in trials.columns.items()}
        rows: dict[str, Any] = {
            "edit": trials.edits.numpy(),
            "kind": pd.Categorical.from_codes(columns["kind"], KINDS),
            "split": pd.Categorical.from_codes(columns["split"], questions.splits),
            "before": replies["before"].said.numpy(),
            "expected": columns["expected"],
            "after": replies["after"].said.numpy(),
            "cosine": columns["cosine"],
            "excluded": first_failed(trials.gates),
        }
        for when, own in replies.items():
            rows |= {f"{name}_{when}": values.numpy() for name, values in own.columns.items()}
        is_text = trials.queries.kg is None
        table = pd.DataFrame(rows | ({"question": columns["question"]} if is_text else {}))
        names = partial(_names, table, trials.queries, dict(questions.long_names))
        measures = TEXT_MEASURES if is_text else GRAPH_MEASURES
        return cls(facts, table, measures, perplexity, trials.queries, names)

    def __repr__(self) -> str:
        lines, width = [f"Edited facts: {len(self.facts):,}"], 1 + max(map(len, self.measures))
        for name in self.measures:
            rate, is_gated = self.rate(name), name in GRAPH_MEASURES
            was = f", before {self.rate(name, before=True)}" if name in PUBLISHED else ""
            if rate.total or is_gated:
                lines.append(f"{name:<{width}} {rate}{was}")
            if name in ("strong", "multi-hop"):
                by_split = {split: self.rate(name, split) for split in self.splits}
                lines += [
                    f"  {s:<{width - 2}} {rate}" for s, rate in by_split.items() if rate.total
                ]
        if self.perplexity is not None:
            lines.append(f"{'perplexity':<{width}} {self.perplexity}")
        for (kind, gate), count in self.excluded.items():
            lines.append(f"excluded: {count:,} {kind}, {gate}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        summary = self.summary
        shown = summary[summary["total"] > 0].to_html(float_format="{:.3f}".format)
        left_out = self.excluded.to_frame("queries").to_html() if len(self.excluded) else ""
        folded = left_out and f"<details><summary>Excluded queries</summary>{left_out}</details>"
        fluency = (
            "" if self.perplexity is None else f"<p>Perplexity: {escape(repr(self.perplexity))}</p>"
        )
        return f"<p>Edited facts: {len(self.facts):,}</p>{shown}{fluency}{folded}"

    @property
    def splits(self) -> list[str]:
        """The groups of probes: a graph's splits, or the places of the edits in their questions."""
        return list(self.rows["split"].cat.categories)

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

    def rate(self, measure: str, split: str | None = None, *, before: bool = False) -> Rate:
        """Any rate.

        Args:
            measure: One of `measures`.
            split: For a measure of probes, one of `splits`.
            before: For a published measure, the unedited model's rate.
        """
        if measure not in self.measures:
            raise unknown("measure", measure, self.measures)
        if split is not None and split not in (
            splits := self.splits if measure in ON_PROBES else []
        ):
            raise unknown(f"split of {measure!r}:", split, splits or [None])
        if before and measure not in PUBLISHED:
            raise unknown("measure of the unedited model:", measure, PUBLISHED)
        if kind := (PUBLISHED | GENERATED).get(measure):
            rows = self.rows[self.rows["kind"] == kind]
        else:
            rows = self._counted("probe" if measure in ON_PROBES else measure)
        rows = rows if split is None else rows[rows["split"] == split]
        if kind:
            return _on_all_cases(rows, measure, "before" if before else "after")
        return _rate(rows, to_expected=measure in ("direct", "strong"))

    @property
    def summary(self) -> pd.DataFrame:
        """Every rate with its counts and 95% interval, and for text the unedited model's."""
        rates = {name: self.rate(name) for name in self.measures}
        for name in (name for name in ON_PROBES if name in self.measures):
            rates |= {f"{name}, {split}": self.rate(name, split) for split in self.splits}
        table = pd.DataFrame([rate.as_row() for rate in rates.values()], index=list(rates))
        was = {name: self.rate(name, before=True).value for name in PUBLISHED if name in rates}
        return table.assign(before=pd.Series(was)) if was else table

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
        names = self.names()
        table = self.rows.assign(**names.drop(columns="query"))
        table.insert(2, "query", names["query"])
        return table

    def _counted(self, kind: str) -> pd.DataFrame:
        return self.rows[(self.rows["kind"] == kind) & self.rows["excluded"].isna()]


def _names(rows: pd.DataFrame, queries: Queries, long_names: Mapping[int, str]) -> pd.DataFrame:
    columns = {"query": queries.text}
    for column in ("before", "expected", "after"):
        tokens = rows[column].where(rows[column] >= 0)
        known = torch.tensor(list({*tokens.dropna()} - {*long_names}), dtype=torch.long)
        names = dict(zip(known.tolist(), queries.like(known[:, None]).text, strict=False))
        columns[column] = tokens.map({**names, **long_names})
    return pd.DataFrame(columns)


def _on_all_cases(rows: pd.DataFrame, measure: str, when: str) -> Rate:
    if measure == "multi-hop":
        outcomes = (rows[when] == rows["expected"]).astype(float)
    elif measure in GENERATED:
        outcomes = rows["generated_after"]
    else:
        margins = rows[f"margin_{when}"].dropna()
        outcomes = margins < 0 if measure == "neighbourhood" else margins > 0
    # A question that is asked in several wordings is answered if any of them is.
    by_question = rows.assign(hit=outcomes).dropna(subset="hit").groupby("question")
    return _clustered(by_question["hit"].max() > 0, by_question[["edit"]].first())


def _rate(rows: pd.DataFrame, *, to_expected: bool) -> Rate:
    moved = rows["after"] != rows["before"]
    if not to_expected:
        return _clustered(moved, rows)
    # Of a forgotten fact, nothing is expected but that its answer goes.
    return _clustered(moved.where(rows["expected"] < 0, rows["after"] == rows["expected"]), rows)


def _clustered(hits: pd.Series, rows: pd.DataFrame) -> Rate:
    one_edit = rows["edit"].nunique() < 2
    return Rate.of(hits, clusters=None if one_edit else rows["edit"])
