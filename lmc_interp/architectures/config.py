"""What shape a model has, and the shapes that have names."""

from dataclasses import dataclass, replace
from typing import Literal

from lmc_interp.errors import require_count, unknown


@dataclass(frozen=True, kw_only=True)
class Config:
    """The shape of a model. The defaults are the small Dense.

    Attributes:
        d_model: The width of the residual stream.
        n_heads: Attention heads per layer.
        mlp_ratio: MLP width as a multiple of `d_model`.
        layers_per_step: Layers in one step.
        n_steps: Steps in one forward pass.
        looped: Whether all steps use the same layers.
        n_experts: Experts in the memory; 0 for no memory, 1 for a single FFN.
        top_k: Experts that each token is routed to.
        d_expert: Hidden units, and so value rows, per expert.
        memory_steps: The steps that end in a memory read; by default all but the last.
        shared_memory: Whether all reads use the same memory.
        zero_init_memory: Whether the experts' value matrices start at zero.
        bias: Whether attention and MLP projections have biases. Experts always do.
        activation: Exact GELU, or GPT-2's tanh approximation.
        n_ctx: The most tokens in a query.
        d_vocab: The vocabulary size of a model without a graph.
    """

    d_model: int = 64
    n_heads: int = 4
    mlp_ratio: int = 4
    layers_per_step: int = 3
    n_steps: int = 4
    looped: bool = False
    n_experts: int = 0
    top_k: int = 2
    d_expert: int = 64
    memory_steps: tuple[int, ...] | None = None
    shared_memory: bool = True
    zero_init_memory: bool = False
    bias: bool = False
    activation: Literal["gelu", "gelu_new"] = "gelu"
    n_ctx: int = 8
    d_vocab: int | None = None

    def __post_init__(self) -> None:
        counts = "d_model n_heads mlp_ratio layers_per_step n_steps top_k d_expert n_ctx"
        for name in counts.split():
            require_count(name, getattr(self, name))
        require_count("n_experts", self.n_experts, least=0)
        for name in ("looped", "shared_memory", "zero_init_memory", "bias"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {value!r}.")
        if self.d_vocab is not None:
            require_count("d_vocab", self.d_vocab)
        if self.d_model % self.n_heads:
            raise ValueError(f"n_heads ({self.n_heads}) must divide d_model ({self.d_model}).")
        if self.activation not in ("gelu", "gelu_new"):
            raise unknown("activation", self.activation, ("gelu", "gelu_new"))
        if 0 < self.n_experts < self.top_k:
            raise ValueError(f"top_k ({self.top_k}) cannot exceed n_experts ({self.n_experts}).")
        if self.memory_steps is not None:
            object.__setattr__(self, "memory_steps", tuple(sorted(set(self.memory_steps))))
            if not self.n_experts:
                raise ValueError("memory_steps needs a memory: set n_experts.")
            for step in set(self.memory_steps) - set(range(self.n_steps)):
                raise unknown("memory step", step, range(self.n_steps))
        if self.n_experts and not self.memory_layers:
            raise ValueError("No step reads the memory. Set memory_steps, or n_experts=0.")

    @property
    def n_layers(self) -> int:
        """The effective depth: each application of a looped layer counts."""
        return self.layers_per_step * self.n_steps

    @property
    def d_head(self) -> int:
        """The width of one attention head."""
        return self.d_model // self.n_heads

    @property
    def d_mlp(self) -> int:
        """Hidden units per MLP."""
        return self.d_model * self.mlp_ratio

    @property
    def memory_layers(self) -> tuple[int, ...]:
        """The layers that end in a memory read."""
        if not self.n_experts:
            return ()
        steps = range(self.n_steps - 1) if self.memory_steps is None else self.memory_steps
        return tuple(self.layers_of(step)[-1] for step in steps)

    def layers_of(self, step: int) -> range:
        """The layers of one step."""
        return range(step * self.layers_per_step, (step + 1) * self.layers_per_step)

    def step_of(self, layer: int) -> int:
        """The step that a layer belongs to."""
        return layer // self.layers_per_step


_REGISTRY: dict[str, Config] = {}


def register(name: str, config: Config) -> None:
    """Give a config a name that `build` and recipes accept. A name never changes its meaning."""
    if not isinstance(config, Config):
        raise TypeError(f"Expected a Config, not {type(config).__name__}.")
    if _REGISTRY.setdefault(name, config) != config:
        raise ValueError(f"{name!r} already names another config. Choose a new name.")


def get_config(name: str, **changes: object) -> Config:
    """A registered config, with any fields changed: `get_config("lmc", n_experts=13)`."""
    if name not in _REGISTRY:
        raise unknown("config", name, _REGISTRY)
    for field in changes.keys() - Config.__dataclass_fields__:
        raise unknown("config field", field, Config.__dataclass_fields__)
    return replace(_REGISTRY[name], **changes)  # type: ignore[arg-type]


def _register_cells(suffix: str, dense: Config, n_experts: int) -> None:
    register(f"dense{suffix}", dense)
    register(f"loop{suffix}", replace(dense, looped=True))
    register(f"dense-mem{suffix}", replace(dense, n_experts=n_experts))
    register(f"lmc{suffix}", replace(dense, looped=True, n_experts=n_experts))


_register_cells("", Config(), n_experts=32)
_register_cells("-paper", Config(d_model=768, n_heads=12, d_expert=320, bias=True), n_experts=128)
