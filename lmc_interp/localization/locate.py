"""The site of a fact: which expert or MLP, and which of its value rows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, overload

import torch
from jaxtyping import Float, Int
from torch import Tensor

from lmc_interp.backends.base import Model
from lmc_interp.backends.choice import backend_of
from lmc_interp.backends.resolve import layers_of
from lmc_interp.data.facts import Fact, listed_facts
from lmc_interp.data.queries import Queries
from lmc_interp.engine.metrics import flips_to
from lmc_interp.engine.planner import own_batches
from lmc_interp.engine.run import record
from lmc_interp.errors import require_count
from lmc_interp.localization.lens import first_true, read_layers
from lmc_interp.sites import COMPONENTS, Index, PerQuery, Site, as_site, per_query

Component = Literal["mlp", "memory"]

PAPER_ROWS = {"memory": 1, "mlp": 4}
# What a value matrix is shown: the hidden vectors, and for experts their ids and weights.
KEY_COMPONENTS = {"mlp": ["neuron"], "memory": ["expert_hidden", "expert_ids", "expert_weights"]}


@dataclass(frozen=True, slots=True)
class Location:
    """Where a fact is read. `pandas.DataFrame` makes a table of a list of these.

    Attributes:
        component: "memory" or "mlp".
        expert: The expert with the most routing weight; None for an MLP.
        weight: That weight; None for an MLP.
        rows: The most active hidden units, first the most. They are rows of the expert's or the
            MLP's value matrix, which the paper calls columns in the MLP's case.
    """

    fact: Fact
    component: Component
    step: int
    layer: int
    expert: int | None
    weight: float | None
    rows: tuple[int, ...]

    @property
    def site(self) -> Site:
        """The output of that memory read or MLP, at the answer position."""
        return Site(self.component, layer=self.layer, pos=-1)

    def __str__(self) -> str:
        where = f"step {self.step}, layer {self.layer}"
        if self.component == "mlp":
            return f"{self.fact}: MLP columns {list(self.rows)} ({where})"
        expert = f"expert {self.expert} with weight {self.weight:.2f}"
        return f"{self.fact}: {expert}, rows {list(self.rows)} ({where})"


@overload
def locate(
    model: Model, facts: Fact, *, at: Site | str | None = None, m: int | None = None
) -> Location: ...
@overload
def locate(
    model: Model, facts: Iterable[Fact], *, at: Site | str | None = None, m: int | None = None
) -> list[Location]: ...
def locate(
    model: Model,
    facts: Fact | Iterable[Fact],
    *,
    at: Site | str | None = None,
    m: int | None = None,
) -> Location | list[Location]:
    """Find where a fact, or each of many, is read. Only its direct query is run.

    Args:
        model: The model.
        facts: Facts of its graph, or of a language model.
        at: A "memory" or "mlp" site; by default the memory if there is one. Of several memory
            reads the first is taken. Of several MLPs, the first after which the logit lens
            reads the answer, or else the last.
        m: How many rows to list; by default the paper's 1 for an expert and 4 for an MLP.
    """
    backend, listed = backend_of(model), listed_facts(facts)
    queries = backend.asking(listed)
    keys = read_keys(model, queries, at, backend.tokens([fact.tail for fact in listed], queries))
    in_memory = keys.component == "memory"
    columns = [c.tolist() for c in (keys.layers, keys.experts, keys.weights, keys.top_rows(m))]
    locations = [
        Location(
            fact,
            keys.component,
            backend.config.step_of(layer),
            layer,
            expert if in_memory else None,
            weight if in_memory else None,
            tuple(top),
        )
        for fact, layer, expert, weight, top in zip(listed, *columns, strict=True)
    ]
    return locations[0] if isinstance(facts, Fact) else locations


@dataclass(frozen=True, eq=False)
class Keys:
    """What each query shows to a value matrix, on the CPU. An MLP is expert 0 with weight 1.

    Attributes:
        resid_norms: The length of the residual just after that matrix has written to it.
    """

    component: Component
    pos: Index
    layers: Int[Tensor, " query"]
    experts: Int[Tensor, " query"]
    weights: Float[Tensor, " query"]
    hidden: Float[Tensor, "query hidden"]
    resid_norms: Float[Tensor, " query"]

    def top_rows(self, m: int | None) -> Int[Tensor, "query m"]:
        """The `m` hidden units of largest magnitude."""
        m = PAPER_ROWS[self.component] if m is None else m
        require_count("m", m)
        if m > self.hidden.shape[1]:
            raise ValueError(f"m is {m}, but this site has {self.hidden.shape[1]} rows.")
        return self.hidden.abs().topk(m, dim=1).indices


def read_keys(
    model: Model,
    queries: Queries,
    at: Site | str | None,
    answers: Int[Tensor, " query"] | None = None,
) -> Keys:
    """The dominant expert and its hidden vector, or the MLP's, at each query's site.

    Of several MLPs, it is the first after which the lens reads the answer: the graph's, if any.
    """
    site, component = key_site(model, at)
    candidates = torch.tensor(sorted(layers_of(backend_of(model), site)))
    layers = candidates[0].expand(len(queries))
    if component == "mlp" and len(candidates) > 1:
        lens = Site("resid", layer=candidates.tolist(), pos=-1)
        with own_batches():
            reads = read_layers(model, queries, lens, [flips_to(None if queries.kg else answers)])[
                0, :, 0
            ]
        layers = candidates[first_true(reads, otherwise=len(candidates) - 1)]
    site = Site("resid", layer=per_query(layers), pos=site.pos)
    sites = [site, *(replace(site, component=name) for name in KEY_COMPONENTS[component])]
    with own_batches():
        resid, hidden, *routing = (values.cpu() for values in record(model, queries, sites))
    experts, weights = torch.zeros_like(layers), torch.ones(len(queries))
    if routing:
        weights, slots = routing[1].max(dim=1)
        everyone = torch.arange(len(queries))
        experts, hidden = routing[0][everyone, slots], hidden[everyone, slots]
    precise = torch.promote_types(hidden.dtype, torch.float32)
    weights, hidden, resid = (values.to(precise) for values in (weights, hidden, resid))
    return Keys(component, site.pos, layers.clone(), experts, weights, hidden, resid.norm(dim=1))


def key_site(model: Model, at: Site | str | None) -> tuple[Site, Component]:
    """The site at which keys are taken, at a single position, and whose matrix it is."""
    site = as_site(
        ("memory" if backend_of(model).config.n_experts else "mlp") if at is None else at
    )
    name = COMPONENTS.get(site.component, "")
    if not name.startswith(("memory.", "mlp.", "hook_mlp")):
        raise ValueError(f"Facts are located at a 'memory' or an 'mlp' site, not at {site}.")
    given = site.indices
    if given.keys() - {"step", "layer", "pos"} or not all(
        isinstance(index, int | PerQuery if axis == "pos" else int | tuple)
        for axis, index in given.items()
    ):
        raise ValueError(f"{site} may give only steps or layers, and a single position.")
    component: Component = "memory" if name.startswith("memory.") else "mlp"
    return replace(site, component=component, pos=given.get("pos", -1)), component
