"""A function of your own as an intervention."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from lmc_interp.descriptions.view import View
from lmc_interp.engine.action import Action, Firing, Targets
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.place import Activations
from lmc_interp.engine.resolve import places_of
from lmc_interp.sites import Site, as_site

Function = Callable[[Tensor], Tensor | None]


def intervene(site: Site | str, function: Function) -> FunctionAt:
    """Change a site with your own function.

    The function gets a copy of a hook point's whole activation, for all queries, in the shape
    that a TransformerLens hook sees. It returns a new one or changes that one in place. Only
    the positions, heads, experts and neurons that the site selects take the new values. Tokens
    of an answer come one by one, in calls of their own, as in generation.

    Returns:
        An intervention.
    """
    if not callable(function):
        raise TypeError(f"Expected a function of the activation, not {type(function).__name__}.")
    return FunctionAt(as_site(site), function)


@dataclass(frozen=True, eq=False)
class FunctionAt(Intervention):
    """Made by `intervene`. A sweep can go over the site's fields and over "function"."""

    site: Site
    function: Function

    settings = ("function",)

    def actions(self, view: View) -> list[Action]:
        places = places_of(view.description, self.site)
        return [Call(place.with_answers, self.function) for place in places]


@dataclass(frozen=True, eq=False)
class Call(Action):
    """Calls the function, and keeps its output at the targets."""

    function: Function

    @property
    def needs_whole_batch(self) -> bool:
        return True

    @property
    def needs_positions(self) -> bool:
        return self.place.site.pos is not None

    def change(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        # As in generation, the function sees the queries, and then each later token by itself.
        new, axis, rows = firing.output.clone(), self.place.point.position_axis, targets.rows
        n_later = 0 if rows.n_cached else rows.continuation.shape[1]
        ends = range(new.shape[axis] - n_later, new.shape[axis] + 1)
        for start, end in pairwise([0, *(ends if self.place.covers_answers else ends[:1])]):
            part = new.narrow(axis, start, end - start)
            part = part[..., :end] if "key" in self.place.axes and n_later else part
            part.copy_(self._called(part.clone()))
        by_token = targets.gather(new.movedim(axis, 1))
        return self.place.take(by_token, targets.query)[..., : old.shape[-1]]

    def _called(self, given: Tensor) -> Tensor:
        returned = self.function(given)
        new = given if returned is None else returned
        if not isinstance(new, Tensor) or new.shape != given.shape:
            got = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise ValueError(
                f"The function at {self.place.point.name} must return a tensor of shape "
                f"{list(given.shape)}, or None, not {got}."
            )
        return new
