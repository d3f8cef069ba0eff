"""What the engine knows of a model. It holds names and sizes, and no module or tensor."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol

from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.architectures.hook_names import unknown_hook

Component = Literal["mlp", "memory"]
Side = Literal["output", "input", "lens", "scores", "pattern", "logits", "ids", "gates", "hidden"]

# The most numbers that one token's summands may take.
_MOST_SUMMANDS = 2**22


class Forward(Protocol):
    """A call of the model on token ids.

    The mask is None if there is no padding. With a cache, it covers the cached tokens too.
    """

    def __call__(
        self,
        model: Any,
        tokens: Int[Tensor, "row pos"],
        is_token: Bool[Tensor, "row all"] | None,
        cache: Any = None,
        /,
    ) -> Float[Tensor, "row pos d_vocab"]: ...


@dataclass(frozen=True, eq=False)
class Point:
    """Where one activation can be read and written.

    Attributes:
        name: TransformerLens's name for it, such as "blocks.3.hook_mlp_out".
        module: The path of the module at which it is found.
        axes: The name and size of each axis after batch and position. "key" has no fixed size.
        layer: The layer that it belongs to, if any.
        side: That module's "output" or "input"; "lens" for a bridge's hook point, which converts
            shapes; the "scores" or the "pattern" of the one softmax that the module computes;
            a router's "logits" or "ids"; the experts' "gates" or "hidden" units.
        during: If the module runs more than once: the layer's module, and which call of that.
        columns: Its features within the last axis of a tensor that holds more, as a fused
            projection's does.
        scale: What the model multiplies the tensor by before it adds it to the residual.
        in_place: The module only borrows the tensor, so a change must be written into it.
        stage: A number that rises along the forward pass.
        summands_of: If set, it is that matrix's product taken apart by expert.
    """

    name: str
    module: str
    axes: Mapping[str, int]
    layer: int | None
    side: Side = "output"
    during: tuple[str, int] | None = None
    columns: tuple[int, ...] | None = None
    scale: float = 1.0
    in_place: bool = False
    stage: int = 0
    summands_of: Matrix | None = None

    @property
    def position_axis(self) -> int:
        """The axis of the activation that runs over (query) positions."""
        return 2 if "key" in self.axes else 1

    @property
    def kind(self) -> str:
        """Its name without its layer."""
        return self.name if self.layer is None else self.name.split(".", 2)[2]


@dataclass(frozen=True)
class Layer:
    """One call of a module that takes the residual and gives the next.

    Attributes:
        body: What is left out to skip the layer: the module itself, or the one that it wraps.
        tokenwise: Modules within it that treat each token on its own, and after which no token
            attends to another in this layer: the MLP and attention's output projection.
        projections: The linear maps that give its attention's queries, keys and values.
    """

    module: str
    body: str
    tokenwise: tuple[str, ...] = ()
    projections: tuple[str, ...] = ()


@dataclass(frozen=True)
class Weight:
    """A parameter by name, and whether it is kept as [d_out, d_in]."""

    name: str
    is_transposed: bool = False


@dataclass(frozen=True)
class Matrix:
    """One use of a value matrix: the weight whose rows an MLP or a memory adds to the residual.

    It has one of three forms. A plain one is [row, d_model], with only `hidden`. A routed one is
    [expert, row, d_model], with all three inputs. A table is [expert, d_model], with no `hidden`.

    Attributes:
        output: The point at which its product is first seen.
        hidden: The point with what multiplies its rows.
        ids: The point with each token's experts.
        gates: The point with their routing weights.
        bias: The parameter with each expert's bias, if there is one.
    """

    weight: Weight
    output: Point
    hidden: Point | None
    ids: Point | None = None
    gates: Point | None = None
    bias: str | None = None

    @property
    def inputs(self) -> tuple[Point, ...]:
        """The points that decide its product."""
        return tuple(point for point in (self.hidden, self.ids, self.gates) if point is not None)

    def summands(self, n_experts: int, scale: float = 1.0) -> list[Point]:
        """The point with what each expert adds, if it has experts and not too many."""
        if self.ids is None or n_experts * self.output.axes["d_model"] > _MOST_SUMMANDS:
            return []
        name = f"blocks.{self.output.layer}.memory.hook_expert_out"
        axes = {"expert": n_experts, **self.output.axes}
        return [replace(self.output, name=name, axes=axes, scale=scale, summands_of=self)]


@dataclass(frozen=True)
class Stage:
    """A method that takes the residual and a layout, and gives the next residual.

    Attributes:
        attends: Whether a token can affect later tokens here.
        router: The module whose `route` gives the experts that this stage will use, if any.
    """

    module: str
    method: str
    attends: bool = False
    router: str | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Description:
    """A model as data. Paths start at the module that `forward` is given.

    Attributes:
        identity: What an edit's model must have in common with this one.
        entrances: The modules that users call with tokens.
        text_entrances: Modules that take text and call an entrance. Each has a function of itself
            and its arguments, which gives those to add so that the entrance learns the padding.
        aliases: Further names of points.
        matrices: For each component, the layers that have it and the matrix that each uses.
        groups: What each name of a lesion covers.
        embedding: The input embeddings. They enter the residual times `embedding_scale`.
        head: The module that gives the logits, if it takes [row, pos, features].
        unembedding: Its weight, if that reads the residual with only a norm in between.
        widest: The most numbers that a token needs within an MLP, a memory or the head.
        new_cache: Makes an empty cache of keys and values, if `forward` may take one.
        stages: The forward pass in pieces that can run on a tree of tokens; empty if it cannot.
        padding: The side on which padding leaves the answers as they are, if either does.
        is_causal: Whether no token is affected by a later one.
        mixes_rows: Whether a query is affected by others in its batch.
        memory_is_in_mlp: Whether the memory is a part of the MLP, as in a mixture of experts.
        has_coda: Whether what follows the last layer needs the whole query.
        layer_outputs: The length of the tuple that a layer returns; 0 for the bare residual.
        is_trusted: Whether the library wrote all of the model, so that nothing needs checking.
        uses: Every name of each parameter, if the modules are known to form a plain tree.
        refused: Why a hook name is no site, or why "lens", "weights", "mlp" or "memory" (their
            edits) cannot be had.
    """

    identity: Hashable
    forward: Forward
    entrances: tuple[str, ...]
    d_model: int
    d_vocab: int
    layers: tuple[Layer, ...]
    points: Mapping[str, Point]
    matrices: Mapping[Component, Mapping[int, Matrix]]
    groups: Mapping[str, tuple[Weight, ...]]
    widest: int
    layers_per_step: int = 1
    n_heads: int = 1
    n_experts: int = 0
    most_tokens: int | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    text_entrances: Mapping[str, Callable[..., dict[str, Any]]] = field(default_factory=dict)
    embedding: str | None = None
    embedding_scale: float = 1.0
    head: str | None = None
    unembedding: str | None = None
    new_cache: Callable[[], Any] | None = None
    stages: tuple[Stage, ...] = ()
    padding: Literal["left", "right"] | None = "left"
    is_causal: bool = True
    mixes_rows: bool = False
    memory_is_in_mlp: bool = False
    has_coda: bool = False
    layer_outputs: int = 0
    is_trusted: bool = False
    uses: Mapping[str, tuple[str, ...]] | None = None
    refused: Mapping[str, str] = field(default_factory=dict)

    @property
    def n_layers(self) -> int:
        """The depth, in which each call of a looped layer counts."""
        return len(self.layers)

    @property
    def n_steps(self) -> int:
        """The number of steps. Each layer of another library's model is one."""
        return self.n_layers // self.layers_per_step

    def step_of(self, layer: int) -> int:
        """The step that a layer belongs to."""
        return layer // self.layers_per_step

    def layers_of(self, step: int) -> range:
        """The layers of one step."""
        return range(step * self.layers_per_step, (step + 1) * self.layers_per_step)

    @cached_property
    def has_memory(self) -> bool:
        """Whether any layer reads a memory."""
        return any(".memory." in name for name in self.hook_names)

    @cached_property
    def hook_names(self) -> frozenset[str]:
        """Every name that `point` knows, those that it refuses included."""
        refused = (name for name in self.refused if "hook_" in name)
        return frozenset([*self.points, *self.aliases, *refused])

    def point(self, name: str) -> Point:
        """The point that a hook name stands for. One that failed its check is an error."""
        own_name = self.aliases.get(name, name)
        if own_name in self.points:
            return self.points[own_name]
        if own_name in self.refused:
            raise ValueError(self.refused[own_name])
        raise unknown_hook(name, [*self.points, *self.aliases])

    def require(self, ability: str) -> None:
        """Raise the reason why this model lacks an ability, if it does."""
        if ability in self.refused:
            raise NotImplementedError(self.refused[ability])
