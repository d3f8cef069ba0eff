"""A table of what can be hooked."""

import pandas as pd

from lmc_interp.backends.base import Model
from lmc_interp.backends.choice import backend_of
from lmc_interp.sites import COMPONENTS


def site_table(model: Model) -> pd.DataFrame:
    """Each component that a model has, with its hook name, layers, steps and further axes."""
    backend = backend_of(model)
    rows: dict[str, dict[str, str]] = {}
    config, names = backend.config, backend.hook_names
    for component, hook in COMPONENTS.items():
        layers = [n for n in range(config.n_layers) if f"blocks.{n}.{hook}" in names]
        if hook in rows:
            rows[hook]["component"] += f", {component}"
        elif layers or hook in names:
            axes = backend.axes_of(f"blocks.{layers[0]}.{hook}" if layers else hook)
            rows[hook] = {
                "component": component,
                "hook": f"blocks.L.{hook}" if layers else hook,
                "layers": _listed(layers),
                "steps": _listed(sorted({config.step_of(layer) for layer in layers})),
                "axes": ", ".join(f"{axis} {size or ''}".strip() for axis, size in axes.items()),
            }
    return pd.DataFrame(rows.values()).set_index("component")


def _listed(numbers: list[int]) -> str:
    if len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1:
        return f"{numbers[0]}–{numbers[-1]}"
    return ", ".join(map(str, numbers))
