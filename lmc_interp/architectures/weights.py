"""Which weights are shared, and their first values. Buffers count as weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lmc_interp.architectures.config import Config

INIT_STD = 0.02

Weights = Mapping[str, Tensor]
# A weight's full name, and the dict and the key under which its module keeps it.
Use = tuple[str, dict[str, Any], str]


def holders(model: nn.Module) -> Iterator[Use]:
    """Each use of each weight."""
    for path, module in model.named_modules():
        for kept in (module._parameters, module._buffers):
            for key, weight in kept.items():
                if weight is not None:
                    yield f"{path}.{key}", kept, key


def stored_names(
    uses: Iterable[Use], config: Config, weights_of: Callable[[int], int]
) -> dict[str, str]:
    """For each use of a weight, the name under which it is kept: that of its first use."""
    numbers = [weights_of(step) for step in range(config.n_steps)]

    def first_use(name: str) -> str:
        if name == "unembed.weight":
            return "embed.weight"
        if not name.startswith("blocks."):
            return name
        _, layer, rest = name.split(".", 2)
        if rest.startswith("memory."):
            return f"blocks.{config.memory_layers[0]}.{rest}" if config.shared_memory else name
        step, within = divmod(int(layer), config.layers_per_step)
        return f"blocks.{config.layers_of(numbers.index(numbers[step]))[within]}.{rest}"

    by_tensor: dict[int, str] = {}  # A user's part may tie two of its own weights.
    return {name: by_tensor.setdefault(id(kept[key]), first_use(name)) for name, kept, key in uses}


def is_in_own_part(name: str, config: Config) -> bool:
    """Whether a weight belongs to a memory or a loop that a user wrote."""
    return name.startswith("loop.") or (config.memory is not None and ".memory." in name)


def initial_weights(built: Weights, config: Config, seed: int) -> Weights:
    """GPT-2's initialisation, drawn on the CPU so that a seed means the same on every device.

    A user's part keeps the values that it gave itself.
    """
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, weight in built.items():
        if is_in_own_part(name, config):
            weights[name] = weight
        elif name.endswith("bias") or (config.zero_init_memory and ".memory.values." in name):
            weights[name] = torch.zeros(weight.shape)
        elif weight.ndim == 1:
            weights[name] = torch.ones(weight.shape)
        else:
            writes_residual = name.endswith(("out.weight", "values.weight"))
            std = INIT_STD / (2 * config.n_layers) ** 0.5 if writes_residual else INIT_STD
            weights[name] = torch.randn(weight.shape, generator=generator) * std
    return weights


def check_shapes(weights: Weights, built: Weights) -> None:
    """Refuse weights that are not exactly those of the config."""
    for name in sorted(weights.keys() | built.keys()):
        given = list(weights[name].shape) if name in weights else "nothing"
        needed = list(built[name].shape) if name in built else "nothing"
        if given != needed:
            raise ValueError(f"For {name} the config needs {needed}, but the weights have {given}.")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A user's part draws its first weights from torch's global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def in_place_of(built: Tensor, weight: Tensor) -> Tensor:
    """The weight as a parameter, if it is to take the place of one."""
    if isinstance(built, nn.Parameter) and not isinstance(weight, nn.Parameter):
        return nn.Parameter(weight, built.requires_grad)
    return weight
