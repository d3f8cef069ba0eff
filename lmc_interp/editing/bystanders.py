"""The queries that an edit is to leave alone, when the user names none."""

import torch

from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View

# Enough to notice an edit that moves one answer in thirty.
_FACTS, _COMPOSITIONS = 48, 48
_PROMPTS = (
    "After dinner, they went to the",
    "She opened the door and",
    "Water boils when it gets",
    "The meeting was moved to next",
    "Two plus two is",
    "The river runs through the city of",
    "He was born in",
    "The company was bought by",
)


def bystanders(view: View) -> Queries:
    """A few queries that show whether an edit has begun to move what it should not."""
    kg = view.task.vocabulary.kg
    if kg is None:
        return view.task.queries(_PROMPTS)
    return _sample(kg.split("atomic"), _FACTS) + _sample(kg.split("train"), _COMPOSITIONS)


def trained_on(kg: KnowledgeGraph, most_compositions: int = 8000) -> Queries:
    """The atomic facts, and a sample of the training compositions."""
    return kg.split("atomic") + _sample(kg.split("train"), most_compositions)


def _sample(queries: Queries, count: int) -> Queries:
    # Not the seed 0, with which `sample_edits` draws by default.
    order = torch.randperm(len(queries), generator=torch.Generator().manual_seed(1))
    return queries[order[:count].sort().values]
