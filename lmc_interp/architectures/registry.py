"""Names for configs, and for the memories and loops that users write."""

from dataclasses import replace
from typing import Any

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.parts import Loop, Memory
from lmc_interp.errors import unknown

_CONFIGS: dict[str, Config] = {}
_PARTS: dict[str, Any] = {}


def register(name: str, config: Config | type[Memory] | type[Loop]) -> None:
    """Name a config for `build` and recipes, or a `Memory` or `Loop` subclass for configs.

    A name never changes its meaning, but a class may be defined again, as in a notebook.
    """
    if isinstance(config, Config):
        if _CONFIGS.setdefault(name, config) != config:
            raise ValueError(f"{name!r} already names another config. Choose a new name.")
    elif isinstance(config, type) and issubclass(config, Memory | Loop):
        earlier = _PARTS.get(name, config)
        if earlier.__qualname__ != config.__qualname__:
            raise ValueError(f"{name!r} already names {earlier.__name__}. Choose a new name.")
        _PARTS[name] = config
    else:
        raise TypeError(
            f"Expected a Config, or a subclass of Memory or Loop, not {type(config).__name__}."
        )


def get_config(name: str, **changes: object) -> Config:
    """Start from a named config, and change any fields: `get_config("lmc", n_experts=13)`.

    Returns:
        A `Config`.
    """
    if name not in _CONFIGS:
        raise unknown("config", name, _CONFIGS)
    if strays := changes.keys() - Config.__dataclass_fields__:
        raise unknown("config field", min(strays), Config.__dataclass_fields__)
    return replace(_CONFIGS[name], **changes)  # type: ignore[arg-type]


def get_part[Part: (Memory, Loop)](name: str, base: type[Part]) -> type[Part]:
    """The registered memory or loop of that name. Nothing is imported to find it."""
    registered = {known: part for known, part in _PARTS.items() if issubclass(part, base)}
    if name not in registered:
        raise ValueError(
            f"The {base.__name__.lower()} {name!r} is not registered. Define or import its class "
            f"and call `register({name!r}, TheClass)` first. Registered: "
            f"{', '.join(registered) or 'none'}."
        )
    return registered[name]


def _register_cells(suffix: str, dense: Config, n_experts: int) -> None:
    register(f"dense{suffix}", dense)
    register(f"loop{suffix}", replace(dense, looped=True))
    register(f"dense-mem{suffix}", replace(dense, n_experts=n_experts))
    register(f"lmc{suffix}", replace(dense, looped=True, n_experts=n_experts))


_register_cells("", Config(), n_experts=32)
_register_cells("-paper", Config(d_model=768, n_heads=12, d_expert=320, bias=True), n_experts=128)
