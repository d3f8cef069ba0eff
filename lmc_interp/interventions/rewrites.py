"""An intervention of your own that treats each token alone, and so keeps the shortcuts."""

from dataclasses import dataclass, fields
from typing import ClassVar

from jaxtyping import Int
from torch import Tensor

from lmc_interp.descriptions.view import View
from lmc_interp.devices import sent
from lmc_interp.engine.action import Action, Firing, Targets
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.place import Activations
from lmc_interp.engine.resolve import places_of
from lmc_interp.engine.rows import Rows
from lmc_interp.sites import Site, as_site


@dataclass(frozen=True, eq=False)
class Rewrite(Intervention):
    """The base of an intervention that changes each selected token on its own.

    Subclass it as a frozen dataclass and write `rewrite`. A sweep can go over the site's fields
    and over yours.

    Attributes:
        site: Where it acts.
        same_for_all_queries: Set it to True in the class if `rewrite` does not look at `query`.
            Queries that start alike then share their work.
    """

    site: Site

    same_for_all_queries: ClassVar[bool] = False

    def rewrite(
        self, values: Activations, query: Int[Tensor, " token"], pos: Int[Tensor, " token"]
    ) -> Activations:
        """The new values of some tokens. Each row may depend only on its own row of the arguments.

        Args:
            values: The site's selected features. Each row is one of its tokens, in any order.
            query: Each token's query, as an index into the call's queries.
            pos: Its position within that query.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a `rewrite` method.")

    @property
    def settings(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(member.name for member in fields(self) if member.name != "site")

    def actions(self, view: View) -> list[Action]:
        return [
            _Rewriting(place.with_answers, self)
            for place in places_of(view.description, as_site(self.site))
        ]


@dataclass(frozen=True, eq=False)
class _Rewriting(Action):
    owner: Rewrite

    def change(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        # A copy, since the old values are needed again if `rewrite` writes in place.
        query, pos = (sent(i, old.device) for i in (targets.query, targets.position(self.place)))
        new = self.owner.rewrite(old.clone(), query, pos)
        if not isinstance(new, Tensor) or new.shape != old.shape:
            got = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise ValueError(
                f"{type(self.owner).__name__}.rewrite must return a tensor of shape "
                f"{list(old.shape)}, not {got}."
            )
        return new

    def alike(self, rows: Rows) -> Int[Tensor, " row"] | None:
        return None if self.owner.same_for_all_queries else rows.index
