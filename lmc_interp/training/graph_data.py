"""Learning a knowledge graph: its batches and its evaluation."""

import warnings
from inspect import signature

import torch

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.synthetic import generate_graph
from lmc_interp.descriptions.trial import agree
from lmc_interp.engine.sweep import accuracy
from lmc_interp.errors import unknown
from lmc_interp.training.batches import Batches, Packing, unpacked
from lmc_interp.training.objective import Objective
from lmc_interp.training.recipe import Recipe
from lmc_interp.training.team import Team

EVAL_QUERIES = 1000
# Rules of thumb: a quarter of the paper's φ, and enough OOD queries to tell 0.1 from none.
LEAST_PHI, LEAST_OOD_QUERIES = 3, 10


def graph_of(recipe: Recipe) -> KnowledgeGraph:
    """The graph that a recipe reads or generates."""
    settings = dict(recipe.graph)
    if "file" in settings:
        return KnowledgeGraph.from_file(settings.pop("file"), **settings)
    known = ["file", *signature(generate_graph).parameters]
    for name in settings.keys() - known:
        raise unknown("graph setting", name, known)
    return generate_graph(**settings)


class GraphData:
    """Packed batches, and the accuracy of each split."""

    corpus = None

    def __init__(self, recipe: Recipe, kg: KnowledgeGraph, team: Team) -> None:
        if team.is_leader and (kg.phi < LEAST_PHI or len(kg.chains["ood"]) < LEAST_OOD_QUERIES):
            summary = kg.summary
            warnings.warn(
                f"This graph gives too little to expect grokking: φ is {summary['φ']} (of "
                f"{summary['φ available']} available; the paper's is 12.6), from "
                f"{summary['single-valued facts']:,} single-valued facts of {summary['facts']:,}, "
                f"with {summary['ood queries']:,} OOD queries. Its facts can still be learnt.",
                stacklevel=3,
            )
        self.recipe = recipe
        packing = Packing(
            groups=recipe.groups, compositions=recipe.compositions, extra_facts=recipe.extra_facts
        )
        share = team.share(recipe.groups, "groups")
        self.batch = Batches(kg, packing, recipe.seed, team.device, share).__getitem__
        self.measures, self.splits = kg.splits, {name: kg.split(name) for name in kg.splits}
        self.samples = {}
        for name, queries in self.splits.items():
            drawn = torch.randperm(len(queries), generator=torch.Generator().manual_seed(0))
            self.samples[name] = queries[drawn[:EVAL_QUERIES].sort().values]

    def check_parts(self, model: Transformer) -> None:
        """Refuse a user's part that looks across tokens, since a packed batch is one long row."""
        batch = self.batch(0)
        with torch.no_grad():
            packed = Objective(model, self.recipe).eval().logits(batch)[-1]
            if not agree(packed, model(unpacked(batch, model.graph))[:, -1]):
                raise ValueError(
                    "This model's memory or loop lets a token affect another one. Training packs "
                    "many queries into one row, so each token must be treated on its own."
                )

    def evaluate(self, model: Transformer, whole: bool) -> dict[str, float]:
        """Each split's accuracy and size, or a fixed sample's. That of an empty split is NaN."""
        row: dict[str, float] = {}
        for name, queries in (self.splits if whole else self.samples).items():
            value = accuracy(model, queries).value if len(queries) else torch.nan
            row |= {name: value, f"n_{name}": len(queries)}
        return row
