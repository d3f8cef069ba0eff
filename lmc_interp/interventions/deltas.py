"""Low-rank changes to the value matrix of an MLP or of an expert."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.data.spans import Span
from lmc_interp.descriptions.description import Component, Description, Matrix, Point
from lmc_interp.descriptions.matrices import Shown, by_expert
from lmc_interp.descriptions.view import View
from lmc_interp.devices import sent, sent_like
from lmc_interp.engine.action import Action, Firing, Targets
from lmc_interp.engine.intervention import Intervention, Weights
from lmc_interp.engine.place import Activations, Place
from lmc_interp.engine.resolve import layers_of
from lmc_interp.engine.rows import Rows
from lmc_interp.sites import Index, Site


@dataclass(frozen=True, eq=False)
class Origin:
    """Tells a model from others, but not from its edited, lesioned or converted copies."""

    config: str
    graph: str | None
    embedding_sample: Float[Tensor, "n d_model"]

    @classmethod
    def of(cls, view: View) -> Origin:
        """The origin of whatever is made for this model."""
        name = view.description.unembedding or view.description.embedding
        table = next(view.root.parameters()).detach() if name is None else view.weight(name)
        sample = table[:8].to("cpu", torch.float32, copy=True)
        config, kg = json.dumps(view.description.identity, default=str), view.task.vocabulary.kg
        return cls(config, None if kg is None else kg.fingerprint, sample)

    def check(self, view: View) -> None:
        """Refuse any other model. The same loop with more or fewer steps is not another."""
        other = Origin.of(view)
        mine, theirs = self.embedding_sample, other.embedding_sample
        if self.graph != other.graph:
            cause = "its graph differs"
        elif self.config != other.config or mine.shape != theirs.shape:
            cause = "its config differs"
        elif (mine - theirs).norm() > 0.01 * mine.norm():  # Rounding to bfloat16 stays below this.
            cause = "its weights differ"
        else:
            return
        raise ValueError(f"This edit was made for another model: {cause}.")


@dataclass(frozen=True, eq=False)
class Terms:
    """Rank-one terms, each adding key ⊗ value to the matrix that its layer (and expert) uses."""

    component: Component
    layers: Int[Tensor, " term"]
    experts: Int[Tensor, " term"]
    keys: Float[Tensor, "term hidden"]
    values: Float[Tensor, "term d_model"]

    @classmethod
    def joined(cls, several: Sequence[Terms]) -> Terms:
        """All their terms. No terms at all make an empty change."""
        if not (several := [terms for terms in several if len(terms)]):
            return cls("mlp", *torch.zeros(2, 0, dtype=torch.long), *torch.zeros(2, 0, 0))
        if len({(terms.component, terms.keys.shape[1]) for terms in several}) > 1:
            raise ValueError(
                "One edit cannot change matrices of two kinds. Bake the first edit, and edit that."
            )
        parts = zip(*((t.layers, t.experts, t.keys, t.values) for t in several), strict=True)
        return cls(several[0].component, *map(torch.cat, parts))

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: Any) -> Terms:
        tensors = (self.layers, self.experts, self.keys, self.values)
        return Terms(self.component, *(tensor[index] for tensor in tensors))

    def scaled(self, factors: Float[Tensor, " term"] | float) -> Terms:
        """The terms, each times its factor."""
        return replace(self, values=self.values * torch.as_tensor(factors).reshape(-1, 1))

    def uses(self, description: Description) -> dict[int, Bool[Tensor, " term"]]:
        """Each layer that uses a changed matrix, with a mask of the terms that change it."""
        if not len(self):
            return {}
        description.require(self.component)
        matrices = description.matrices.get(self.component, {})
        by_weight: dict[str, Tensor] = {}
        for layer in self.layers.unique().tolist():
            if layer not in matrices:
                raise ValueError(
                    f"This edit is of layer {layer}, where this model has no {self.component}."
                )
            name = matrices[layer].weight.name
            by_weight[name] = by_weight.get(name, False) | (self.layers == layer)
        return {
            n: by_weight[m.weight.name] for n, m in matrices.items() if m.weight.name in by_weight
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightDelta(Intervention):
    """A change of weights that acts wherever they are used, unless it is restricted.

    It is added to the matrix's product, so each query of a batch can have its own.

    Attributes:
        scale: Multiplies the whole change.
        step: With `layer` and `pos`, the only uses of the weights at which it acts.
        term_of_query: If set, each query gets this one term, and not the sum of all.
    """

    origin: Origin
    terms: Terms
    scale: float = 1.0
    step: Index = None
    layer: Index = None
    pos: Index | Span = None
    term_of_query: Int[Tensor, " query"] | None = None

    settings = ("scale", "step", "layer", "pos")

    def every(self, description: Description, axis: str) -> Sequence[Any] | None:
        layers = list(self.terms.uses(description))
        steps = sorted({description.step_of(layer) for layer in layers})
        return {"layer": layers, "step": steps}.get(axis)

    def actions(self, view: View) -> list[Action]:
        self.origin.check(view)
        if not len(self.terms):
            return []
        terms, uses = self.terms.scaled(self.scale), self.terms.uses(view.description)
        matrices = view.description.matrices[terms.component]
        site = Site(terms.component, step=self.step, layer=self.layer, pos=self.pos)
        actions: list[Action] = []
        for layer, queries in layers_of(view.description, site, list(matrices)).items():
            if layer not in uses:
                continue
            matrix = matrices[layer]
            if self.term_of_query is None:
                place = Place(site, matrix.output, queries).with_answers
                actions.append(AddTerms(place, matrix, terms[uses[layer]]))
            else:
                own = uses[layer][self.term_of_query]
                place = Place(site, matrix.output, own if queries is None else own & queries)
                actions.append(AddOwnTerm(place.with_answers, matrix, terms, self.term_of_query))
        if not actions:
            raise ValueError(
                f"This edit cannot act at {site}: the weights that it changes are used only at "
                f"layers {list(uses)}."
            )
        return actions

    def bake(self, view: View, weights: Weights) -> Weights:
        self.origin.check(view)
        if any(index is not None for index in (self.step, self.layer, self.pos)):
            raise ValueError("Weights act at every step and position; this edit is restricted.")
        changed = {}
        for layer, mask in self.terms.uses(view.description).items():
            matrix = view.description.matrices[self.terms.component][layer]
            if (name := matrix.weight.name) in changed:  # A loop uses it again.
                continue
            changed[name] = weight = weights.get(name, view.weight(name)).clone()
            terms = self.terms[mask].scaled(self.scale)
            for expert in terms.experts.unique().tolist():
                own = terms[terms.experts == expert]
                by_expert(matrix, weight)[expert] += (own.keys.T @ own.values).to(weight)
        return changed


@dataclass(frozen=True, eq=False)
class AddTerms(Action):
    """What the sum of the terms adds to a matrix's product."""

    matrix: Matrix
    terms: Terms

    def change(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        inputs = {point: targets.gather(firing.inputs[point]) for point in self.reads}
        experts, keys, values = self.tensors(targets)
        terms = sent(experts, old.device), sent_like(keys, old), sent_like(values, old)
        return old + Shown.to(self.matrix, inputs).times(*terms)

    @property
    def reads(self) -> tuple[Point, ...]:
        return self.matrix.inputs

    @property
    def needs_positions(self) -> bool:
        return self.place.site.pos is not None

    def tensors(self, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        """Experts, keys and values, as [term, ...] or [token, term, ...]."""
        return self.terms.experts, self.terms.keys, self.terms.values

    def alike(self, rows: Rows) -> Int[Tensor, " row"] | None:
        return None

    def only_through(self, rows: Rows) -> Int[Tensor, "row n"]:
        return self.terms.experts.unique().expand(len(rows), -1)


@dataclass(frozen=True, eq=False)
class AddOwnTerm(AddTerms):
    """What each query's own term adds."""

    term_of_query: Int[Tensor, " query"]

    def tensors(self, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        own = self.alike(targets.rows)[targets.row]
        experts, keys, values = (t.index_select(0, own)[:, None] for t in super().tensors(targets))
        return experts, keys, values

    def alike(self, rows: Rows) -> Int[Tensor, " row"]:
        return self.term_of_query[rows.index]

    def only_through(self, rows: Rows) -> Int[Tensor, "row 1"]:
        return self.terms.experts[self.alike(rows), None]
