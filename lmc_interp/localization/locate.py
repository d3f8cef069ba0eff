"""The site of a fact: which expert or MLP, and which of its value rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import overload

from lmc_interp.data.facts import Fact, listed_facts
from lmc_interp.descriptions.description import Component
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.localization.keys import Choice, read_keys
from lmc_interp.sites import Site


@dataclass(frozen=True, slots=True)
class Location:
    """Where a fact is read. `pandas.DataFrame` makes a table of a list of these.

    Attributes:
        component: "memory" or "mlp".
        expert: The expert with the most routing weight; None where there are no experts.
        weight: That weight, if there is an expert.
        rows: The most active hidden units, first the most. They are rows of the expert's or the
            MLP's value matrix, which the paper calls columns in the MLP's case.
    """

    fact: Fact
    component: Component
    step: int
    layer: int
    expert: int | None
    weight: float | None
    rows: tuple[int, ...]

    @property
    def site(self) -> Site:
        """The output of that memory read or MLP, at the last position."""
        return Site(self.component, layer=self.layer, pos=-1)

    def __str__(self) -> str:
        where = f"step {self.step}, layer {self.layer}"
        if self.component == "mlp":
            return f"{self.fact}: MLP columns {list(self.rows)} ({where})"
        if self.expert is None:
            return f"{self.fact}: memory rows {list(self.rows)} ({where})"
        expert = f"expert {self.expert} with weight {self.weight:.2f}"
        return f"{self.fact}: {expert}, rows {list(self.rows)} ({where})"


@overload
def locate(
    model: Model,
    facts: Fact,
    *,
    at: Site | str | None = None,
    m: int | None = None,
    choose: Choice = "first",
) -> Location: ...
@overload
def locate(
    model: Model,
    facts: Iterable[Fact],
    *,
    at: Site | str | None = None,
    m: int | None = None,
    choose: Choice = "first",
) -> list[Location]: ...
def locate(
    model: Model,
    facts: Fact | Iterable[Fact],
    *,
    at: Site | str | None = None,
    m: int | None = None,
    choose: Choice = "first",
) -> Location | list[Location]:
    """Find where a fact, or each of many, is read. Only its direct query is run.

    Args:
        model: The model.
        facts: Facts of its graph, or of a language model.
        at: A "memory" or "mlp" site; by default the memory if there is one.
        m: How many rows to list; by default the paper's 1 for an expert and 4 for an MLP.
        choose: Which of the site's layers to take. "first" is a memory's first read; of MLPs or a
            mixture's layers, it is the first after which the logit lens reads the answer, or else
            the last. "largest" is the layer whose `m` most active units have the largest norm.

    Returns:
        A `Location`, or a list with one for each fact.
    """
    view, listed = view_of(model), listed_facts(facts)
    keys = read_keys(view, view.task.queries(listed), at, choose=choose, m=m)
    columns = [c.tolist() for c in (keys.layers, keys.experts, keys.weights, keys.top_rows(m))]
    locations = [
        Location(
            fact,
            keys.component,
            view.description.step_of(layer),
            layer,
            expert if keys.is_routed else None,
            weight if keys.is_routed else None,
            tuple(top),
        )
        for fact, layer, expert, weight, top in zip(listed, *columns, strict=True)
    ]
    return locations[0] if isinstance(facts, Fact) else locations
