"""The engine's view of one of our transformers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from lmc_interp.architectures.layout import Layout
from lmc_interp.architectures.memory import Memory
from lmc_interp.architectures.transformer import Transformer
from lmc_interp.architectures.watching import watched
from lmc_interp.architectures.weights import Weights, install
from lmc_interp.backends.place import Place
from lmc_interp.backends.resolve import axes_of, feature_sizes, hooks_of, with_plain_features
from lmc_interp.data.queries import Queries, QueriesLike, as_queries
from lmc_interp.sites import Site, as_site

Hook = Callable[[nn.Module, tuple[Any, ...], Any], Any]


@dataclass(frozen=True)
class Stage:
    """A piece of the forward pass whose only input is the residual (the first takes tokens).

    Attributes:
        attends: Whether a token can affect later tokens here.
        memory: The memory that it reads, if any.
    """

    run: Callable[[Tensor, Layout], Tensor]
    attends: bool = False
    memory: Memory | None = None


class Backend:
    """A model for the length of one call.

    Attributes:
        memo: Results that the call's interventions may share, such as means.
    """

    def __init__(self, model: Transformer) -> None:
        if not isinstance(model, Transformer):
            raise TypeError(
                f"Expected a model from `load`, `build` or `train`, not {type(model).__name__}."
            )
        self.model = model
        self.device = model.device
        self.memo: dict[Hashable, Any] = {}

    def queries(self, source: QueriesLike) -> Queries:
        """Queries that are known to fit the model."""
        queries = as_queries(source, self.model.kg)
        self.model.check_queries(queries)
        return queries

    def places(self, site: Site | str) -> list[Place]:
        """The hook points that a site covers. A site that does not exist is an error."""
        site = as_site(site)
        hooks = hooks_of(self.model, site)
        axes = axes_of(self.model, next(iter(hooks)))
        site = with_plain_features(site, feature_sizes(self.model, axes))
        return [Place(site, name, self.stage_of(name), axes, mask) for name, mask in hooks.items()]

    @cached_property
    def is_watched(self) -> bool:
        """Whether anybody else's hooks, or nnsight, are on the model."""
        modules: list[Any] = [self.model]
        for module in modules:  # Several times faster than `modules()`, which builds names.
            modules += module._modules.values()
        return watched(*modules)

    @cached_property
    def stages(self) -> list[Stage]:
        """The forward pass up to the unembedding."""
        model = self.model
        stages = [Stage(model.add_embeddings)]
        for block in model.blocks:
            for name, run in block.stages().items():
                memory = block.memory if name == "hook_resid_pre_memory" else None
                stages.append(Stage(run, name == "hook_resid_pre", memory))
        return [*stages, Stage(lambda resid, _: model.ln_final(resid))]

    def stage_of(self, module: str) -> int:
        """The stage that calls a module."""
        if not module.startswith("blocks."):
            return len(self.stages) - 1 if module.startswith("ln_final") else 0
        _, layer, child, *_ = module.split(".")
        return self._stage_of_child[int(layer), child]

    @cached_property
    def _stage_of_child(self) -> dict[tuple[int, str], int]:
        # A block declares its children in the order in which it calls them.
        stage, stages = 0, {}
        for layer, block in enumerate(self.model.blocks):
            starts = block.stages()
            for child in block._modules:
                stage += child in starts
                stages[layer, child] = stage
        return stages

    @contextmanager
    def attached(self, hooks: Iterable[tuple[str, Hook]]) -> Iterator[None]:
        """Forward hooks that follow any already there, and are gone afterwards."""
        with ExitStack() as handles:
            for name, hook in hooks:
                handles.enter_context(self.model.mod_dict[name].register_forward_hook(hook))
            yield

    @contextmanager
    def substituted(self, weights: Weights) -> Iterator[None]:
        """Other tensors in place of some parameters, which themselves are left untouched."""
        if not weights:
            yield
            return
        originals = {name: self.model.get_parameter(name) for name in weights}
        try:
            stand_ins = {name: nn.Parameter(weight) for name, weight in weights.items()}
            install(self.model, self.model.config, stand_ins)
            yield
        finally:
            install(self.model, self.model.config, originals)
