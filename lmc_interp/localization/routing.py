"""Which experts facts are routed to, and whether compositions go to the same place."""

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.counting import Rate
from lmc_interp.data.facts import Fact
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.data.search import first_where
from lmc_interp.descriptions.description import Matrix
from lmc_interp.descriptions.matrices import Shown
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.resolve import steps_with
from lmc_interp.engine.run import record
from lmc_interp.localization.keys import matrices_of, read_keys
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
    view = view_of(model)
    checked = view.task.graph.split("atomic") if queries is None else view.task.queries(queries)
    steps, matrix = steps_with(view.description, "memory"), _routed_matrix(view)
    sites = [Site(point.kind, step=steps, pos=pos) for point in matrix.inputs]
    inputs = (
        values.cpu().flatten(end_dim=1) for values in record(view, checked, sites, *interventions)
    )
    shown = Shown.to(matrix, dict(zip(matrix.inputs, inputs, strict=True)))
    ids, weights, hidden = shown.ids, shown.gates, shown.hidden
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
    view = view_of(model)
    kg, atomic = view.task.graph, view.task.graph.split("atomic")
    [row] = kg.rows_of(fact).tolist()
    keys = read_keys(view, atomic, at)
    if not keys.is_routed:
        raise ValueError(
            f"Co-residents share an expert, so `at` must be a memory with experts, not {at}."
        )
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
    view = view_of(model)
    kg, checked = view.task.graph, view.task.queries(queries)
    _routed_matrix(view)
    generator = torch.Generator().manual_seed(seed)
    second = kg.find(checked.bridges, checked.tokens[:, -1])
    if (row := first_where(second < 0)) is not None:
        raise ValueError(f"The graph has no second hop for {checked[row].text[0]!r}.")
    relations = kg.triples[:, 1]
    references = {
        "fact": second,
        "same relation": _another(second, relations, generator),
        "random fact": _another(second, torch.zeros_like(relations), generator),
    }
    everyone = torch.stack(list(references.values()))
    distinct, inverse = everyone.clamp(min=0).unique(return_inverse=True)
    experts, rows = _address(view, kg.split("atomic")[distinct], Site("memory"))
    table = {}
    for step in steps_with(view.description, "memory"):
        own_expert, own_row = _address(view, checked, Site("memory", step=step))
        same_expert = experts[inverse] == own_expert
        levels = {"expert": same_expert, "row": same_expert & (rows[inverse] == own_row)}
        for level, matches in levels.items():
            for name, match, exists in zip(references, matches, everyone >= 0, strict=True):
                table[step, level, name] = _rate_row(match, exists, second)
    return pd.DataFrame.from_dict(table, orient="index").rename_axis(
        ["step", "level", "compared with"]
    )


def _routed_matrix(view: View) -> Matrix:
    matrix = next(iter(matrices_of(view, "memory").values()))
    if matrix.ids is None:
        raise ValueError("This memory has no experts, so nothing is routed.")
    return matrix


def _address(view: View, queries: Queries, at: Site) -> tuple[Tensor, Tensor]:
    keys = read_keys(view, queries, at)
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
