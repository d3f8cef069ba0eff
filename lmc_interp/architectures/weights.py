"""Which parameters are shared, and their first values."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lmc_interp.architectures.config import Config

INIT_STD = 0.02

Weights = Mapping[str, Tensor]


def stored_name(name: str, config: Config) -> str:
    """The name under which a parameter is kept: that of its first application."""
    if name == "unembed.weight":
        return "embed.weight"
    if not name.startswith("blocks."):
        return name
    _, layer, rest = name.split(".", 2)
    if rest.startswith("memory."):
        return f"blocks.{config.memory_layers[0]}.{rest}" if config.shared_memory else name
    return f"blocks.{int(layer) % config.layers_per_step}.{rest}" if config.looped else name


def install(model: nn.Module, config: Config, parameters: Mapping[str, Tensor]) -> None:
    """Put each of these tensors, by stored name, into every module that uses it."""
    for path, module in model.named_modules():
        for attribute, current in module._parameters.items():
            name = stored_name(f"{path}.{attribute}", config)
            if current is not None and name in parameters:
                module._parameters[attribute] = parameters[name]


def initial_weights(shapes: Mapping[str, torch.Size], config: Config, seed: int) -> Weights:
    """GPT-2's initialisation, drawn on the CPU so that a seed means the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, shape in shapes.items():
        if name.endswith("bias") or (config.zero_init_memory and ".memory.values." in name):
            weights[name] = torch.zeros(shape)
        elif len(shape) == 1:
            weights[name] = torch.ones(shape)
        else:
            writes_residual = name.endswith(("out.weight", "values.weight"))
            std = INIT_STD / (2 * config.n_layers) ** 0.5 if writes_residual else INIT_STD
            weights[name] = torch.randn(shape, generator=generator) * std
    return weights


def check_shapes(weights: Weights, shapes: Mapping[str, torch.Size]) -> None:
    """Refuse weights that are not exactly those of the config."""
    for name in sorted(weights.keys() | shapes.keys()):
        given = list(weights[name].shape) if name in weights else "nothing"
        needed = list(shapes[name]) if name in shapes else "nothing"
        if given != needed:
            raise ValueError(f"For {name} the config needs {needed}, but the weights have {given}.")
