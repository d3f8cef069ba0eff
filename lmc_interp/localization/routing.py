"""Which experts facts are routed to, and whether compositions go to the same place."""

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.backends.base import Model
from lmc_interp.backends.choice import backend_of
from lmc_interp.backends.resolve import steps_with
from lmc_interp.counting import Rate
from lmc_interp.data.facts import Fact
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.run import record
from lmc_interp.localization.locate import read_keys
from lmc_interp.sites import Site


def routing(
    model: Model,
    queries: QueriesLike | None = None,
    *interventions: Intervention,
    pos: int = -1,
) -> pd.DataFrame:
    """The routing of one position at every memory read; by default, of every fact.

    Each row is a query and a step, with the dominant expert, its weight and most active row, the
    runner-up, and the fan-out: the effective number of experts, 1 / sum(weight²).
    """
    checked = (
        backend_of(model).graph.split("atomic")
        if queries is None
        else backend_of(model).queries(queries)
    )
    steps = steps_with(backend_of(model), "memory")
    names = ("expert_ids", "expert_weights", "expert_hidden")
    sites = [Site(name, step=steps, pos=pos) for name in names]
    ids, weights, hidden = (
        values.cpu().flatten(end_dim=1) for values in record(model, checked, sites, *interventions)
    )
    weights, order = weights.float().sort(dim=1, descending=True, stable=True)
    ids, rows = ids.gather(1, order), hidden.abs().max(dim=2).indices.gather(1, order)
    columns = {
        "expert": ids[:, 0],
        "weight": weights[:, 0],
        "row": rows[:, 0],
        **({"runner_up": ids[:, 1]} if ids.shape[1] > 1 else {}),
        "fan_out": 1 / weights.square().sum(dim=1),
    }
    index = pd.MultiIndex.from_product([checked.text, steps], names=["query", "step"])
    return pd.DataFrame({name: c.numpy() for name, c in columns.items()}, index).reset_index()


def co_residents(model: Model, fact: Fact, *, at: Site | str = "memory") -> pd.DataFrame:
    """The other facts with the same dominant expert, by falling cosine of their hidden vectors."""
    kg, atomic = backend_of(model).graph, backend_of(model).graph.split("atomic")
    [row] = kg.rows_of(fact).tolist()
    keys = read_keys(model, atomic, at)
    if keys.component != "memory":
        raise ValueError(f"Co-residents share an expert, so `at` must be a memory site, not {at}.")
    shares = keys.experts == keys.experts[row]
    shares[row] = False
    others, top = shares.nonzero()[:, 0], keys.top_rows(1)[:, 0]
    table = {
        "fact": [kg.facts[other] for other in others.tolist()],
        "cosine": F.cosine_similarity(keys.hidden[others], keys.hidden[row]).numpy(),
        "same_row": (top[others] == top[row]).numpy(),
    }
    return pd.DataFrame(table).sort_values("cosine", ascending=False, ignore_index=True)


def reuse(model: Model, queries: QueriesLike, *, seed: int = 0) -> pd.DataFrame:
    """Whether 2-hop queries read their second fact where its direct query does (§5).

    At each read, the answer position's dominant expert (level "expert"), or its expert and most
    active row (level "row"), is compared with that of a direct query at the first read. The
    direct query is of the second-hop "fact" itself, or of a control: a fact with the "same
    relation" and another entity, or a "random fact". A router that keys on the relation alone
    gives reuse at the expert level for free, which the first control shows.
    """
    kg, checked = backend_of(model).graph, backend_of(model).queries(queries)
    generator = torch.Generator().manual_seed(seed)
    second = kg.find(checked.bridges, checked.tokens[:, -1])
    for row in (second < 0).nonzero()[:1, 0].tolist():
        raise ValueError(f"The graph has no second hop for {checked[row].text[0]!r}.")
    relations = kg.triples[:, 1]
    references = {
        "fact": second,
        "same relation": _another(second, relations, generator),
        "random fact": _another(second, torch.zeros_like(relations), generator),
    }
    everyone = torch.stack(list(references.values()))
    distinct, inverse = everyone.clamp(min=0).unique(return_inverse=True)
    experts, rows = _address(model, kg.split("atomic")[distinct], Site("memory"))
    table = {}
    for step in steps_with(backend_of(model), "memory"):
        own_expert, own_row = _address(model, checked, Site("memory", step=step))
        same_expert = experts[inverse] == own_expert
        levels = {"expert": same_expert, "row": same_expert & (rows[inverse] == own_row)}
        for level, matches in levels.items():
            for name, match, exists in zip(references, matches, everyone >= 0, strict=True):
                table[step, level, name] = _rate_row(match, exists, second)
    return pd.DataFrame.from_dict(table, orient="index").rename_axis(
        ["step", "level", "compared with"]
    )


def _address(model: Model, queries: Queries, at: Site) -> tuple[Tensor, Tensor]:
    keys = read_keys(model, queries, at)
    return keys.experts, keys.top_rows(1)[:, 0]


def _rate_row(
    match: Bool[Tensor, " n"], exists: Bool[Tensor, " n"], facts: Tensor
) -> dict[str, float]:
    rate = Rate.of(match[exists].numpy(), clusters=facts[exists].numpy())
    return rate.as_row() | {"excluded": int((~exists).sum())}


def _another(
    facts: Int[Tensor, " n"], groups: Int[Tensor, " fact"], generator: torch.Generator
) -> Int[Tensor, " n"]:
    """For each fact a random other one of its group, or -1 if it is alone there."""
    ordered, members = groups.sort(stable=True)
    start = torch.searchsorted(ordered, groups[facts])
    size = torch.searchsorted(ordered, groups[facts], right=True) - start
    shift = 1 + (torch.rand(len(facts), generator=generator) * (size - 1)).long()
    return members[start + (members.argsort()[facts] - start + shift) % size].where(size > 1, -1)
