"""What the explorer measures for one choice of fact, tail, site and strength."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.counting import Rate
from lmc_interp.data.facts import Fact
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.editing.edit import Edit
from lmc_interp.editing.probes import editable
from lmc_interp.editing.propagation import propagation
from lmc_interp.editing.report import Report
from lmc_interp.editing.rows import edit_row
from lmc_interp.editing.strength import failures_counted
from lmc_interp.engine.metrics import flips_to, prediction
from lmc_interp.engine.sweep import sweep
from lmc_interp.sites import Site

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
        return cls(model, edit, scale, propagation(model, edit.at(scale=scale), **_UNGATED))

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

    def following(self, edits: Mapping[int, Edit]) -> dict[int, Rate | None]:
        """How many probes follow each of some other edits of this fact; None if it fails."""
        rows = self.report.rows
        counted = rows[rows["kind"].isin(["direct", "probe"]) & rows["excluded"].isna()]
        assert self.report.queries is not None
        grid = sweep(
            self.model,
            self.report.queries[counted.index.tolist()],
            lambda layer: edits[layer].at(scale=self.scale),
            over={"layer": list(edits)},
            metric=flips_to(counted["expected"].tolist()),
        )
        return {
            layer: Rate.of(probes) if took else None
            for layer, (took, *probes) in zip(edits, grid.to_numpy(), strict=True)
        }


def sites_by_depth(model: Transformer) -> dict[int, Site]:
    """Each read of a model's memory or, if it has none, each MLP."""
    if model.config.has_memory:
        return {layer: Site("memory", layer=layer) for layer in model.config.memory_layers}
    return {layer: Site("mlp", layer=layer) for layer in range(model.config.n_layers)}


def typical_choice(kg: KnowledgeGraph, models: Iterable[Transformer]) -> Choice | None:
    """Of some random edits, the one whose rates lie closest to their means, in all the models."""
    facts, tails = editable(kg, CANDIDATES)
    if not facts:
        return None
    distance = pd.Series(0.0, range(len(facts)))
    for model in models:
        sites = list(sites_by_depth(model).values())
        # Some late sites too, so that the view by depth is typical as well.
        for site in (None, *sites[len(sites) // 3 :: 2]):
            try:
                rates = _rates_by_edit(model, facts, tails, site)
            except ValueError, NotImplementedError:  # The explorer says why, for whatever fact.
                continue
            distance += (rates - rates.mean()).pow(2).sum(axis=1)
    best = int(distance.argmin())
    return Choice(facts[best], tails[best], None)


def _rates_by_edit(
    model: Transformer, facts: list[Fact], tails: list[str], site: Site | None
) -> pd.DataFrame:
    """For each edit, whether it takes, and the share of its probes that follow."""
    with failures_counted():
        edits = edit_row(model, facts, to=tails, key_at=site, overshoot=1)
    rows = propagation(model, edits, unrelated=0, **_UNGATED).rows.query("excluded.isna()")
    follows = (rows["after"] == rows["expected"]).astype(float)
    return follows.groupby([rows["edit"], rows["kind"]], observed=True).mean().unstack()
