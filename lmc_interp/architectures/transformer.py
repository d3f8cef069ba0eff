"""The transformer that Dense, Loop, Dense+Mem and LMC all are."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal, Self

import pandas as pd
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import TransformerBridgeConfig

from lmc_interp.architectures.block import Block
from lmc_interp.architectures.cache import Cache
from lmc_interp.architectures.config import Config, get_config
from lmc_interp.architectures.history import History
from lmc_interp.architectures.hook_names import step_aliases
from lmc_interp.architectures.layers import LAYER_NORM_EPS, Embed, LayerNorm, Residual, Unembed
from lmc_interp.architectures.layout import Arrange, Layout, Padded
from lmc_interp.architectures.lens import LensModel
from lmc_interp.architectures.watching import Point
from lmc_interp.architectures.weights import (
    Weights,
    check_shapes,
    initial_weights,
    install,
    stored_name,
)
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.errors import unknown

RETURN_TYPES = ("logits", "loss", "both", None)


class Transformer(LensModel):
    """A GPT-2-style transformer whose layers may loop and may read a memory. Starts in eval mode.

    `blocks` has one entry per application of a layer, each with its own hook points.

    Args:
        config: The model's shape.
        kg: The graph whose vocabulary it speaks. Without one, set `config.d_vocab`.
        weights: Each weight once, named as by `named_parameters`. They are used, not copied.
        seed: Draws the weights if none are given.
        history: How the weights came to be.
    """

    def __init__(
        self,
        config: Config,
        kg: KnowledgeGraph | None = None,
        *,
        weights: Weights | None = None,
        seed: int = 0,
        history: History | None = None,
    ) -> None:
        super().__init__()
        self.config, self.kg, self.history = config, kg, history or History()
        self.cfg = _lens_config(config, kg)
        self.arrange = Arrange()
        self.embed = Embed(self.cfg.d_vocab, config.d_model)
        self.hook_embed = Point()
        self.pos_embed = Embed(config.n_ctx, config.d_model)
        self.hook_pos_embed = Point()
        self.blocks = nn.ModuleList(  # type: ignore[assignment]
            Block(config, self.cfg, reads_memory=layer in config.memory_layers)
            for layer in range(config.n_layers)
        )
        self.ln_final = LayerNorm(config.d_model)
        self.unembed = Unembed(self.cfg.d_vocab, config.d_model)

        shapes = {stored_name(name, config): p.shape for name, p in self.named_parameters()}
        weights = initial_weights(shapes, config, seed) if weights is None else weights
        check_shapes(weights, shapes)
        self._tie(
            {n: w if isinstance(w, nn.Parameter) else nn.Parameter(w) for n, w in weights.items()}
        )
        self.setup()
        self.hook_aliases = step_aliases(config, self.hook_dict)
        self.eval()

    def __repr__(self) -> str:
        config = self.config
        depth = f"{config.n_layers} layers in {config.n_steps} steps"
        if config.looped:
            depth = f"{config.layers_per_step} layers looped {config.n_steps} times"
        memory = f"{config.n_experts} experts" if config.n_experts else "no memory"
        size = self.n_parameters
        return f"Transformer({depth}, {memory}, d_model {config.d_model}, {size:,} parameters)"

    def _repr_html_(self) -> str:
        if not self.history.evaluations or self.kg is None or self.history.edits:
            edits = f" with {len(self.history.edits):,} baked edits" * bool(self.history.edits)
            return f"<p>{self!r}{edits}</p>"
        scores = {name: [str(rate)] for name, rate in self.history.accuracy.items()}
        table = pd.DataFrame(scores, index=[f"accuracy at step {self.history.step:,}"])
        return f"<p>{self!r}</p>{table.to_html()}"

    @property
    def sites(self) -> pd.DataFrame:
        """Each component that can be hooked, with its hook name, layers, steps and axes."""
        from lmc_interp.backends.listing import site_table  # It builds on this class.

        return site_table(self)

    @property
    def n_parameters(self) -> int:
        """The number of parameters, each shared one once."""
        return sum(parameter.numel() for parameter in self.parameters())

    @property
    def n_active_parameters(self) -> int:
        """The same with only top-k experts of each memory, as Table 18 counts them."""
        config, experts = self.config, (".memory.keys.", ".memory.values.")
        each = sum(p[0].numel() for n, p in self.named_parameters() if any(e in n for e in experts))
        return self.n_parameters - each * (config.n_experts - config.top_k)

    def forward(
        self,
        input: QueriesLike,
        return_type: Literal["logits", "loss", "both"] | None = "logits",
        *,
        attention_mask: Int[Tensor, "batch pos"] | None = None,
        prepend_bos: bool | None = None,
        start_at_layer: int | None = None,
        stop_at_layer: int | None = None,
    ) -> Any:
        """Logits [batch, pos, d_vocab] for strings, lists of strings, `Queries` or token ids.

        Args:
            input: The queries; with `start_at_layer`, the residual that enters that layer.
            return_type: As in TransformerLens; the loss is over every next token.
            attention_mask: 0 at padding. Pad tokens count as padding without it too.
            prepend_bos: Accepted for TransformerLens's tools; must not be True.
            start_at_layer: Skip the embedding and the layers before this one.
            stop_at_layer: Return the residual that would enter this layer.
        """
        if return_type not in RETURN_TYPES:
            raise unknown("return_type", return_type, RETURN_TYPES)
        if start_at_layer is None:
            tokens = self.to_tokens(input, prepend_bos)
            layout = self._layout(tokens, attention_mask)
            resid = self.add_embeddings(tokens, layout)
        elif isinstance(input, Tensor) and input.ndim == 3 and return_type in ("logits", None):
            resid = input
            layout = self._layout(input.new_zeros(input.shape[:2]).long(), attention_mask)
        else:
            raise ValueError("start_at_layer takes a residual [batch, pos, d_model]; no loss.")
        for block in list(self.blocks)[start_at_layer:stop_at_layer]:
            resid = block(resid, layout)
        if stop_at_layer is not None:
            return resid
        logits = self.unembed(self.ln_final(resid))
        if return_type in ("logits", None):
            return logits if return_type else None
        loss = _next_token_loss(logits, layout)
        return loss if return_type == "loss" else (logits, loss)

    def add_embeddings(self, tokens: Int[Tensor, "batch pos"], layout: Layout) -> Residual:
        """The residual that enters the first layer."""
        embedded = self.hook_embed(self.embed(tokens))
        return embedded + self.hook_pos_embed(self.pos_embed(layout.positions))

    def run_with_cache(  # type: ignore[override]
        self,
        input: QueriesLike,
        *args: Any,
        remove_batch_dim: bool = False,
        return_cache_object: bool = True,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        """The output and a `Cache` of activations, with TransformerLens's options."""
        output, activations = super().run_with_cache(input, *args, **kwargs)
        cache = Cache(activations, self)
        if kwargs.get("start_at_layer") is None:
            cache.input_ids = self.to_tokens(input)
        if remove_batch_dim:
            cache.remove_batch_dim()
        return output, cache if return_cache_object else cache.cache_dict

    def check_queries(self, queries: Queries) -> None:
        """Refuse tokens outside the vocabulary and queries longer than the context."""
        if queries.tokens.numel() == 0:
            raise ValueError("There are no queries to run.")
        for token in map(int, queries.tokens.aminmax()):
            if not 0 <= token < self.cfg.d_vocab:
                raise ValueError(
                    f"Token {token} is outside this model's 0..{self.cfg.d_vocab - 1}."
                )
        if (longest := int(queries.lengths.max())) > self.config.n_ctx:
            raise ValueError(f"A query has {longest} tokens; the limit is {self.config.n_ctx}.")

    def copy_weights(self) -> dict[str, Tensor]:
        """A detached copy of each weight, once."""
        return {name: weight.detach().clone() for name, weight in self.named_parameters()}

    def with_steps(self, n_steps: int) -> Transformer:
        """A copy of a looped model that runs for more or fewer steps."""
        config, weights = self.config, self.copy_weights()
        if not config.looped or config.memory_steps is not None or not config.shared_memory:
            raise ValueError(
                "Only a looped model can change its number of steps, and only if any memory is "
                "shared and read after every step but the last."
            )
        if n_steps == 1:  # The last step reads no memory.
            config = replace(config, n_experts=0)
            weights = {name: weight for name, weight in weights.items() if ".memory." not in name}
        config = replace(config, n_steps=n_steps)
        return Transformer(config, self.kg, weights=weights, history=self.history)

    def _layout(self, tokens: Int[Tensor, "batch pos"], mask: Tensor | None) -> Padded:
        queries = Queries(tokens, self.kg)
        self.check_queries(queries)
        if mask is not None and mask.shape != tokens.shape:
            raise ValueError(f"attention_mask is {list(mask.shape)}, not {list(tokens.shape)}.")
        is_token = queries.is_token if mask is None else queries.is_token & mask.to(tokens).bool()
        return self.arrange(tokens, is_token)

    def _tie(self, parameters: Weights) -> None:
        install(self, self.config, parameters)
        self.cfg.device, self.cfg.dtype = str(self.device), self.dtype

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        # A move between some devices makes new parameters, one per module.
        super()._apply(*args, **kwargs)
        self._tie(dict(self.named_parameters()))
        return self


