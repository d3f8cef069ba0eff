"""The engine's view of one of our transformers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from lmc_interp.architectures.layers import LAYER_NORM_EPS
from lmc_interp.architectures.layout import Layout, Padded
from lmc_interp.architectures.memory import Memory
from lmc_interp.architectures.transformer import Transformer
from lmc_interp.architectures.watching import watched
from lmc_interp.architectures.weights import Weights, install
from lmc_interp.backends.base import Backend, BakedEdits, CallListener, Hook
from lmc_interp.backends.resolve import axes_by_name
from lmc_interp.data.facts import Fact
from lmc_interp.data.queries import Queries, QueriesLike, as_queries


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


class NativeBackend(Backend):
    """One of our transformers, whose forward pass can be run a stage at a time."""

    kind = "this model"
    model: Transformer

    def __init__(self, model: Transformer) -> None:
        super().__init__(model)
        self.config, self.d_vocab = model.config, model.cfg.d_vocab
        self.device, self.dtype = model.device, model.dtype
        self.vocabulary, self.baked_edits = (
            Queries(torch.empty(0, 0), model.kg),
            model.history.edits,
        )

    def queries(self, source: QueriesLike) -> Queries:
        queries = as_queries(source, self.model.kg)
        self.model.check_queries(queries)
        return queries

    def tokens(self, names: Sequence[str], after: Queries) -> Int[Tensor, " query"]:
        return torch.tensor([self.graph.vocab.token(name) for name in names])

    def asking(self, facts: Sequence[Fact]) -> Queries:
        return Queries(self.graph.triples[self.graph.rows_of(facts), :2], self.kg)

    @property
    def hook_names(self) -> Collection[str]:
        return self.model.hook_dict

    def hook_name(self, name: str) -> str:
        return self.model.hook_name(name)

    def axes_of(self, hook: str) -> dict[str, int]:
        config = self.config
        if ".ln1." in hook and self.model.cfg.use_split_qkv_input:
            raise ValueError(f"{hook} fires three times while use_split_qkv_input is on.")
        match hook.rpartition(".hook_")[2]:
            case "router_logits":
                return {"expert": config.n_experts}
            case "expert_ids" | "expert_weights":
                return {"slot": config.top_k}
            case "hidden":
                return {"slot": config.top_k, "neuron": config.d_expert}
            case _:
                return axes_by_name(hook, config)

    def forward(
        self, queries: Queries, hooks: Sequence[tuple[str, Hook]], last_stage: int | None = None
    ) -> Float[Tensor, "row d_vocab"]:
        with self.attached(hooks):
            return self.model(queries.tokens)[:, -1].clone()

    def numbers_per_token(self, width: int) -> int:
        config = self.config
        widest = max(
            2 * config.d_mlp,
            6 * config.d_model + 3 * config.n_heads * width,
            config.top_k * (4 * config.d_model + 3 * config.d_expert) * bool(config.n_experts),
            self.d_vocab,
        )
        return widest + 6 * config.d_model

    def following(
        self, listener: CallListener, hooks: Iterable[tuple[str, Hook]]
    ) -> AbstractContextManager[None]:
        def tell(_: nn.Module, inputs: tuple[Any, ...], layout: Padded) -> None:
            listener(layout.tokens, layout.is_token, False)

        return self.attached([("arrange", tell), *hooks])

    @cached_property
    def weights(self) -> Weights:
        return {name: weight.detach() for name, weight in self.model.named_parameters()}

    def rebuilt(self, weights: Weights, edits: BakedEdits) -> Transformer:
        history, own = replace(self.model.history, edits=edits), self.model.copy_weights()
        return Transformer(self.config, self.kg, weights={**own, **weights}, history=history)

    @property
    def embedding(self) -> Float[Tensor, "d_vocab d_model"]:
        return self.model.W_E.detach()

    @property
    def unembedding(self) -> Float[Tensor, "d_vocab d_model"]:
        return self.embedding

    def lens(self, resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_vocab"]:
        norm = self.model.ln_final
        normed = F.layer_norm(resid, resid.shape[-1:], norm.weight, norm.bias, LAYER_NORM_EPS)
        return normed @ self.model.W_U

    @cached_property
    def is_watched(self) -> bool:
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
        originals = {name: self.model.get_parameter(name) for name in weights}
        try:
            stand_ins = {name: nn.Parameter(weight) for name, weight in weights.items()}
            install(self.model, self.model.config, stand_ins)
            yield
        finally:
            install(self.model, self.model.config, originals)
