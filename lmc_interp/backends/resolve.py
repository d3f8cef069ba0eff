"""From a site to the hook points of a model that it covers."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jaxtyping import Bool
from torch import Tensor

from lmc_interp.architectures.config import Config
from lmc_interp.backends.place import index_tensor
from lmc_interp.errors import unknown
from lmc_interp.sites import AXES, COMPONENTS, PerQuery, Site

if TYPE_CHECKING:
    from lmc_interp.backends.base import Backend

QueryMask = Bool[Tensor, " query"] | None


def hooks_of(backend: Backend, site: Site) -> dict[str, QueryMask]:
    """The hook names that a site covers, each with the queries that have it there (None: all)."""
    name = COMPONENTS.get(site.component, site.component)
    if name in backend.hook_names or name.startswith(("blocks.", "steps.")):
        if site.step is not None or site.layer is not None:
            raise ValueError(f"{site.component!r} is one hook point; it takes no step or layer.")
        return {backend.hook_name(name): None}
    layers = layers_of(backend, site)
    return {backend.hook_name(f"blocks.{layer}.{name}"): mask for layer, mask in layers.items()}


def layers_with(backend: Backend, component: str) -> list[int]:
    """The layers at which a component exists."""
    name = COMPONENTS.get(component, component)
    layers = [
        n for n in range(backend.config.n_layers) if f"blocks.{n}.{name}" in backend.hook_names
    ]
    if layers:
        return layers
    inner = {hook.split(".", 2)[2] for hook in backend.hook_names if hook.startswith("blocks.")}
    choices = [alias for alias, hook in COMPONENTS.items() if hook in inner]
    if "memory" in name and not backend.config.n_experts:
        raise ValueError(
            f"This model has no memory, so no {component!r}. It has: {', '.join(choices)}."
        )
    raise unknown("layer component", component, choices)


def steps_with(backend: Backend, component: str) -> list[int]:
    """The steps at which a component exists."""
    return sorted({backend.config.step_of(layer) for layer in layers_with(backend, component)})


def layers_of(backend: Backend, site: Site) -> dict[int, QueryMask]:
    """The layers that a site covers, each with the queries that have it there (None: all)."""
    config, existing = backend.config, layers_with(backend, site.component)
    covered: dict[int, QueryMask] = dict.fromkeys(existing)
    if site.step is not None:
        steps = _chosen(site, "step", config.n_steps, steps_with(backend, site.component))
        covered = {
            layer: mask
            for step, mask in steps.items()
            for layer in (
                config.layers_of(step) if site.layer is not None else _meant(site, step, config)
            )
            if layer in existing
        }
    if site.layer is not None:
        if isinstance(site.step, PerQuery):
            raise ValueError("A per-query step cannot be combined with a layer; give layers alone.")
        covered = _chosen(site, "layer", config.n_layers, list(covered))
    return covered


def _meant(site: Site, step: int, config: Config) -> range:
    layers = config.layers_of(step)
    name = COMPONENTS.get(site.component, site.component)
    return {"hook_resid_post": layers[-1:], "hook_resid_pre": layers[:1]}.get(name, layers)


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


def axes_by_name(hook: str, sizes: Any) -> dict[str, int]:
    """The axes that a TransformerLens hook name implies, with the sizes of a config."""
    match hook.rpartition(".hook_")[2]:
        case "q" | "z":
            return {"head": sizes.n_heads, "d_head": sizes.d_head}
        case "k" | "v":
            heads = getattr(sizes, "n_key_value_heads", None) or sizes.n_heads
            return {"head": heads, "d_head": sizes.d_head}
        case "result" | "q_input" | "k_input" | "v_input":
            return {"head": sizes.n_heads, "d_model": sizes.d_model}
        case "pattern" | "attn_scores":
            return {"head": sizes.n_heads, "key": 0}
        case "pre" | "pre_linear" | "post":
            return {"neuron": sizes.d_mlp}
        case "scale":
            return {"scale": 1}
        case _:
            return {"d_model": sizes.d_model}


def feature_sizes(config: Config, axes: dict[str, int]) -> dict[str, int]:
    """The feature indices that a site may give at a hook point with these axes."""
    sizes = {axis: size for axis, size in axes.items() if axis in AXES}
    return sizes | {"expert": config.n_experts} if "slot" in axes else sizes


def with_plain_features(site: Site, sizes: dict[str, int]) -> Site:
    """The site with its head, expert and neuron checked, and counted from zero."""
    for axis, index in site.indices.items():
        if axis not in ("head", "expert", "neuron"):
            continue
        if axis not in sizes:
            valid = ", ".join(["step", "layer", "pos", *sizes])
            raise ValueError(f"{site.component!r} has no {axis} axis. It takes: {valid}.")
        table, size = index_tensor(index), sizes[axis]
        for value in table[(table < -size) | (table >= size)][:1].tolist():
            raise unknown(axis, value, range(size))
        if isinstance(index, PerQuery):
            site = replace(site, **{axis: PerQuery(index.values % size)})  # type: ignore[arg-type]
        elif table.min() < 0:
            plain = index % size if isinstance(index, int) else [value % size for value in index]
            site = replace(site, **{axis: plain})  # type: ignore[arg-type]
    return site
