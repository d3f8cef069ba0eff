"""Which matrices a joint edit writes to."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from lmc_interp.descriptions.description import Component, Matrix, Point
from lmc_interp.descriptions.view import View
from lmc_interp.editing.moments import recorded
from lmc_interp.editing.request import Request
from lmc_interp.editing.wordings import key_position
from lmc_interp.engine.place import Place
from lmc_interp.engine.resolve import layers_of
from lmc_interp.localization.keys import key_site, matrices_of
from lmc_interp.sites import COMPONENTS, Site

ChooseLayers = Callable[[list[int]], list[int]]


def four_in_the_first_quarter(layers: list[int]) -> list[int]:
    """Evenly from the first, whose keys tell subjects apart best."""
    return [layers[round(step * (len(layers) // 4) / 3)] for step in range(4)]


def five_up_to_a_third(layers: list[int]) -> list[int]:
    """About where MEMIT's authors put theirs in GPT-2 XL and GPT-J."""
    return layers[: len(layers) // 3 + 1][-5:]


def the_first(layers: list[int]) -> list[int]:
    """As published for fine-tuning GPT-2."""
    return layers[:1]


@dataclass(frozen=True)
class WriteSite:
    """Some layers' matrices of one kind, and the position of the keys.

    Attributes:
        layers: Rising, and no two with the same weight.
        target: The point that is to gain the facts' values: the residual after the last layer or,
            where writes do not add up, that layer's product.
        gain: What the target gains if a product gains 1.
        room: How many times the target's length stands for one residual's.
    """

    site: Site
    component: Component
    layers: list[int]
    target: Point
    gain: float = 1.0
    room: float = 1.0

    @classmethod
    def of(cls, request: Request, key_at: Site | str | None, choose: ChooseLayers) -> WriteSite:
        """Unless layers are named, they are chosen for a language model.

        On a graph it is then one layer, the median of those at which `locate` finds the facts.
        """
        view = request.view
        site, component = key_site(view, key_at)
        site, matrices = key_position(view, site), matrices_of(view, component)
        layers = sorted(layers_of(view.description, site, list(matrices)))
        if request.queries.kg is not None and not isinstance(site.layer, tuple):
            layers = [int(request.keys(site).layers.median())]
        elif site.layer is None and site.step is None:
            layers = choose(layers)
        layers = sorted({matrices[layer].weight: layer for layer in layers}.values())
        last = matrices[layers[-1]]
        if (gain := _gain(request, component, last)) is None:
            return cls(site, component, layers[-1:], last.output, room=4.0)
        return cls(site, component, layers, _point(view, "resid", layers[-1]), gain)


def _point(view: View, component: str, layer: int | None) -> Point:
    return view.description.point(f"blocks.{layer}.{COMPONENTS[component]}")


def _gain(request: Request, component: Component, matrix: Matrix) -> float | None:
    """The factor by which a matrix's product is added to the residual.

    None if a norm comes between the two, as in Gemma 2. Layers' writes then do not add up.
    """
    view = request.view
    points = matrix.output, _point(view, component, matrix.output.layer)
    places = [Place(Site(point.name), point) for point in points]
    [piece] = recorded(view, request.queries[:1], places, ())
    product, added = (piece.recorded[place].float().flatten() for place in places)
    gain = float(added @ product / (product @ product))
    tolerance = max(1e-3, 4 * torch.finfo(view.dtype).eps)
    return gain if (added - gain * product).norm() <= tolerance * added.norm() else None
