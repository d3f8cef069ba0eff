"""The 2-hop queries that an edit should change, found from the graph alone."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.graph import CHAIN_SPLITS, Fact, KnowledgeGraph
from lmc_interp.errors import require_count, unknown

ID_SPLITS = ("train", "id")
# A "mixed" query has one ID and one OOD fact, and so is in none of the graph's splits.
PROBE_SPLITS = (*CHAIN_SPLITS, "mixed")
TAILS_TRIED = 16


@dataclass(frozen=True, eq=False)
class Probes:
    """Every 2-hop query that has an edited fact as one of its hops.

    Attributes:
        edits: Which of the edited facts each query uses.
        splits: Indices into `PROBE_SPLITS`.
        expected: The answer that the edit implies.
        gates: For each reason that a query cannot test the edit, which queries it holds for.
    """

    edits: Int[Tensor, " probe"]
    tokens: Int[Tensor, "probe 3"]
    splits: Int[Tensor, " probe"]
    expected: Int[Tensor, " probe"]
    gates: dict[str, Bool[Tensor, " probe"]]


def find_probes(
    kg: KnowledgeGraph,
    rows: Int[Tensor, " edit"],
    targets: Int[Tensor, " edit"],
    hop: int = 1,
    tails: Int[Tensor, " fact"] | None = None,
) -> Probes:
    """The probes of facts that get new tails.

    Args:
        kg: The graph.
        rows: The edited facts' rows in `kg.triples`.
        targets: Their new tails.
        hop: Which hop of the probes the edited fact is.
        tails: Every fact's tail, if other edits are in force as well.
    """
    if hop not in (1, 2):
        raise unknown("hop", hop, (1, 2))
    heads, relations, old_tails = kg.triples.T
    if hop == 1:
        edits, second = matching(old_tails[rows], heads)
        first = rows[edits]
    else:
        edits, first = matching(heads[rows], old_tails)
        second = rows[edits]

    def new_tail(facts: Tensor) -> Tensor:
        others = (old_tails if tails is None else tails)[facts]
        return targets[edits].where(facts == rows[edits], others)

    new_second = kg.find(new_tail(first), relations[second])
    expected = new_tail(new_second).where(new_second >= 0, -1)
    tokens = torch.column_stack([heads[first], relations[first], relations[second]])
    splits = kg.split_of(tokens) % len(PROBE_SPLITS)
    # An ID fact is probed among ID facts alone, as in the paper.
    is_id = ~kg.is_ood[rows[edits]]
    gates = {
        "no new second hop": new_second < 0,
        "same answer": expected == old_tails[second],
        "other hop is OOD": is_id & (splits == PROBE_SPLITS.index("mixed")),
        "new second hop is OOD": is_id & kg.is_ood[new_second],
    }
    if hop == 2:
        gates["first hop is edited too"] = new_tail(first) != old_tails[first]
    return Probes(edits, tokens, splits, expected, gates)


def matching(
    keys: Int[Tensor, " key"], values: Int[Tensor, " value"]
) -> tuple[Int[Tensor, " match"], Int[Tensor, " match"]]:
    """The indices of every key and value that are equal, in the order of the keys."""
    ordered, order = values.sort(stable=True)
    starts = torch.searchsorted(ordered, keys)
    counts = torch.searchsorted(ordered, keys, right=True) - starts
    key = torch.repeat_interleave(counts)
    return key, order[torch.arange(len(key)) + (starts - counts.cumsum(0) + counts)[key]]


def sample_edits(
    kg: KnowledgeGraph,
    n: int,
    *,
    among: Iterable[Fact] | None = None,
    split: str | None = None,
    seed: int = 0,
) -> tuple[list[Fact], list[str]]:
    """Random facts, each with a random new tail that leaves it a first-hop probe (C.3's gate 1).

    No model is consulted, so all models of a graph can be given the same edits.

    Args:
        kg: The graph.
        n: How many distinct facts.
        among: The facts to draw from, such as `confident_facts(model).facts`; by default all.
        split: "train", "id" or "ood" to ask for a probe in that split; by default in either of
            the first two.
        seed: Decides the facts and the tails. A larger `n` keeps those of a smaller one.
    """
    require_count("n", n)
    if split not in (None, *CHAIN_SPLITS):
        raise unknown("2-hop split", split, CHAIN_SPLITS)
    wanted = torch.tensor([CHAIN_SPLITS.index(name) for name in ([split] if split else ID_SPLITS)])
    generator = torch.Generator().manual_seed(seed)
    rows: list[int] = []
    tails: list[int] = []
    candidates = torch.arange(len(kg.triples)) if among is None else kg.rows_of(among).unique()
    for batch in candidates[torch.randperm(len(candidates), generator=generator)].split(256):
        tried = torch.randint(kg.vocab.n_entities, (len(batch), TAILS_TRIED), generator=generator)
        probes = find_probes(kg, batch.repeat_interleave(TAILS_TRIED), tried.flatten())
        usable = torch.isin(probes.splits, wanted) & ~torch.stack([*probes.gates.values()]).any(0)
        fits = probes.edits[usable].bincount(minlength=tried.numel()).view(tried.shape) > 0
        found, first = (fits & (tried != kg.triples[batch, 2:])).max(dim=1)
        rows += batch[found].tolist()
        tails += tried.gather(1, first[:, None])[found, 0].tolist()
        if len(rows) >= n:
            return [kg.fact(row) for row in rows[:n]], kg.vocab.decode(tails[:n])
    raise ValueError(f"Found only {len(rows):,} facts with a usable probe, not {n:,}.")
