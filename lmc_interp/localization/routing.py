"""Which experts facts are routed to, and whether compositions go to the same place."""

from collections.abc import Iterable

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from lmc_interp.counting import Rate
from lmc_interp.data.facts import Fact, listed_facts
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.data.spans import Span
from lmc_interp.descriptions.matrices import Shown
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.budget import own_batches
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.resolve import steps_with
from lmc_interp.engine.run import record_in_parts
from lmc_interp.localization.keys import matrices_of, read_keys
from lmc_interp.sites import Site, as_site, is_single


def routing(
    model: Model,
    queries: QueriesLike | None = None,
    *interventions: Intervention,
    pos: int | Span = -1,
) -> pd.DataFrame:
    """See which experts one position is sent to at every memory read; by default for every fact.

    Returns:
        A row for each query and step, with the dominant expert, its weight and most active row, the
        runner-up, and the fan-out: the effective number of experts, sum(weight)² / sum(weight²).
    """
    view = view_of(model)
    checked = view.task.graph.split("atomic") if queries is None else view.task.queries(queries)
    steps = steps_with(view.description, "memory")
    ids, weights, rows = (x.flatten(end_dim=1) for x in _reads(view, checked, pos, *interventions))
    columns = {
        "expert": ids[:, 0],
        "weight": weights[:, 0],
        "row": rows[:, 0],
        **({"runner_up": ids[:, 1]} if ids.shape[1] > 1 else {}),
        "fan_out": weights.sum(dim=1).square() / weights.square().sum(dim=1),
    }
    index = pd.MultiIndex.from_product([checked.text, steps], names=["query", "step"])
    return pd.DataFrame({name: c.numpy() for name, c in columns.items()}, index).reset_index()


def co_residents(
    model: Model, fact: Fact, *, at: Site | str = "memory", among: Iterable[Fact] | None = None
) -> pd.DataFrame:
    """Find the other facts that have a fact's dominant expert, which its edit may move too.

    Args:
        model: The model.
        fact: Its expert is the one that `locate` finds.
        at: As in `locate`.
        among: The facts to look through; by default the graph's.

    Returns:
        A row for each, by the falling cosine of its hidden vector with the fact's.
    """
    view = view_of(model)
    if among is None and view.task.vocabulary.kg is None:
        raise ValueError("This model has no graph, so give the facts to look `among`.")
    keys = read_keys(view, view.task.queries(fact), at)
    if not keys.is_routed:
        raise ValueError(
            f"Co-residents share an expert, so `at` must be a memory with experts, not {at}."
        )
    facts = list(view.task.graph.facts) if among is None else listed_facts(among)
    queries = view.task.graph.split("atomic") if among is None else view.task.queries(facts)
    theirs = read_keys(view, queries, as_site(at).at(layer=int(keys.layers)))
    sharing = (theirs.experts == keys.experts).nonzero()[:, 0].tolist()
    others = [row for row in sharing if facts[row] != fact]
    table = {
        "fact": [facts[row] for row in others],
        "cosine": F.cosine_similarity(theirs.hidden[others], keys.hidden).numpy(),
        "same_row": (theirs.top_rows(1)[others, 0] == keys.top_rows(1)[0, 0]).numpy(),
    }
    return pd.DataFrame(table).sort_values("cosine", ascending=False, ignore_index=True)


def reuse(model: Model, queries: QueriesLike, *, seed: int = 0) -> pd.DataFrame:
    """Test whether 2-hop queries read their second fact where its direct query does (§5).

    At each read, the answer position's dominant expert (level "expert"), or its expert and most
    active row (level "row"), is compared with that of a direct query at the first read of the
    same experts. The direct query is of the second-hop "fact" itself, or of a control: a fact with
    the "same relation" and another entity, or a "random fact". A router that keys on the relation
    alone gives reuse at the expert level for free, which the first control shows. In text, the
    queries are `Chain` objects, and the controls are drawn from their second facts.

    Returns:
        A rate for each step, level and fact to compare with.
    """
    view = view_of(model)
    checked, kg = view.task.queries(queries), view.task.vocabulary.kg
    steps = steps_with(view.description, "memory")
    first_read = {step: steps.index(same[0]) for same in steps_by_matrix(view) for step in same}
    generator, hops = torch.Generator().manual_seed(seed), view.task.second_facts(checked)
    pool = list(dict.fromkeys(hops) if kg is None else kg.facts)
    numbers = {fact: number for number, fact in enumerate(pool)}
    second = torch.tensor([numbers[fact] for fact in hops])
    relations = torch.tensor(pd.Series([fact.relation for fact in pool]).factorize()[0])
    references = {
        "fact": second,
        "same relation": _another(second, relations, generator),
        "random fact": _another(second, torch.zeros_like(relations), generator),
    }
    everyone = torch.stack(list(references.values()))
    distinct, inverse = everyone.clamp(min=0).unique(return_inverse=True)
    direct = view.task.queries([pool[number] for number in distinct.tolist()])
    with own_batches():
        (experts, _, rows), (own_experts, _, own_rows) = (
            _reads(view, q) for q in (direct, checked)
        )
    table = {}
    for read, step in enumerate(steps):
        same_expert = experts[inverse, first_read[step], 0] == own_experts[:, read, 0]
        same_row = rows[inverse, first_read[step], 0] == own_rows[:, read, 0]
        levels = {"expert": same_expert, "row": same_expert & same_row}
        for level, matches in levels.items():
            for name, match, exists in zip(references, matches, everyone >= 0, strict=True):
                table[step, level, name] = _rate_row(match, exists, second)
    return pd.DataFrame.from_dict(table, orient="index").rename_axis(
        ["step", "level", "compared with"]
    )


def steps_by_matrix(view: View) -> list[list[int]]:
    """The steps with a memory read, grouped by the experts that they read."""
    steps, matrices = steps_with(view.description, "memory"), view.description.matrices
    if "memory" not in matrices:
        return [steps]
    groups: dict[str, list[int]] = {}
    for layer, matrix in matrices["memory"].items():
        groups.setdefault(matrix.weight.name, []).append(view.description.step_of(layer))
    return list(groups.values())


def _reads(
    view: View, queries: Queries, pos: int | Span = -1, *interventions: Intervention
) -> list[Shaped[Tensor, "query read slot"]]:
    """The experts, their weights and their most active rows, the dominant expert first."""
    matrix = next(iter(matrices_of(view, "memory").values()))
    if matrix.ids is None:
        raise ValueError("This memory has no experts, so nothing is routed.")
    if not is_single(pos):
        raise ValueError(f"Routing is read at one position, such as -1 or SUBJECT[-1], not {pos}.")
    steps, parts = steps_with(view.description, "memory"), []
    sites = [Site(point.kind, step=steps, pos=pos) for point in matrix.inputs]
    for recordings in record_in_parts(view, queries, sites, *interventions):
        inputs = (values.cpu().flatten(end_dim=1) for values in recordings)
        shown = Shown.to(matrix, dict(zip(matrix.inputs, inputs, strict=True)))
        weights, order = shown.gates.float().sort(dim=1, descending=True, stable=True)
        rows = shown.hidden.abs().max(dim=2).indices
        parts.append((shown.ids.gather(1, order), weights, rows.gather(1, order)))
    return [torch.cat(own).unflatten(0, (len(queries), -1)) for own in zip(*parts, strict=True)]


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
