"""What an intervention is: a value that says what changes, and knows no model yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import reduce
from operator import add, or_
from typing import TYPE_CHECKING, Any, ClassVar

from jaxtyping import Bool, Float
from torch import Tensor

from lmc_interp.descriptions.description import Description
from lmc_interp.descriptions.view import View
from lmc_interp.engine.action import Action
from lmc_interp.errors import unknown
from lmc_interp.sites import AXES, Site

if TYPE_CHECKING:
    from lmc_interp.engine.variant import Variant

Weights = Mapping[str, Tensor]
# The old and the new tail of each head and relation. A fact that is forgotten gets "".
Retargets = Mapping[tuple[str, str], tuple[str, str]]


@dataclass(frozen=True, eq=False)
class WeightChange:
    """What becomes of one parameter: some entries are zeroed, and then something is added."""

    zeroed: Bool[Tensor, "*shape"] | None = None
    added: Float[Tensor, "*shape"] | None = None

    def __or__(self, other: WeightChange) -> WeightChange:
        masks = [each.zeroed for each in (self, other) if each.zeroed is not None]
        deltas = [each.added for each in (self, other) if each.added is not None]
        return WeightChange(
            reduce(or_, masks) if masks else None, reduce(add, deltas) if deltas else None
        )

    def of(self, weight: Tensor) -> Tensor:
        """A changed copy. Gradients reach the entries that are left."""
        if self.zeroed is not None:
            weight = weight.masked_fill(self.zeroed.to(weight.device), 0)
        if self.added is not None:
            weight = (weight + self.added.to(weight.device)).to(weight.dtype)
        return weight


# By the name of the parameter.
WeightChanges = Mapping[str, WeightChange]


@dataclass(frozen=True, eq=False)
class Intervention:
    """An immutable description of a change. It does nothing until it is run, applied or baked."""

    settings: ClassVar[tuple[str, ...]] = ()
    # If so, `actions_among` is asked in place of `actions`.
    sees_the_others: ClassVar[bool] = False

    def actions(self, view: View) -> list[Action]:
        """Its changes to activations."""
        return []

    def actions_among(self, view: View, others: Variant) -> list[Action]:
        """Its changes, if they depend on how the queries run under the other interventions."""
        raise NotImplementedError

    def weight_changes(self, view: View) -> WeightChanges:
        """The parameters that it replaces, which gives it passes of its own."""
        return {}

    def bake(self, view: View, weights: Weights) -> Weights:
        """New values for the weights that hold it for good, on top of those already changed."""
        raise ValueError(f"{self!r} changes activations, not weights, so it cannot be baked.")

    @property
    def retargeted(self) -> Retargets:
        """The facts that it edits."""
        return {}

    @property
    def axes(self) -> tuple[str, ...]:
        """The names that `at` takes, and so that a sweep can go over."""
        has_site = any(member.name == "site" for member in fields(self))
        return (*(("site", "component", *AXES) if has_site else ()), *self.settings)

    @property
    def is_elementwise(self) -> bool:
        """Whether it changes a head, a neuron or an expert alike, whichever others it selects."""
        return False

    def at(self, **values: Any) -> Intervention:
        """A copy with other values on some of its axes: `swap.at(step=2)`."""
        if strays := values.keys() - self.axes:
            raise unknown(f"axis of {type(self).__name__}:", min(strays), self.axes)
        settings = {name: values.pop(name) for name in self.settings if name in values}
        if values:
            site = values.pop("site", None) or self.site  # type: ignore[attr-defined]
            settings["site"] = (site if isinstance(site, Site) else Site(site)).at(**values)
        return replace(self, **settings)

    def site_of_axis(self, axis: str) -> tuple[Site, str] | None:
        """The site and the index of it that an axis sets, if it sets one."""
        return (self.site, axis) if axis in AXES and hasattr(self, "site") else None

    def every(self, description: Description, axis: str) -> Sequence[Any] | None:
        """What `ALL` means on one of its own settings, if it means anything."""
        return None


def flatten(given: Any) -> list[Intervention]:
    """The interventions in an intervention, None, or any nesting of lists of them."""
    if isinstance(given, Intervention):
        return [given]
    if given is None:
        return []
    if isinstance(given, list | tuple):
        return [intervention for item in given for intervention in flatten(item)]
    hint = " A site only says where: try `patch(site, ...)`." if isinstance(given, Site) else ""
    raise TypeError(f"Expected an intervention, not {type(given).__name__}.{hint}")
