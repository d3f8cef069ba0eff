"""Low-rank changes to the value matrix of an MLP or of an expert."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.weights import Weights, stored_name
from lmc_interp.backends.base import Backend
from lmc_interp.backends.place import Activations
from lmc_interp.backends.resolve import layers_of
from lmc_interp.backends.rows import Rows
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.engine.intervention import Action, Firing, Intervention, Targets
from lmc_interp.sites import Index, Site


@dataclass(frozen=True, eq=False)
class Origin:
    """Tells a model from others, but not from its edited, lesioned or converted copies."""

    config: Config
    kg: KnowledgeGraph | None
    embedding_sample: Float[Tensor, "n d_model"]

    @classmethod
    def of(cls, backend: Backend) -> Origin:
        """The origin of whatever is made for this model."""
        sample = backend.unembedding[:8].to("cpu", torch.float32, copy=True)
        return cls(backend.config, backend.kg, sample)

    def check(self, backend: Backend) -> None:
        """Refuse any other model. The same loop with more or fewer steps is not another."""
        mine, theirs = self.embedding_sample, Origin.of(backend).embedding_sample
        if self.kg != backend.kg:
            cause = "its graph differs"
        elif replace(self.config, n_steps=backend.config.n_steps) != backend.config:
            cause = "its config differs"
        elif (mine - theirs).norm() > 0.01 * mine.norm():  # Rounding to bfloat16 stays below this.
            cause = "its weights differ"
        else:
            return
        raise ValueError(f"This edit was made for another model: {cause}.")


@dataclass(frozen=True, eq=False)
class Terms:
    """Rank-one terms, each adding key ⊗ value to the matrix that its layer (and expert) uses."""

    component: Literal["mlp", "memory"]
    layers: Int[Tensor, " term"]
    experts: Int[Tensor, " term"]
    keys: Float[Tensor, "term hidden"]
    values: Float[Tensor, "term d_model"]

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, index: Any) -> Terms:
        tensors = (self.layers, self.experts, self.keys, self.values)
        return Terms(self.component, *(tensor[index] for tensor in tensors))

    def scaled(self, factors: Float[Tensor, " term"] | float) -> Terms:
        """The terms, each times its factor."""
        return replace(self, values=self.values * torch.as_tensor(factors).reshape(-1, 1))

    def by_matrix(self, config: Config) -> dict[str, Tensor]:
        """For each weight that is changed, a mask of the terms that change it."""
        masks: dict[str, Tensor] = {}
        for layer in self.layers.unique().tolist():
            name = self.matrix_at(layer, config)
            masks[name] = masks.get(name, False) | (self.layers == layer)
        return masks

    def matrix_at(self, layer: int, config: Config) -> str:
        """The name of the weight that a layer uses."""
        return stored_name(f"blocks.{layer}.{self.component}.values.weight", config)


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightDelta(Intervention):
    """A change of weights that acts wherever they are used, unless it is restricted.

    It is added to the projection's output, so each query of a batch can have its own.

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
    pos: Index = None
    term_of_query: Int[Tensor, " query"] | None = None

    settings = ("scale", "step", "layer", "pos")

    def every(self, axis: str) -> Sequence[Any] | None:
        config = self.origin.config
        layers = list(self._uses(config))
        steps = sorted({config.step_of(layer) for layer in layers})
        return {"layer": layers, "step": steps}.get(axis)

    def actions(self, backend: Backend) -> list[Action]:
        terms = self.terms.scaled(self.scale)
        self.origin.check(backend)
        uses = self._uses(backend.config)
        site = Site(terms.component, step=self.step, layer=self.layer, pos=self.pos)
        actions: list[Action] = []
        for layer, place in zip(layers_of(backend, site), backend.places(site), strict=True):
            if layer not in uses:
                continue
            place = replace(place, module=f"blocks.{layer}.{terms.component}.values")
            if self.term_of_query is None:
                actions.append(AddTerms(place, terms[uses[layer]]))
            else:
                queries = uses[layer][self.term_of_query]
                queries = queries if place.queries is None else queries & place.queries
                actions.append(
                    AddOwnTerm(replace(place, queries=queries), terms, self.term_of_query)
                )
        if not actions:
            raise ValueError(
                f"This edit cannot act at {site}: the weights that it changes are used only at "
                f"layers {list(uses)}."
            )
        return actions

    def bake(self, backend: Backend, weights: Weights) -> Weights:
        self.origin.check(backend)
        if any(index is not None for index in (self.step, self.layer, self.pos)):
            raise ValueError("Weights act at every step and position; this edit is restricted.")
        changed = {}
        for name, mask in self.terms.by_matrix(backend.config).items():
            terms, weight = self.terms[mask].scaled(self.scale), weights[name].clone()
            matrices = weight if terms.component == "memory" else weight[None]
            for expert in terms.experts.unique().tolist():
                own = terms[terms.experts == expert]
                matrices[expert] += (own.keys.T @ own.values).to(weight)
            changed[name] = weight
        return changed

    def _uses(self, config: Config) -> dict[int, Tensor]:
        """Each layer that uses a changed weight, with a mask of the terms that change it."""
        masks = self.terms.by_matrix(config)
        layers = (
            config.memory_layers if self.terms.component == "memory" else range(config.n_layers)
        )
        names = {layer: self.terms.matrix_at(layer, config) for layer in layers}
        return {layer: masks[name] for layer, name in names.items() if name in masks}


@dataclass(frozen=True, eq=False)
class AddTerms(Action):
    """What the sum of the terms adds to a projection's output."""

    terms: Terms

    def change(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        hidden, *routing = (targets.gather(given) for given in firing.inputs)
        keys, values, experts = self.tensors(old, targets)
        hidden = hidden.to(old) if routing else hidden.to(old)[:, None]
        match = hidden @ keys.mT
        if routing:
            ids, weights = routing
            match = match * weights[..., None] * (ids[..., None] == experts[..., None, :])
        return old + (match.sum(dim=1, keepdim=True).to(old) @ values)[:, 0]

    @property
    def needs_positions(self) -> bool:
        return self.place.site.pos is not None

    def tensors(self, like: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        """Keys, values and experts, as [term, ...] or [token, term, ...]."""
        terms = self.terms
        return terms.keys.to(like), terms.values.to(like), terms.experts.to(like.device)

    def only_through(self, rows: Rows) -> Int[Tensor, "row n"]:
        return self.terms.experts.unique().to(rows.index).expand(len(rows), -1)


@dataclass(frozen=True, eq=False)
class AddOwnTerm(AddTerms):
    """What each query's own term adds."""

    term_of_query: Int[Tensor, " query"]

    def tensors(self, like: Tensor, targets: Targets) -> tuple[Tensor, Tensor, Tensor]:
        own = self.variants(targets.rows)[targets.row]
        keys, values, experts = (
            t.index_select(0, own)[:, None] for t in super().tensors(like, targets)
        )
        return keys, values, experts

    def variants(self, rows: Rows) -> Int[Tensor, " row"]:
        return self.term_of_query.to(rows.index)[rows.index]

    def only_through(self, rows: Rows) -> Int[Tensor, "row 1"]:
        return self.terms.experts.to(rows.index)[self.variants(rows), None]
