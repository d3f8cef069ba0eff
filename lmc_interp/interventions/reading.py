"""A patch's source at another site, position or state of the model."""

from dataclasses import dataclass, field, replace
from typing import Any

from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.donation import Donation
from lmc_interp.engine.intervention import Intervention, flatten
from lmc_interp.engine.place import Place
from lmc_interp.engine.resolve import feature_sizes, places_of
from lmc_interp.engine.result import layers_per_query
from lmc_interp.engine.variant import Variant
from lmc_interp.sites import FEATURE_AXES, Site, as_site


def read(
    site: Site | str, queries: QueriesLike, *interventions: Intervention, model: Model = None
) -> Read:
    """Take a patch's values from any site, while some queries run.

    An index that the site leaves out is taken from the site that is patched. One layer, or one
    position, goes to all that are patched.

    Args:
        site: Where to read.
        queries: One for each recipient. They may be the recipients themselves.
        interventions: They act on this run alone.
        model: Another model to run, such as an earlier checkpoint.

    Returns:
        A source for `patch` or `add`.
    """
    return Read(as_site(site), queries, tuple(flatten(interventions)), model)


@dataclass(frozen=True, eq=False)
class Read:
    """Made by `read`."""

    site: Site
    queries: QueriesLike = field(repr=False)
    interventions: tuple[Intervention, ...]
    model: Model = field(repr=False)

    def donations(self, view: View, patched: Site, places: list[Place]) -> list[Donation]:
        """What goes to each place of the patched site."""
        if self.model is not None:
            view = _once(view, self.model, view_of)
        site = self._completed(view, patched)
        if site not in view.memo:  # Variants that read one site share its recording.
            view.memo[site] = places_of(view.description, site)
        own = view.memo[site]
        if layers_per_query(own) == 1:
            sources = [tuple(own)] * len(places)
        elif len(own) == len(places) and own[0].queries is places[0].queries is None:
            sources = [(place,) for place in own]
        else:
            raise ValueError(
                f"{site} has {layers_per_query(own)} layers, and {patched} has "
                f"{layers_per_query(places)}. Read one layer, or as many as are patched."
            )
        for place, (source, *_) in zip(places, sources, strict=True):
            if place.feature_shape != source.feature_shape:
                raise ValueError(
                    f"{site} has features of shape {source.feature_shape}, which do not fit the "
                    f"{place.feature_shape} of {patched}."
                )
        queries, variant = (
            donor_queries(view, self.queries),
            Variant.shared(view, self.interventions),
        )
        return [Donation(view, queries, variant, each) for each in sources]

    def _completed(self, view: View, patched: Site) -> Site:
        """Its site, with those of the patched site's indices that it lacks and could have."""
        first = places_of(view.description, self.site)[0].point
        has_depth = self.site.indices.keys() & {"step", "layer"} or self.site.pair_by_pair
        is_one_point = first.layer is None or self.site.component.startswith(("blocks.", "steps."))
        open_axes = {"pos", *feature_sizes(view.description, first)}
        if not has_depth and not is_one_point:
            open_axes |= {"step", "layer"}
        elif patched.pair_by_pair:
            open_axes -= set(FEATURE_AXES)
        open_axes -= self.site.indices.keys()
        return replace(self.site, **{a: i for a, i in patched.indices.items() if a in open_axes})


def donor_queries(view: View, source: Any) -> Queries:
    """One object for all variants of a sweep, so that the donors run once per pass."""
    return _once(view, source, view.task.queries)


def _once(view: View, given: Any, convert: Any) -> Any:
    if id(given) not in view.memo:
        view.memo[id(given)] = given, convert(given)  # Kept alive, so that no other gets its id.
    return view.memo[id(given)][1]
