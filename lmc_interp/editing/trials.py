"""The queries that `propagation` asks, with the reasons to leave some of them out."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import Protocol

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.engine.intervention import Intervention

KINDS = (
    "direct",
    "probe",
    "unrelated 1-hop",
    "unrelated 2-hop",
    "co-resident",
    "paraphrase",
    "neighbour",
)
WHOLE_EDIT = -1
# The columns of joined trials, and what each holds for a query that it does not apply to.
NOT_APPLICABLE = {
    "kind": -1,
    "split": -1,
    "prompt": -1,
    "question": -1,
    "expected": -1,
    "cosine": torch.nan,
}


@dataclass(frozen=True, eq=False)
class Trials:
    """Queries, each to be run under the edit of one fact, or under a joint edit.

    Attributes:
        edits: Which edited fact each belongs to, or `WHOLE_EDIT`.
        gates: For each reason to leave a query out, which queries it holds for.
        columns: What else is known of each query; see `NOT_APPLICABLE`.
    """

    edits: Int[Tensor, " trial"]
    queries: Queries
    gates: dict[str, Bool[Tensor, " trial"]] = field(default_factory=dict)
    columns: dict[str, Tensor] = field(default_factory=dict)

    @property
    def passing(self) -> Bool[Tensor, " trial"]:
        """The queries that no gate excludes."""
        return ~torch.stack(list(self.gates.values())).any(dim=0)

    def gated(self, gates: Mapping[str, Bool[Tensor, " trial"]]) -> Trials:
        """The same queries behind further gates."""
        return replace(self, gates={**self.gates, **gates})

    def gated_on_their_facts(self, failed: Bool[Tensor, " edit"]) -> Trials:
        """Joined trials without the queries whose fact is itself left out, or whose edit failed."""
        is_direct = self.are("direct")
        follows_a_fact = (self.edits != WHOLE_EDIT) & ~is_direct
        return self.gated(
            {
                "its fact is excluded": follows_a_fact & ~self.passing[is_direct][self.edits],
                "edit failed": follows_a_fact & failed[self.edits],
            }
        )

    def are(self, kind: str) -> Bool[Tensor, " trial"]:
        """Which of joined trials are of one kind."""
        return self.columns["kind"] == KINDS.index(kind)


def joined(by_kind: Collection[tuple[str, Trials]]) -> Trials:
    """All trials as one batch with a "kind" column, those of one edit next to each other."""
    parts = [part for _, part in by_kind]
    edits, order = torch.cat([part.edits for part in parts]).sort(stable=True)

    def gathered(tables: list[dict[str, Tensor]], name: str, missing: float) -> Tensor:
        filled = [
            table.get(name, torch.full(part.edits.shape, missing))
            for table, part in zip(tables, parts, strict=True)
        ]
        return torch.cat(filled)[order]

    gates = [part.gates for part in parts]
    columns = [
        part.columns | {"kind": torch.full_like(part.edits, KINDS.index(kind))}
        for kind, part in by_kind
    ]
    return Trials(
        edits,
        reduce(add, (part.queries for part in parts))[order],
        {name: gathered(gates, name, False) for table in gates for name in table},
        {name: gathered(columns, name, missing) for name, missing in NOT_APPLICABLE.items()},
    )


@dataclass(frozen=True, eq=False)
class Replies:
    """What a model makes of trials.

    Attributes:
        said: Its answer to each, or -1 where it was not asked.
        is_wrong: Whether a trial that has a right answer before the edit did not get it.
        columns: Whatever else was measured.
    """

    said: Int[Tensor, " trial"]
    is_wrong: Bool[Tensor, " trial"]
    columns: dict[str, Tensor] = field(default_factory=dict)


# Gives what acts on the trials of these edited facts.
Acting = Callable[[Int[Tensor, " trial"]], Sequence[Intervention]]


class Questions(Protocol):
    """A graph's or a text's way to test edits.

    Attributes:
        splits: The names for the trials' column "split".
        long_names: The answers of several tokens, by the numbers that stand for them.
    """

    trials: Trials
    splits: Sequence[str]
    long_names: Mapping[int, str]

    def before(self, view: View, wanted: Bool[Tensor, " trial"]) -> Replies:
        """Ask an unedited model at least the wanted trials."""

    def after(self, acting: Acting, wanted: Bool[Tensor, " trial"], before: Replies) -> Replies:
        """The same under the edits."""
