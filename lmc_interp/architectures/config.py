"""What shape a model has."""

from dataclasses import dataclass
from typing import Literal

from lmc_interp.errors import require_count, unknown

PART_FIELDS = ("memory", "loop")
MOST_LAYERS, MOST_PARAMETERS = 1000, 10**11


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
        memory: The name of a registered `Memory`, in place of the router and the experts.
        loop: The name of a registered `Loop`, in place of one step after another.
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
    memory: str | None = None
    loop: str | None = None

    def __post_init__(self) -> None:
        counts = "d_model n_heads mlp_ratio layers_per_step n_steps top_k d_expert n_ctx"
        for name in counts.split():
            require_count(name, getattr(self, name))
        require_count("n_experts", self.n_experts, least=0)
        for name in ("looped", "shared_memory", "zero_init_memory", "bias"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {value!r}.")
        for name in PART_FIELDS:
            if not isinstance(value := getattr(self, name), str | None):
                raise ValueError(f"{name} takes the name that `register` gave it, not {value!r}.")
        if self.d_vocab is not None:
            require_count("d_vocab", self.d_vocab)
        if self.n_layers > MOST_LAYERS:
            raise ValueError(f"{self.n_layers:,} layers are past the limit of {MOST_LAYERS:,}.")
        if self.least_parameters > MOST_PARAMETERS:
            raise ValueError(
                f"This config has {self.least_parameters:,} parameters or more, and the limit is "
                f"{MOST_PARAMETERS:,}."
            )
        if self.d_model % self.n_heads:
            raise ValueError(f"n_heads ({self.n_heads}) must divide d_model ({self.d_model}).")
        if self.activation not in ("gelu", "gelu_new"):
            raise unknown("activation", self.activation, ("gelu", "gelu_new"))
        if 0 < self.n_experts < self.top_k:
            raise ValueError(f"top_k ({self.top_k}) cannot exceed n_experts ({self.n_experts}).")
        if self.memory_steps is not None:
            object.__setattr__(self, "memory_steps", tuple(sorted(set(self.memory_steps))))
            if not self.has_memory:
                raise ValueError("memory_steps needs a memory: set n_experts.")
            if strays := set(self.memory_steps) - set(range(self.n_steps)):
                raise unknown("memory step", min(strays), range(self.n_steps))
        if self.has_memory and not self.memory_layers:
            raise ValueError("No step reads the memory. Set memory_steps, or n_experts=0.")

    @property
    def n_layers(self) -> int:
        """The effective depth: each application of a looped layer counts."""
        return self.layers_per_step * self.n_steps

    @property
    def least_parameters(self) -> int:
        """A lower bound that needs nothing built: the embeddings, one step and one memory."""
        step = self.layers_per_step * (4 * self.d_model + 2 * self.d_mlp)
        memory = 2 * self.n_experts * self.d_expert if self.memory is None else 0
        return self.d_model * (step + memory + self.n_ctx + (self.d_vocab or 0))

    @property
    def d_head(self) -> int:
        """The width of one attention head."""
        return self.d_model // self.n_heads

    @property
    def d_mlp(self) -> int:
        """Hidden units per MLP."""
        return self.d_model * self.mlp_ratio

    @property
    def has_memory(self) -> bool:
        """Whether there is a memory, of experts or of a user's own."""
        return self.n_experts > 0 or self.memory is not None

    @property
    def has_own_parts(self) -> bool:
        """Whether a user wrote the memory or the loop."""
        return self.memory is not None or self.loop is not None

    @property
    def memory_layers(self) -> tuple[int, ...]:
        """The layers that end in a memory read."""
        if not self.has_memory:
            return ()
        steps = range(self.n_steps - 1) if self.memory_steps is None else self.memory_steps
        return tuple(self.layers_of(step)[-1] for step in steps)

    def layers_of(self, step: int) -> range:
        """The layers of one step."""
        return range(step * self.layers_per_step, (step + 1) * self.layers_per_step)

    def step_of(self, layer: int) -> int:
        """The step that a layer belongs to."""
        return layer // self.layers_per_step
