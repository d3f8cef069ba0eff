"""A table of what can be hooked."""

from collections.abc import Mapping

import pandas as pd

from lmc_interp.sites import COMPONENTS


def list_sites(
    hooks: Mapping[str, Mapping[str, int]], n_layers: int, layers_per_step: int
) -> pd.DataFrame:
    """Each component among these hook points and their axes, with its layers and steps."""
    rows: dict[str, dict[str, str]] = {}
    for component, hook in COMPONENTS.items():
        layers = [n for n in range(n_layers) if f"blocks.{n}.{hook}" in hooks]
        if hook in rows:
            rows[hook]["component"] += f", {component}"
        elif layers or hook in hooks:
            axes = hooks[f"blocks.{layers[0]}.{hook}" if layers else hook]
            rows[hook] = {
                "component": component,
                "hook": f"blocks.L.{hook}" if layers else hook,
                "layers": _listed(layers),
                "steps": _listed(sorted({layer // layers_per_step for layer in layers})),
                "axes": ", ".join(f"{axis} {size or ''}".strip() for axis, size in axes.items()),
            }
    return pd.DataFrame(rows.values()).set_index("component")


def _listed(numbers: list[int]) -> str:
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]}–{numbers[-1]}"
    return ", ".join(map(str, numbers))
