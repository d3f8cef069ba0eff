"""What the explorer measures for one choice of fact, tail, site and strength."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.counting import Rate
from lmc_interp.data.facts import Fact
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.editing.edit import Edit, Edits
from lmc_interp.editing.probes import editable
from lmc_interp.editing.propagation import propagation
from lmc_interp.editing.report import Report
from lmc_interp.editing.rows import edit_row
from lmc_interp.editing.strength import failures_counted
from lmc_interp.engine.metrics import prediction
from lmc_interp.engine.sweep import sweep
from lmc_interp.sites import Site, per_query

MOST_PROBES, CANDIDATES = 40, 24
_UNGATED: dict[str, Any] = {"only_correct": False, "only_direct": False, "co_resident": False}


@dataclass(frozen=True)
class Choice:
    """An edit to try on several models. Without a site, each uses its own default."""

    fact: Fact
    to: str
    site: Site | None

    def edit(self, model: Transformer) -> Edit:
        """The edit at the first strength that succeeds."""
        with failures_counted():
            return edit_row(model, self.fact, to=self.to, key_at=self.site, overshoot=1)

    def code(self, sources: Mapping[str, str], scale: float) -> str:
        """Lines that print the same reports, given an expression for each model."""
        site = "" if self.site is None else f", key_at=li.{self.site!r}"
        options = ", ".join(f"{name}={value}" for name, value in _UNGATED.items())
        entries = "".join(f"    {name!r}: try_edit({each}),\n" for name, each in sources.items())
        return (
            "import lmc_interp as li\n\n"
            "def try_edit(model):\n"
            f"    fact = li.Fact({self.fact.head!r}, {self.fact.relation!r}, {self.fact.tail!r})\n"
            f"    edit = li.edit_row(model, fact, to={self.to!r}{site}, overshoot=1)\n"
            f"    options = dict({options})\n"
            f"    return li.propagation(model, edit.at(scale={scale:g}), **options)\n\n"
            f"reports = {{\n{entries}}}\n"
            'print(*(f"{name}\\n{report}" for name, report in reports.items()), sep="\\n\\n")'
        )


@dataclass(frozen=True, eq=False)
class Outcome:
    """An edit in one model, at a multiple of its strength, whether or not it takes."""

    model: Transformer
    edit: Edit
    scale: float
    report: Report

    @classmethod
    def of(cls, model: Transformer, edit: Edit, scale: float) -> Outcome:
        return cls(model, edit, scale, propagation(model, replace(edit, scale=scale), **_UNGATED))

    def answers(self) -> pd.DataFrame:
        """The direct query and its probes, with names before, expected and after."""
        rows, vocab = self.report.rows, self.model.graph.vocab
        asked = rows[rows["kind"].isin(["direct", "probe"])]
        asked = asked.sort_values("excluded", na_position="first", kind="stable")
        asked = asked.head(1 + MOST_PROBES)
        assert self.report.queries is not None
        queries = self.report.queries[asked.index.tolist()]
        # The report does not run a query that the edit implies no answer to.
        over = {"scale": [0, self.scale]}
        said = sweep(self.model, queries, self.edit, over=over, metric=prediction())
        before, after = (vocab.decode(each.tolist()) for each in said.to_numpy().astype(int))
        expected = vocab.decode(asked["expected"].clip(lower=0).tolist())
        return asked.assign(query=queries.text, before=before, expected=expected, after=after)


def edits_by_depth(model: Transformer, facts: Sequence[Fact], tails: Sequence[str]) -> Edits:
    """Each fact's edit at every read of the memory or, without one, at every MLP."""
    config = model.config
    layers = config.memory_layers if config.has_memory else range(config.n_layers)
    each = [(fact, to, layer) for fact, to in zip(facts, tails, strict=True) for layer in layers]
    facts, tails, depths = zip(*each, strict=True)
    site = Site("memory" if config.has_memory else "mlp", layer=per_query(depths))
    with failures_counted():
        return edit_row(model, facts, to=tails, key_at=site, overshoot=1)


def following(model: Transformer, edits: Edits, scale: float) -> dict[int, Rate | None]:
    """How many probes follow each of one fact's edits, by layer; None if it does not take."""
    scaled = Edits(replace(edits.stacked, scale=scale))
    by_edit = _follows(model, scaled).groupby(level="edit")
    return {
        layer: Rate.of(own.iloc[1:]) if own.iloc[0] else None  # The direct query comes first.
        for layer, (_, own) in zip(edits.stacked.terms.layers.tolist(), by_edit, strict=True)
    }


def typical_choice(kg: KnowledgeGraph, models: Iterable[Transformer]) -> Choice | None:
    """Of some random edits, the one whose rates lie closest to their means, at every depth."""
    facts, tails = editable(kg, CANDIDATES)
    if not facts:
        return None
    distance = np.zeros(len(facts))
    for model in models:
        try:
            with failures_counted():
                usual = edit_row(model, facts, to=tails, overshoot=1)
            by_depth = edits_by_depth(model, facts, tails)
        except ValueError, NotImplementedError:  # The explorer says why, for whatever fact.
            continue
        for edits in (usual, by_depth):
            rates = _follows(model, edits).groupby(["edit", "kind"], observed=True).mean()
            by_fact = rates.unstack(fill_value=0).to_numpy().reshape(len(facts), -1)
            distance += np.square(by_fact - by_fact.mean(axis=0)).mean(axis=1)
    best = int(distance.argmin())
    return Choice(facts[best], tails[best], None)


def _follows(model: Transformer, edits: Edits) -> pd.Series:
    """Whether each direct query and probe gives the new answer, by edit and kind."""
    rows = propagation(model, edits, unrelated=0, **_UNGATED).rows
    rows = rows[rows["excluded"].isna()].set_index(["edit", "kind"])
    return rows["after"] == rows["expected"]
