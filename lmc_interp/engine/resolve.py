"""From a site to the hook points of a model that it covers."""

from dataclasses import replace

from jaxtyping import Bool
from torch import Tensor

from lmc_interp.data.search import first_where
from lmc_interp.descriptions.description import Description, Point
from lmc_interp.engine.place import Place, index_tensor
from lmc_interp.errors import unknown
from lmc_interp.sites import AXES, COMPONENTS, FEATURE_AXES, PerQuery, Site, as_site

QueryMask = Bool[Tensor, " query"] | None


def places_of(description: Description, site: Site | str) -> list[Place]:
    """The hook points that a site covers. A site that does not exist is an error."""
    site = as_site(site)
    if paired := site.pair_by_pair:
        return [place for each in paired for place in places_of(description, each)]
    name = COMPONENTS.get(site.component, site.component)
    masks: dict[str, QueryMask] = {name: None}
    if name not in description.hook_names and not name.startswith(("blocks.", "steps.")):
        layers = layers_of(description, site, layers_with(description, site.component))
        masks = {f"blocks.{layer}.{name}": mask for layer, mask in layers.items()}
    elif site.step is not None or site.layer is not None:
        raise ValueError(f"{site.component!r} is one hook point; it takes no step or layer.")
    places, by_axes = [], {}
    for point, mask in ((description.point(name), mask) for name, mask in masks.items()):
        axes = tuple(point.axes.items())  # Layers may differ in width.
        if axes not in by_axes:
            by_axes[axes] = _with_plain_features(site, feature_sizes(description, point))
        selects_slots = "slot" in point.axes and site.expert is not None
        ids = f"blocks.{point.layer}.{COMPONENTS['expert_ids']}"
        places.append(
            Place(by_axes[axes], point, mask, description.point(ids) if selects_slots else None)
        )
    return places


def layers_with(description: Description, component: str) -> list[int]:
    """The layers at which a component exists."""
    name, known = COMPONENTS.get(component, component), description.hook_names
    if layers := [n for n in range(description.n_layers) if f"blocks.{n}.{name}" in known]:
        return layers
    kinds = {point.kind for point in description.points.values() if point.layer is not None}
    choices = [alias for alias, hook in COMPONENTS.items() if hook in kinds]
    if "memory" in name and not description.has_memory:
        raise ValueError(
            f"This model has no memory, so no {component!r}. It has: {', '.join(choices)}."
        )
    raise unknown("layer component", component, choices)


def steps_with(description: Description, component: str) -> list[int]:
    """The steps at which a component exists."""
    return sorted({description.step_of(layer) for layer in layers_with(description, component)})


def layers_of(description: Description, site: Site, existing: list[int]) -> dict[int, QueryMask]:
    """Those of some layers that a site covers, each with the queries that have it (None: all)."""
    covered: dict[int, QueryMask] = dict.fromkeys(existing)
    if site.step is not None:
        valid = sorted({description.step_of(layer) for layer in existing})
        covered = {
            layer: mask
            for step, mask in _chosen(site, "step", description.n_steps, valid).items()
            for layer in _layers_for_step(site, description.layers_of(step))
            if layer in existing
        }
    if site.layer is not None:
        if isinstance(site.step, PerQuery):
            raise ValueError("A per-query step cannot be combined with a layer; give layers alone.")
        covered = _chosen(site, "layer", description.n_layers, list(covered))
    return covered


def _layers_for_step(site: Site, layers: range) -> range:
    """A step's residual is the one that leaves it, or for "resid_pre" the one that enters."""
    name = COMPONENTS.get(site.component, site.component)
    if site.layer is None and name == "hook_resid_post":
        return layers[-1:]
    if site.layer is None and name == "hook_resid_pre":
        return layers[:1]
    return layers


def _chosen(site: Site, axis: str, size: int, valid: list[int]) -> dict[int, QueryMask]:
    index = site.indices[axis]
    table = index_tensor(index)
    table = table.where((table >= 0) | (table < -size), table + size)
    chosen = list(dict.fromkeys(table.flatten().tolist()))
    for value in chosen:
        if value not in valid:
            within = f" in step {site.step}" if axis == "layer" and site.step is not None else ""
            raise unknown(f"{axis} for {site.component!r}{within}:", value, valid)
    return {v: table[:, 0] == v if isinstance(index, PerQuery) else None for v in chosen}


def feature_sizes(description: Description, point: Point) -> dict[str, int]:
    """The feature indices that a site may give at a hook point."""
    sizes = {axis: size for axis, size in point.axes.items() if axis in AXES}
    return sizes | {"expert": description.n_experts} if "slot" in point.axes else sizes


def _with_plain_features(site: Site, sizes: dict[str, int]) -> Site:
    """The site with its head, expert and neuron checked, and counted from zero."""
    for axis, index in site.indices.items():
        if axis not in FEATURE_AXES:
            continue
        if axis not in sizes:
            valid = ", ".join(["step", "layer", "pos", *sizes])
            raise ValueError(f"{site.component!r} has no {axis} axis. It takes: {valid}.")
        table, size = index_tensor(index).flatten(), sizes[axis]
        if (outside := first_where((table < -size) | (table >= size))) is not None:
            raise unknown(axis, int(table[outside]), range(size))
        if isinstance(index, PerQuery):
            site = replace(site, **{axis: PerQuery(index.values % size)})  # type: ignore[arg-type]
        elif table.min() < 0:
            plain = index % size if isinstance(index, int) else [value % size for value in index]
            site = replace(site, **{axis: plain})  # type: ignore[arg-type]
    return site
