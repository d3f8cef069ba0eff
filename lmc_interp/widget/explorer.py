"""The explorer's controls, and how they drive its view."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from html import escape
from typing import Any

import ipywidgets as widgets
import plotly.graph_objects as go
import torch

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.data.facts import Fact
from lmc_interp.descriptions.views import view_of
from lmc_interp.editing.probes import editable
from lmc_interp.editing.report import Report
from lmc_interp.plot.style import CELLS, colours, label, styled
from lmc_interp.sites import Site
from lmc_interp.widget.view import Choice, answers_html, column, measure
from lmc_interp.zoo.checkpoint import load_checkpoint

MEASURES = ("direct", "strong", "weak", "unrelated 1-hop", "unrelated 2-hop")
MOST_ENTITIES = 20_000


def explore(
    models: Transformer | Mapping[str, Transformer] | Iterable[str] = tuple(CELLS),
) -> Explorer:
    """A notebook widget: edit a fact in several models, and see every answer change.

    Args:
        models: A model, a dict of models with one graph, or names of shipped ones.
    """
    if isinstance(models, Mapping):
        return Explorer(dict(models), "models[name]")
    if not isinstance(models, Iterable):
        return Explorer({"model": models}, "model")
    names = [models] if isinstance(models, str) else list(models)
    if not all(isinstance(name, str) for name in names):
        raise TypeError('Give several models as a dict, such as {"mine": model}.')
    return Explorer({name: load_checkpoint(name) for name in names}, "li.load(name)")


class Explorer(widgets.VBox):
    """Made by `explore`.

    Attributes:
        reports: What is on show, by model.
        code: The lines that give those reports.
    """

    def __init__(self, models: dict[str, Transformer], loading: str) -> None:
        graphs = {view_of(model).task.graph for model in models.values()}
        if len(graphs) != 1:
            raise ValueError("The explorer needs one or more models, all of the same graph.")
        self.models, self.loading, self.kg = models, loading, graphs.pop()
        if self.kg.vocab.n_entities > MOST_ENTITIES:
            raise ValueError(f"The explorer lists at most {MOST_ENTITIES:,} entities.")
        self.reports: dict[str, Report] = {}
        self.code, self._is_updating = "", False
        self._edit = lru_cache(256)(lambda choice, name: choice.edit(models[name]))
        self._make_controls()
        self.answers, self.source = widgets.HTML(), widgets.HTML()
        self.figure = go.FigureWidget(styled(go.Figure(), "", height=230))
        self.figure.update_layout(margin_t=10, yaxis={"range": [0, 1.04], "title": "rate"})
        ticks = [name.replace(" ", "<br>") for name in MEASURES]
        for name, colour in colours(models).items():
            self.figure.add_bar(name=label(name), x=ticks, marker_color=colour, hoverinfo="text")
        wrapping = widgets.Layout(flex_flow="row wrap")
        rows = (self.shown.values(), (self.head, self.relation, self.to), (self.site, self.scale))
        controls = [widgets.HBox(list(row), layout=wrapping) for row in rows]
        super().__init__([*controls, self.answers, self.figure, self.source])
        for control in (control for row in rows for control in row):
            control.observe(self._update, "value")
        self._update()

    def _make_controls(self) -> None:
        kg, configs = self.kg, [model.config for model in self.models.values()]
        heads = kg.vocab.decode(kg.triples[kg.is_single, 0].unique().tolist())
        if not heads:
            raise ValueError("This graph has no single-valued fact to edit.")
        facts, tails = editable(kg, 1)
        # Not None, which a dropdown takes for no choice at all.
        sites: dict[str, Site | str] = {"each model's default": ""}
        for layer in sorted({layer for config in configs for layer in config.memory_layers}):
            sites[f"memory, layer {layer}"] = Site("memory", layer=layer)
        for layer in range(max(config.n_layers for config in configs)):
            sites[f"MLP, layer {layer}"] = Site("mlp", layer=layer)
        narrow = widgets.Layout(width="auto", margin="0 1.5em 0 0")
        self.shown = {
            name: widgets.Checkbox(
                True, description=CELLS.get(name, [name])[0], indent=False, layout=narrow
            )
            for name in self.models
        }
        self.head = widgets.Dropdown(options=heads, description="head")
        self.relation = widgets.Dropdown(description="relation")
        self.to = widgets.Dropdown(options=kg.vocab.entities, description="new tail")
        self.site = widgets.Dropdown(options=list(sites.items()), description="site")
        self.scale = widgets.FloatSlider(2, min=0.25, max=8, step=0.25, description="strength ×")
        if facts:
            self.head.value, self.to.value = facts[0].head, tails[0]
            self._list_relations()
            self.relation.value = facts[0].relation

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
        edits, notes, scale = {}, [], self.scale.value
        for name in (name for name, box in self.shown.items() if box.value):
            try:
                edits[name] = self._edit(choice, name)
            except ValueError as error:  # Such as a site that this model lacks.
                notes.append(f"<p>{label(name)}: {escape(str(error))}</p>")
        self.reports = {
            name: measure(self.models[name], edit, scale) for name, edit in edits.items()
        }
        self.code = choice.code(list(edits), scale, self.loading)
        rates = {name: {m: r.rate(m) for m in MEASURES} for name, r in self.reports.items()}
        columns = {
            name: column(self.models[name], edits[name], scale, report, rates[name])
            for name, report in self.reports.items()
        }
        self.answers.value = (answers_html(columns) if edits else "") + "".join(notes)
        self.source.value = f'<pre style="line-height:1.4">{escape(self.code)}</pre>'
        with self.figure.batch_update():
            for name, bar in zip(colours(self.models), self.figure.data, strict=True):
                own = rates.get(name, {}).values()
                bar.visible = name in rates
                bar.y = [rate.value if rate.total else None for rate in own]
                bar.hovertext = [f"{label(name)}: {rate}" for rate in own]
