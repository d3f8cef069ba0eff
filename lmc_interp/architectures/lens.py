"""The attributes that TransformerLens's tools and users expect of a model."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import FactoredMatrix

from lmc_interp.architectures.block import Block
from lmc_interp.architectures.hooked import AliasedHooks
from lmc_interp.architectures.layers import Embed, LayerNorm
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.queries import QueriesLike, token_tensor
from lmc_interp.data.vocabulary import Vocabulary
from lmc_interp.errors import unknown

_BLOCK_WEIGHTS = {
    "attn": ("W_Q", "W_K", "W_V", "W_O", "b_Q", "b_K", "b_V", "b_O"),
    "mlp": ("W_in", "W_out", "b_in", "b_out"),
}


def _stacked(part: str, weight: str) -> Any:
    def stack(model: LensModel) -> Tensor:
        return torch.stack([getattr(getattr(block, part), weight) for block in model.blocks])

    return property(stack, doc=f"A copy of every block's `{part}.{weight}`, stacked by layer.")


class LensModel(AliasedHooks):
    """TransformerLens's names for weights, and its conversions between text and tokens."""

    kg: KnowledgeGraph | None
    embed: Embed
    pos_embed: Embed
    blocks: Sequence[Block]
    ln_final: LayerNorm

    W_Q, W_K, W_V, W_O, b_Q, b_K, b_V, b_O = (_stacked("attn", w) for w in _BLOCK_WEIGHTS["attn"])
    W_in, W_out, b_in, b_out = (_stacked("mlp", w) for w in _BLOCK_WEIGHTS["mlp"])

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return self.W_E.device

    @property
    def dtype(self) -> torch.dtype:
        """The weights' type."""
        return self.W_E.dtype

    @property
    def W_E(self) -> Float[Tensor, "d_vocab d_model"]:
        return self.embed.weight

    @property
    def W_pos(self) -> Float[Tensor, "n_ctx d_model"]:
        return self.pos_embed.weight

    @property
    def W_U(self) -> Float[Tensor, "d_model d_vocab"]:
        """The tied embedding, without the final layer norm's gain."""
        return self.W_E.T

    @property
    def b_U(self) -> Float[Tensor, " d_vocab"]:
        return self.W_E.new_zeros(len(self.W_E))

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def graph(self) -> KnowledgeGraph:
        """`kg`, for code that cannot do without one."""
        if self.kg is None:
            raise ValueError("This needs a model with a knowledge graph, and this one has none.")
        return self.kg

    def to_tokens(
        self,
        input: QueriesLike,
        prepend_bos: bool | None = None,
        padding_side: Literal["left", "right"] = "left",
        truncate: bool = False,
    ) -> Int[Tensor, "batch pos"]:
        """Token ids on the model's device. Left padding keeps every answer at position -1."""
        if prepend_bos:
            raise ValueError("These models have no BOS token, so prepend_bos cannot be True.")
        if padding_side not in ("left", "right"):
            raise unknown("padding side", padding_side, ("left", "right"))
        tokens = token_tensor(input, self.kg).to(self.W_E.device)
        if padding_side == "right":
            tokens = tokens.gather(1, (tokens == self._vocab.pad).byte().argsort(stable=True))
        return tokens[:, : self.cfg.n_ctx] if truncate else tokens

    def to_single_token(self, name: str) -> int:
        return self._vocab.token(name)

    def to_single_str_token(self, token: int) -> str:
        return self._vocab.names[token]

    def to_str_tokens(self, input: QueriesLike) -> list[str]:
        """The names in one query."""
        tokens = self.to_tokens(input)
        if len(tokens) != 1:
            raise ValueError(f"to_str_tokens takes one query, not {len(tokens)}.")
        return self._vocab.decode(tokens[0].tolist())

    def to_string(self, tokens: Int[Tensor, "*pos"] | Sequence[int] | int) -> str:
        """The names of one query's tokens, separated by spaces."""
        return " ".join(self.to_str_tokens(torch.atleast_1d(torch.as_tensor(tokens))))

    def tokens_to_residual_directions(
        self, tokens: str | int | Int[Tensor, "*batch"]
    ) -> Float[Tensor, "*batch d_model"]:
        """What a normalised residual is multiplied by for a logit: the final gain is folded in."""
        ids = self.to_single_token(tokens) if isinstance(tokens, str) else tokens
        return self.W_E[ids] * self.ln_final.weight

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """The output biases added before a layer, or before its MLP."""
        attention = self.b_O[: layer + mlp_input].sum(dim=0)
        return attention + self.b_out[:layer].sum(dim=0) if include_mlp_biases else attention

    def tl_parameters(self) -> dict[str, Tensor]:
        """The backbone's weights under TransformerLens's names, one entry per application."""
        named: dict[str, Tensor] = {"embed.W_E": self.W_E, "pos_embed.W_pos": self.W_pos}
        for layer, block in enumerate(self.blocks):
            for part, weights in _BLOCK_WEIGHTS.items():
                module = getattr(block, part)
                named |= {f"blocks.{layer}.{part}.{w}": getattr(module, w) for w in weights}
        for name, norm in self.mod_dict.items():
            if isinstance(norm, LayerNorm):
                named |= {f"{name}.w": norm.weight, f"{name}.b": norm.bias}
        return named | {"unembed.W_U": self.W_U, "unembed.b_U": self.b_U}

    def blocks_with(self, part: str) -> list[tuple[int, nn.Module]]:
        """The layers that have a part, such as "attn" or "memory", each with its block."""
        return [(layer, block) for layer, block in enumerate(self.blocks) if hasattr(block, part)]

    def set_use_attn_result(self, on: bool) -> None:
        self.cfg.use_attn_result = on

    def set_use_split_qkv_input(self, on: bool) -> None:
        self.cfg.use_split_qkv_input = on

    def set_use_hook_mlp_in(self, on: bool) -> None:
        self.cfg.use_hook_mlp_in = on

    @property
    def _vocab(self) -> Vocabulary:
        return self.graph.vocab
