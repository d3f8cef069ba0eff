"""Hugging Face's GPT-2 as a Dense model."""

from typing import Any

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.layers import LAYER_NORM_EPS
from lmc_interp.architectures.transformer import Transformer

_RENAMED = {
    "wte": "embed",
    "wpe": "pos_embed",
    "ln_f.": "ln_final.",
    "ln_1": "ln1",
    "ln_2": "ln2",
    "attn.c_attn": "attn.qkv",
    "attn.c_proj": "attn.out",
    "mlp.c_fc": "mlp.keys",
    "mlp.c_proj": "mlp.values",
}
_REQUIRED = {
    "model_type": "gpt2",
    "layer_norm_epsilon": LAYER_NORM_EPS,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def from_gpt2(gpt2: Any) -> Transformer:
    """Turn a `transformers.GPT2LMHeadModel` into one of this library's models.

    Returns:
        A Dense model with a copy of its weights. It takes token ids.
    """
    given = getattr(gpt2, "config", None)
    for name, value in _REQUIRED.items():
        if given is None or getattr(given, name, None) != value:
            raise ValueError(
                f"Expected a transformers GPT-2 model whose config has {name}={value}."
            )
    assert given is not None
    layers_per_step = 1 if given.n_layer % 3 else 3
    config = Config(
        d_model=given.n_embd,
        n_heads=given.n_head,
        mlp_ratio=(given.n_inner or 4 * given.n_embd) // given.n_embd,
        layers_per_step=layers_per_step,
        n_steps=given.n_layer // layers_per_step,
        bias=True,
        activation=given.activation_function,
        n_ctx=given.n_positions,
        d_vocab=given.vocab_size,
    )
    weights = {our_name(name): w.detach().clone() for name, w in gpt2.base_model.named_parameters()}
    return Transformer(config, weights=weights)


def our_name(name: str) -> str:
    """What we call a parameter of `transformers.GPT2Model`."""
    for theirs, ours in _RENAMED.items():
        name = name.replace(theirs, ours)
    return f"blocks.{name[2:]}" if name.startswith("h.") else name
