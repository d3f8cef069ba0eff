"""The chains that an edit should change, found from the graph alone."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.chains import MOST_HOPS
from lmc_interp.data.facts import Fact
from lmc_interp.data.graph import CHAIN_SPLITS, KnowledgeGraph
from lmc_interp.data.search import matching
from lmc_interp.errors import require_count, unknown

ID_SPLITS = ("train", "id")
# A "mixed" query has both ID and OOD facts, and so is in none of the graph's splits.
PROBE_SPLITS = (*CHAIN_SPLITS, "mixed")
TAILS_TRIED = 16


@dataclass(frozen=True, eq=False)
class Probes:
    """Every chain of some length that has an edited fact as one of its hops.

    Attributes:
        edits: Which of the edited facts each query uses.
        splits: Indices into `PROBE_SPLITS`.
        expected: The answer that the edit implies.
        gates: For each reason that a query cannot test the edit, which queries it holds for.
    """

    edits: Int[Tensor, " probe"]
    tokens: Int[Tensor, "probe pos"]
    splits: Int[Tensor, " probe"]
    expected: Int[Tensor, " probe"]
    gates: dict[str, Bool[Tensor, " probe"]]


def find_probes(
    kg: KnowledgeGraph,
    rows: Int[Tensor, " edit"],
    targets: Int[Tensor, " edit"],
    hop: int = 1,
    hops: int = 2,
    tails: Int[Tensor, " fact"] | None = None,
) -> Probes:
    """The probes of facts that get new tails.

    Args:
        kg: The graph.
        rows: The edited facts' rows in `kg.triples`.
        targets: Their new tails.
        hop: Which hop of the probes the edited fact is.
        hops: How many hops they have.
        tails: Every fact's tail, if other edits are in force as well.
    """
    if hops not in range(2, MOST_HOPS + 1):
        raise unknown("number of hops", hops, range(2, MOST_HOPS + 1))
    if hop not in range(1, hops + 1):
        raise unknown("hop", hop, range(1, hops + 1))
    heads, relations, old_tails = kg.triples.T
    single = kg.is_single.nonzero()[:, 0]
    edits, chains = torch.arange(len(rows)), rows[:, None]
    for _ in range(hop - 1):
        kept, earlier = matching(heads[chains[:, 0]], old_tails[single])
        edits, chains = edits[kept], torch.column_stack([single[earlier], chains[kept]])
    for _ in range(hops - hop):
        kept, later = matching(old_tails[chains[:, -1]], heads[single])
        edits, chains = edits[kept], torch.column_stack([chains[kept], single[later]])

    path, reached = [], heads[chains[:, 0]]
    for relation in relations[chains].T:
        path.append(kg.find_single(reached, relation))
        others = (old_tails if tails is None else tails)[path[-1]]
        reached = targets[edits].where(path[-1] == rows[edits], others).where(path[-1] >= 0, -1)
    new_chains = torch.column_stack(path)
    tokens = torch.column_stack([heads[chains[:, 0]], relations[chains]])
    splits = kg.split_of(tokens) % len(PROBE_SPLITS)
    # An ID fact is probed among ID facts alone, as in the paper.
    is_id = ~kg.is_ood[rows[edits]]
    gates = {
        "no new path": reached < 0,
        "same answer": reached == old_tails[chains[:, -1]],
        "other hop is OOD": is_id & (splits == PROBE_SPLITS.index("mixed")),
        "new hop is OOD": is_id & kg.is_ood[new_chains].any(dim=1),
    }
    if hop > 1:
        gates["earlier hop is edited too"] = (new_chains != chains)[:, :hop].any(dim=1)
    return Probes(edits, tokens, splits, reached, gates)


def sample_edits(
    kg: KnowledgeGraph,
    n: int,
    *,
    among: Iterable[Fact] | None = None,
    split: str | None = None,
    seed: int = 0,
) -> tuple[list[Fact], list[str]]:
    """Draw random facts to edit, each with a new tail that some 2-hop query can test.

    No model is consulted, so all models of a graph can be given the same edits.

    Args:
        kg: The graph.
        n: How many distinct facts.
        among: The facts to draw from, such as `confident_facts(model).facts`; by default all.
        split: "train", "id" or "ood" to ask for a probe in that split; by default in either of
            the first two.
        seed: Decides the facts and the tails. A larger `n` keeps those of a smaller one.

    Returns:
        The facts, and their new tails.
    """
    facts, tails = editable(kg, n, among=among, split=split, seed=seed)
    if len(facts) < n:
        raise ValueError(f"Found only {len(facts):,} facts with a usable probe, not {n:,}.")
    return facts, tails


def editable(
    kg: KnowledgeGraph,
    n: int,
    *,
    among: Iterable[Fact] | None = None,
    split: str | None = None,
    seed: int = 0,
) -> tuple[list[Fact], list[str]]:
    """`sample_edits`, with fewer than `n` if there are no more."""
    require_count("n", n)
    if split not in (None, *CHAIN_SPLITS):
        raise unknown("2-hop split", split, CHAIN_SPLITS)
    wanted = torch.tensor([CHAIN_SPLITS.index(name) for name in ([split] if split else ID_SPLITS)])
    generator = torch.Generator().manual_seed(seed)
    rows: list[int] = []
    tails: list[int] = []
    candidates = torch.arange(len(kg.triples)) if among is None else kg.rows_of(among).unique()
    candidates = candidates[kg.is_single[candidates]]
    for batch in candidates[torch.randperm(len(candidates), generator=generator)].split(256):
        tried = torch.randint(kg.vocab.n_entities, (len(batch), TAILS_TRIED), generator=generator)
        probes = find_probes(kg, batch.repeat_interleave(TAILS_TRIED), tried.flatten())
        usable = torch.isin(probes.splits, wanted) & ~torch.stack([*probes.gates.values()]).any(0)
        fits = probes.edits[usable].bincount(minlength=tried.numel()).view(tried.shape) > 0
        found, first = (fits & (tried != kg.triples[batch, 2:])).max(dim=1)
        rows += batch[found].tolist()
        tails += tried.gather(1, first[:, None])[found, 0].tolist()
        if len(rows) >= n:
            break
    return [kg.fact(row) for row in rows[:n]], kg.vocab.decode(tails[:n])
