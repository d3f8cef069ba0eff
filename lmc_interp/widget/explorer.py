"""The explorer for models of a graph: its controls, and how they drive its view."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import ipywidgets as widgets
import torch

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.counting import Rate
from lmc_interp.data.facts import Fact
from lmc_interp.editing.report import Report
from lmc_interp.sites import Site
from lmc_interp.widget import results
from lmc_interp.widget.markup import lead, listing, page
from lmc_interp.widget.outcomes import Choice, Outcome, edits_by_depth, following, typical_choice

MOST_ENTITIES = 20_000


class Explorer(widgets.VBox):
    """Made by `explore`.

    Attributes:
        reports: What is on show, by model.
        code: The lines that give those reports.
    """

    def __init__(self, models: dict[str, Transformer], sources: Mapping[str, str]) -> None:
        self.models, self._sources, self.kg = models, sources, next(iter(models.values())).graph
        if self.kg.vocab.n_entities > MOST_ENTITIES:
            raise ValueError(f"The explorer lists at most {MOST_ENTITIES:,} entities.")
        self.reports: dict[str, Report] = {}
        self.code, self._is_updating = "", False
        self._edit = lru_cache(256)(lambda choice, name: choice.edit(models[name]))
        self._edits_by_depth = lru_cache(256)(
            lambda fact, to, name: edits_by_depth(models[name], [fact], [to])
        )
        self._make_controls()
        self.result, self.depth, self.answers = widgets.HTML(), widgets.HTML(), widgets.HTML()
        wrapping = widgets.Layout(flex_flow="row wrap")
        rows = (self.shown.values(), (self.head, self.relation, self.to), (self.site, self.scale))
        controls = [widgets.HBox(list(row), layout=wrapping) for row in rows]
        super().__init__([*controls, self.result, self.depth, self.answers])
        for control in (control for row in rows for control in row):
            control.observe(self._update, "value")
        self._update()

    def _make_controls(self) -> None:
        kg, configs = self.kg, [model.config for model in self.models.values()]
        heads = kg.vocab.decode(kg.triples[kg.is_single, 0].unique().tolist())
        if not heads:
            raise ValueError("This graph has no single-valued fact to edit.")
        # Not None, which a dropdown takes for no choice at all.
        sites: dict[str, Site | str] = {"each model's default": ""}
        for layer in sorted({layer for config in configs for layer in config.memory_layers}):
            sites[f"memory, layer {layer}"] = Site("memory", layer=layer)
        for layer in range(max(config.n_layers for config in configs)):
            sites[f"MLP, layer {layer}"] = Site("mlp", layer=layer)
        narrow = widgets.Layout(width="auto", margin="0 1.5em 0 0")
        self.shown = {
            name: widgets.Checkbox(
                True, description=results.title_of(name), indent=False, layout=narrow
            )
            for name in self.models
        }
        menu = {"layout": widgets.Layout(width="20em", max_width="98%")}
        self.head = widgets.Dropdown(options=heads, description="head", **menu)
        self.relation = widgets.Dropdown(description="relation", **menu)
        self.to = widgets.Dropdown(options=kg.vocab.entities, description="new tail", **menu)
        self.site = widgets.Dropdown(options=list(sites.items()), description="site", **menu)
        self.scale = widgets.FloatSlider(
            1, min=0.25, max=8, step=0.25, description="strength ×", continuous_update=False, **menu
        )
        if typical := typical_choice(kg, self.models.values()):
            self.head.value, self.to.value = typical.fact.head, typical.to
            self._list_relations()
            self.relation.value = typical.fact.relation

    def _list_relations(self) -> None:
        kg = self.kg
        own = (kg.triples[:, 0] == kg.vocab.entity(self.head.value)) & kg.is_single
        self._facts: dict[str, Fact] = {
            fact.relation: fact for fact in map(kg.fact, torch.nonzero(own)[:, 0].tolist())
        }
        options = tuple((f"{name} → {fact.tail}", name) for name, fact in self._facts.items())
        if options != self.relation.options:
            self.relation.options = options
            self.relation.value = options[0][1]

    def _update(self, change: Any = None) -> None:
        if self._is_updating:  # A new head changes the relation too.
            return
        self._is_updating = True
        try:
            self._list_relations()
            fact = self._facts[self.relation.value]
            self._show(Choice(fact, self.to.value, self.site.value or None))
        finally:
            self._is_updating = False

    def _show(self, choice: Choice) -> None:
        names = [name for name, box in self.shown.items() if box.value]
        outcomes, notes = {}, [] if names else [lead("Tick a model to see the edit.")]
        for name in names:
            try:
                edit = self._edit(choice, name)
            except (ValueError, NotImplementedError) as error:  # Such as a site that it lacks.
                notes.append(lead(f"{results.title_of(name)}: {error}"))
            else:
                outcomes[name] = Outcome.of(self.models[name], edit, self.scale.value)
        self.reports = {name: outcome.report for name, outcome in outcomes.items()}
        self.code = choice.code({name: self._sources[name] for name in outcomes}, self.scale.value)
        if not outcomes:
            self.result.value, self.depth.value, self.answers.value = page(*notes), "", ""
            return
        opening = lead(results.sentence(choice, outcomes))
        self.result.value = page(opening, results.summary(outcomes), *notes)
        self.depth.value = page(results.by_depth(outcomes, {name: {} for name in outcomes}))
        self.answers.value = page(results.answers(outcomes), listing(self.code))
        # Last, since it takes an edit for every layer. The rest is on show meanwhile.
        by_depth = {name: self._following(choice, name) for name in outcomes}
        self.depth.value = page(results.by_depth(outcomes, by_depth))

    def _following(self, choice: Choice, name: str) -> dict[int, Rate | None]:
        try:
            edits = self._edits_by_depth(choice.fact, choice.to, name)
        except ValueError, NotImplementedError:  # A user's memory need not be editable.
            return {}
        return following(self.models[name], edits, self.scale.value)
