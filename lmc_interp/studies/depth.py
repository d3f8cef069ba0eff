"""Why the depth of an edit decides: when, and in what form, the second hop takes in the bridge."""

from dataclasses import replace

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
lazy import xarray as xr

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.editing.propagation import propagation
from lmc_interp.engine.metrics import correct, flips_to
from lmc_interp.engine.run import record
from lmc_interp.engine.sweep import score, sweep
from lmc_interp.interventions.patching import add, patch
from lmc_interp.interventions.reading import read
from lmc_interp.localization.lens import logit_lens
from lmc_interp.sites import ALL, Site
from lmc_interp.studies.edits import paper_edits
from lmc_interp.studies.tidy import rate_of, rows, sample, table

CHAINS, PAIRS, FACTS = 500, 120, 80
# The first relation's token, where a fact's own query is answered and a chain has its bridge.
FIRST_HOP = Site("resid", pos=1)

# Yes-or-no grids (layer, query), by the name of their measure.
type Grids = dict[str, xr.DataArray]


def timing(model: Transformer) -> pd.DataFrame:
    """Find when each hop is done, and how late and in what form a new bridge is still used.

    Returns:
        These rates for each layer, of the residual that leaves it.

        - "bridge is readable", "answer is readable": the logit lens reads that hop's result.
        - "donor's bridge is used": the answer follows another query's residual, put at the first
          hop's token.
        - "first edit", "largest edit": an unedited model gets the residual that the paper's edit,
          in either reading, gives that token, but only from this layer on. The edit is the same
          throughout, so only its timing differs, and it touches no other token.
        - "state": the token gains the mean residual of the facts that have the new tail, less
          that of the facts that have the old one.
        - "embedding": it gains a vector of the same length along Eq. 4's direction.

        The last four come as "direct" and "strong", on the same facts and probes.
    """
    grids = _hops(model) | _new_bridges(model)
    return table(
        row
        for layer in range(model.config.n_layers)
        for row in rows({name: rate_of(grid[layer]) for name, grid in grids.items()}, layer=layer)
    )


def _hops(model: Transformer) -> Grids:
    chains, pairs = sample(model.graph.split("id"), CHAINS), model.graph.bridge_pairs(PAIRS)
    metrics = {"bridge": flips_to(chains.bridges), "answer": correct()}
    lens = logit_lens(model, chains, metric=metrics)
    swap, flips = patch(FIRST_HOP, pairs.donor), flips_to(pairs.donor)
    swapped = sweep(model, pairs.recipient, swap, over={"layer": ALL}, metric=flips)
    are_right = (score(model, pairs.recipient) * score(model, pairs.donor)).bool().numpy()
    return {
        "bridge is readable": lens.sel(metric="bridge", pos=1),
        "answer is readable": lens.sel(metric="answer", pos=2),
        "donor's bridge is used": swapped[:, are_right],
    }


def _new_bridges(model: Transformer) -> Grids:
    kg, edits = model.graph, paper_edits(model, FACTS)
    report = propagation(model, edits, unrelated=0, co_resident=False)
    largest = paper_edits(model, FACTS, choose="largest")
    took = (edits.stacked.succeeded & largest.stacked.succeeded).numpy()[report.rows["edit"]]
    asked = report.rows[report.rows["excluded"].isna() & took]
    if asked.empty or report.queries is None:
        raise ValueError("No edit took on a fact that the model knows.")
    queries, owners = report.queries[asked.index.tolist()], torch.tensor(asked["edit"].to_numpy())
    old = torch.tensor([kg.vocab.entity(fact.tail) for fact in edits.stacked.facts])[owners]
    new = torch.tensor([kg.vocab.entity(tail) for tail in edits.stacked.to])[owners]

    states, embeddings = _states_of_entities(model), model.W_E.detach().cpu().float()
    state = states[new] - states[old]
    direction = F.normalize(embeddings[new] - embeddings[old], dim=1)
    embedding = state.norm(dim=2, keepdim=True) * direction[:, None]
    first, late = (
        read("resid", queries, replace(each.stacked, term_of_query=owners))
        for each in (edits, largest)
    )
    ways = {
        "first edit": lambda layer: patch(FIRST_HOP.at(layer=layer), first),
        "largest edit": lambda layer: patch(FIRST_HOP.at(layer=layer), late),
        "state": lambda layer: add(FIRST_HOP.at(layer=layer), state[:, layer]),
        "embedding": lambda layer: add(FIRST_HOP.at(layer=layer), embedding[:, layer]),
    }
    follows, is_direct = flips_to(asked["expected"].tolist()), asked["kind"].eq("direct").to_numpy()
    grids: Grids = {}
    for name, way in ways.items():
        grid = sweep(model, queries, way, over={"layer": ALL}, metric=follows)
        grids |= {f"{name}, direct": grid[:, is_direct], f"{name}, strong": grid[:, ~is_direct]}
    return grids


def _states_of_entities(model: Transformer) -> Float[Tensor, "entity layer d_model"]:
    """The mean residual of the facts that have each entity as their tail; zero if none has."""
    kg = model.graph
    tails: Int[Tensor, " fact"] = kg.triples[:, 2]
    [resid] = record(model, kg.split("atomic"), FIRST_HOP.at(layer=range(model.config.n_layers)))
    means = torch.zeros(kg.vocab.n_entities, *resid.shape[1:]).index_add_(
        0, tails, resid.cpu().float()
    )
    return means / tails.bincount(minlength=len(means)).clamp(min=1)[:, None, None]
