"""What an intervention becomes once it meets a model: changes at hook points."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.description import Point
from lmc_interp.devices import sent
from lmc_interp.engine.donation import Donation
from lmc_interp.engine.place import Activations, Place
from lmc_interp.engine.rows import Rows


@dataclass(frozen=True, eq=False)
class Targets:
    """The tokens that an action changes in one pass. These indices are on the CPU.

    Attributes:
        row: Each token's query, counted within `rows`.
        column: Which of the place's selected positions it is.
        token: Where it lies in the activation, with batch and position flattened.
    """

    rows: Rows
    row: Int[Tensor, " token"]
    column: Int[Tensor, " token"]
    token: Int[Tensor, " token"]

    @cached_property
    def query(self) -> Int[Tensor, " token"]:
        """Each token's query, counted within the whole call."""
        return self.rows.index[self.row]

    def position(self, place: Place) -> Int[Tensor, " token"]:
        """Each token's position within its query."""
        return place.positions(self.rows)[self.row, self.column]

    def pick(self, place: Place, table: Tensor, row: Int[Tensor, " token"]) -> Activations:
        """Each token's entry of a [row, column, ...] table, which may have one column for all.

        Columns line up at the right, since a pass may be narrower than the table.
        """
        n_columns = place.positions(self.rows).shape[1]
        column = (self.column - n_columns) % table.shape[1]
        return table[sent(row, table.device), sent(column, table.device)]

    def gather(self, activation: Tensor) -> Activations:
        """These tokens of a [batch, pos, ...] tensor."""
        return activation.flatten(end_dim=1).index_select(0, sent(self.token, activation.device))


@dataclass(frozen=True, eq=False)
class Firing:
    """What an action can see when the pass reaches its point.

    Attributes:
        inputs: The activations at the points that the action `reads`.
        output: The whole activation, after the hooks and actions that come before this one.
        donated: What the action's donation gave, as [row, column, ...].
        complaints: Errors that the action adds, each with whether it applies. All at one point are
            looked at together, since looking waits for the device.
    """

    inputs: Mapping[Point, Tensor]
    output: Tensor
    donated: Tensor | None
    complaints: list[tuple[str, Bool[Tensor, ""]]]


@dataclass(frozen=True, eq=False)
class Action:
    """A change at one hook point.

    By default it may change every selected token, and each query in its own way. The optional
    methods promise less, and so let a pass skip more.
    """

    place: Place

    @property
    def needs_whole_batch(self) -> bool:
        """Whether it looks at all of `Firing.output`, and expects one row for each query there."""
        return False

    def change(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        """The new values of the place's selected features at the target tokens."""
        raise NotImplementedError

    def check(self, queries: Queries) -> None:
        """Refuse queries that the action's own data does not fit."""

    @property
    def reads(self) -> tuple[Point, ...]:
        """Earlier points of the same stage whose activations it needs, as `Firing.inputs`."""
        return ()

    @property
    def donation(self) -> Donation | None:
        """What must run first, for `Firing.donated`."""
        return None

    @property
    def needs_positions(self) -> bool:
        """Whether it matters where in its query a token stands."""
        return True

    @property
    def overwrites(self) -> bool:
        """Whether it replaces all of its point's activation, whatever that was."""
        return False

    def alike(self, rows: Rows) -> Int[Tensor, " row"] | None:
        """Queries with the same number are changed alike. None says that all are."""
        return rows.index

    def idle(self, rows: Rows) -> Bool[Tensor, "row column"] | None:
        """Where the action changes nothing unless something upstream has."""
        return None

    def only_through(self, rows: Rows) -> Int[Tensor, "row n"] | None:
        """If set, the action changes only tokens that are routed to one of these experts."""
        return self.place.experts(rows.index) if self.place.expert_ids else None
