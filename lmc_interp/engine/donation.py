"""Activations that an action needs from another run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.engine.place import Place

if TYPE_CHECKING:
    from lmc_interp.engine.variant import Variant


@dataclass(frozen=True, eq=False)
class Donation:
    """What to run first, and what to record of it.

    Attributes:
        view: The model that runs.
        queries: One for each recipient. None stands for the recipients themselves, with whatever
            continues them.
        variant: What acts on that run.
        places: Where to record. Of several, each query has one.
    """

    view: View
    queries: Queries | None
    variant: Variant
    places: tuple[Place, ...]

    def check(self, recipients: Queries | None = None) -> None:
        """Refuse donors that lack its places, or that its interventions do not fit."""
        if (queries := recipients if self.queries is None else self.queries) is not None:
            self.variant.check(queries)
            for place in self.places:
                place.check(queries)


# Each as [row, column, ...].
Donated = dict[Donation, Tensor]
