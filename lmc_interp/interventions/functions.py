"""A function of your own as an intervention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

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
    the positions, heads, experts and neurons that the site selects take the new values.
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
        return [Call(place, self.function) for place in places_of(view.description, self.site)]


@dataclass(frozen=True, eq=False)
class Call(Action):
    """Calls the function, and keeps its output at the targets."""

    function: Function

    needs_whole_batch = True

    def change(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        given = firing.output.clone()
        returned = self.function(given)
        new = given if returned is None else returned
        if not isinstance(new, Tensor) or new.shape != given.shape:
            got = list(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise ValueError(
                f"The function at {self.place.point.name} must return a tensor of shape "
                f"{list(given.shape)}, or None, not {got}."
            )
        by_token = targets.gather(new.movedim(self.place.point.position_axis, 1))
        return self.place.take(by_token, targets.query)