def build(config: str | Config, kg: KnowledgeGraph | None = None, *, seed: int = 0) -> Transformer:
    """An untrained model, from a config or a registered name such as "lmc" or "lmc-paper"."""
    return Transformer(get_config(config) if isinstance(config, str) else config, kg, seed=seed)


def _lens_config(config: Config, kg: KnowledgeGraph | None) -> TransformerBridgeConfig:
    d_vocab = config.d_vocab if kg is None else len(kg.vocab)
    if d_vocab is None or config.d_vocab not in (None, d_vocab):
        raise ValueError("A model needs either a knowledge graph or `d_vocab` in its config.")
    return TransformerBridgeConfig(
        d_model=config.d_model,
        d_head=config.d_head,
        d_mlp=config.d_mlp,
        n_heads=config.n_heads,
        n_layers=config.n_layers,
        n_ctx=config.n_ctx,
        d_vocab=d_vocab,
        d_vocab_out=d_vocab,
        act_fn=config.activation,
        eps=LAYER_NORM_EPS,
        tie_word_embeddings=True,
        tokenizer_prepends_bos=False,
        default_prepend_bos=False,
        device="cpu",
    )


def _next_token_loss(logits: Float[Tensor, "batch pos vocab"], layout: Padded) -> Float[Tensor, ""]:
    scored = layout.is_token[:, :-1] & layout.is_token[:, 1:]
    return F.cross_entropy(logits[:, :-1][scored], layout.tokens[:, 1:][scored])
