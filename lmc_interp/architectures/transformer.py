"""The transformer that Dense, Loop, Dense+Mem and LMC all are."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import pandas as pd
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import TransformerBridgeConfig

from lmc_interp.architectures.block import Block
from lmc_interp.architectures.cache import Cache
from lmc_interp.architectures.config import Config
from lmc_interp.architectures.history import History
from lmc_interp.architectures.hook_names import axes_of_own_hook, step_aliases
from lmc_interp.architectures.layers import LAYER_NORM_EPS, Embed, LayerNorm, Residual, Unembed
from lmc_interp.architectures.layout import Arrange, Layout, Padded
from lmc_interp.architectures.lens import LensModel
from lmc_interp.architectures.parts import Loop
from lmc_interp.architectures.registry import get_config, get_part
from lmc_interp.architectures.structure import first_difference, structure
from lmc_interp.architectures.watching import HookPoint
from lmc_interp.architectures.weights import (
    Use,
    Weights,
    check_shapes,
    holders,
    in_place_of,
    initial_weights,
    seeded,
    stored_names,
)
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.queries import Queries, QueriesLike, require_in_vocabulary
from lmc_interp.errors import unknown
from lmc_interp.modules import all_modules
from lmc_interp.site_listing import list_sites

RETURN_TYPES = ("logits", "loss", "both", None)


class Transformer(LensModel):
    """A GPT-2-style transformer whose layers may loop and may read a memory. Starts in eval mode.

    `blocks` has one entry per application of a layer, each with its own hook points.

    Args:
        config: The model's shape.
        kg: The graph whose vocabulary it speaks. Without one, set `config.d_vocab`.
        weights: Each weight once, named as by `stored_weights`. They are used, not copied.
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
        self.hook_embed = HookPoint()
        self.pos_embed = Embed(config.n_ctx, config.d_model)
        self.hook_pos_embed = HookPoint()
        with seeded(seed) if config.has_own_parts else nullcontext():
            self.blocks = nn.ModuleList(  # type: ignore[assignment]
                Block(config, self.cfg, reads_memory=layer in config.memory_layers)
                for layer in range(config.n_layers)
            )
            self.loop = (Loop if config.loop is None else get_part(config.loop, Loop))(config)
        self.ln_final = LayerNorm(config.d_model)
        self.unembed = Unembed(self.cfg.d_vocab, config.d_model)

        uses = list(holders(self))
        ties = stored_names(uses, config, self.loop.weights_of)
        built = {name: kept[key] for name, kept, key in uses if ties[name] == name}
        weights = initial_weights(built, config, seed) if weights is None else weights
        check_shapes(weights, built)
        self._tie(
            uses, {name: in_place_of(built[name], weight) for name, weight in weights.items()}, ties
        )
        self.setup()
        self.hook_aliases = step_aliases(config, self.hook_dict)
        self._as_built = structure(all_modules(self))
        self.eval()

    def __repr__(self) -> str:
        config = self.config
        depth = f"{config.n_layers} layers in {config.n_steps} steps"
        if config.looped:
            depth = f"{config.layers_per_step} layers looped {config.n_steps} times"
        memory = f"{config.n_experts} experts" if config.n_experts else "no memory"
        if config.loop is not None:
            depth = f"{config.n_layers} layers in the loop {config.loop!r}"
        if config.memory is not None:
            memory = f"the memory {config.memory!r}"
        size = self.n_parameters
        return f"Transformer({depth}, {memory}, d_model {config.d_model}, {size:,} parameters)"

    def _repr_html_(self) -> str:
        if not self.history.accuracy:
            edits = f" with {len(self.history.edits):,} baked edits" if self.history.edits else ""
            return f"<p>{self!r}{edits}</p>"
        scores = {name: [str(rate)] for name, rate in self.history.accuracy.items()}
        table = pd.DataFrame(scores, index=[f"accuracy at step {self.history.step:,}"])
        return f"<p>{self!r}</p>{table.to_html()}"

    @property
    def sites(self) -> pd.DataFrame:
        """Each component that can be hooked, with its hook name, layers, steps and axes."""
        axes = {n: axes_of_own_hook(n, point, self.config) for n, point in self.hook_dict.items()}
        return list_sites(axes, self.config.n_layers, self.config.layers_per_step)

    def is_stock(self, modules: list[nn.Module] | None = None) -> bool:
        """Whether all its code is the library's, with no module or tie changed since it was built.

        Args:
            modules: All its modules, if the caller has them at hand.
        """
        is_ours = type(self) is Transformer and not self.config.has_own_parts
        return is_ours and structure(modules or all_modules(self)) == self._as_built

    @property
    def n_parameters(self) -> int:
        """The number of parameters, each shared one once."""
        return sum(parameter.numel() for parameter in self.parameters())

    @property
    def n_active_parameters(self) -> int:
        """The same with only top-k experts of each memory, as Table 18 counts them."""
        config, experts = self.config, (".memory.keys.", ".memory.values.")
        if config.memory is not None:
            raise ValueError(
                f"Only the memory {config.memory!r} knows which of its parts are active."
            )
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
        if start_at_layer is None and stop_at_layer is None:
            steps = [partial(self._step, step, layout) for step in range(self.config.n_steps)]
            resid = self.loop(resid, steps)
        elif self.config.loop is None:
            for block in list(self.blocks)[start_at_layer:stop_at_layer]:
                resid = block(resid, layout)
        else:
            raise ValueError(f"The loop {self.config.loop!r} cannot start or stop at a layer.")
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

    def normalize(self, resid: Residual, layout: Layout) -> Residual:
        """The last stage before the unembedding."""
        return self.ln_final(resid)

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

    def stored_weights(self) -> dict[str, Tensor]:
        """Each parameter and buffer once, under the name of its first use."""
        first_uses: dict[int, tuple[str, Tensor]] = {}
        for name, kept, key in holders(self):
            first_uses.setdefault(id(kept[key]), (name, kept[key]))
        return dict(first_uses.values())

    def copy_weights(self) -> dict[str, Tensor]:
        """A detached copy of each weight, once."""
        return {name: weight.detach().clone() for name, weight in self.stored_weights().items()}

    def with_steps(self, n_steps: int) -> Transformer:
        """A copy of a looped model that runs for more or fewer steps."""
        config, weights = self.config, self.copy_weights()
        repeats = len({self.loop.weights_of(step) for step in range(config.n_steps)}) == 1
        shared = config.shared_memory and config.memory_steps is None
        if not (config.looped and repeats and shared):
            raise ValueError(
                "Only a looped model can change its number of steps, and only if any memory is "
                "shared and read after every step but the last."
            )
        self.require_rebuildable("given other steps")
        if n_steps == 1:  # The last step reads no memory.
            config = replace(config, n_experts=0, memory=None)
            weights = {name: weight for name, weight in weights.items() if ".memory." not in name}
        config = replace(config, n_steps=n_steps)
        history = self.history if config == self.config else replace(self.history, is_changed=True)
        return Transformer(config, self.kg, weights=weights, history=history)

    def require_rebuildable(self, action: str) -> None:
        """Refuse a model that its config and its weights would not bring back."""
        if not self.is_stock() and (cause := self._difference_from_config()):
            raise ValueError(
                f"This model cannot be {action}: {cause}. To keep a memory or a loop of your "
                "own, subclass `Memory` or `Loop`, `register` it, and name it in the config."
            )

    def _difference_from_config(self) -> str | None:
        if type(self).forward is not Transformer.forward:
            return f"{type(self).__name__} has a `forward` of its own"
        try:
            rebuilt = Transformer(self.config, self.kg, weights=self.stored_weights())
        except ValueError as error:
            return f"its weights are not those of its config ({str(error).rstrip('.')})"
        return first_difference(self, rebuilt)

    def _step(self, step: int, layout: Layout, resid: Residual) -> Residual:
        for layer in self.config.layers_of(step):
            resid = self.blocks[layer](resid, layout)
        return resid

    def _layout(self, tokens: Int[Tensor, "batch pos"], mask: Tensor | None) -> Padded:
        queries = Queries(tokens, self.kg)
        queries.check(self.cfg.d_vocab, self.config.n_ctx)
        require_in_vocabulary(tokens, self.cfg.d_vocab)  # Even padding is embedded.
        if mask is not None and mask.shape != tokens.shape:
            raise ValueError(f"attention_mask is {list(mask.shape)}, not {list(tokens.shape)}.")
        is_token = queries.is_token if mask is None else queries.is_token & mask.to(tokens).bool()
        return self.arrange(tokens, is_token)

    def _tie(self, uses: list[Use], weights: Weights, ties: Mapping[str, str]) -> None:
        """Put each weight into every module that uses it. `ties` has its name for each use."""
        for name, kept, key in uses:
            kept[key] = weights[ties[name]]
        self.cfg.device, self.cfg.dtype = str(self.device), self.dtype

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        # A move between some devices makes new parameters, one per module.
        first_uses: dict[int, str] = {}
        ties = {n: first_uses.setdefault(id(kept[key]), n) for n, kept, key in holders(self)}
        super()._apply(*args, **kwargs)
        self._tie(list(holders(self)), self.stored_weights(), ties)
        return self


def build(config: str | Config, kg: KnowledgeGraph | None = None, *, seed: int = 0) -> Transformer:
    """Make a model from a config, or from a registered name such as "lmc" or "lmc-paper".

    Returns:
        An untrained `Transformer`.
    """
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
