"""Tiny random models of transformers' families, with a tokenizer that needs no download."""

from dataclasses import dataclass, field

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import lmc_interp as li

WORDS = ["<unk>", "<s>", "</s>", "a", *(f"w{number}" for number in range(4, 64))]
D_MODEL, N_HEADS, N_LAYERS = 32, 4, 3
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": D_MODEL,
    "num_attention_heads": N_HEADS,
    "num_hidden_layers": N_LAYERS,
    "max_position_embeddings": 32,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
MLP = {"intermediate_size": 48}
GROUPED = MLP | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = GROUPED | {"num_experts_per_tok": 2, "experts_implementation": "eager"}


@dataclass(frozen=True)
class Family:
    """A config, and where its modules are: written from its source, not from the library's maps.

    Paths but `layers` start at a layer. `mid` is the module whose input is the residual between
    attention and the MLP, and `qkv` says how the projections lie in a fused one.
    """

    sizes: dict = field(default_factory=dict)
    layers: str = "model.layers"
    attn: str = "self_attn"
    o: str = "self_attn.o_proj"
    qkv: tuple = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    mid: str | None = "post_attention_layernorm"
    mlp: tuple = ("mlp",)
    values: str | None = "mlp.down_proj"
    added: tuple | None = None  # What attention and the MLP add, if it is not `o` and `values`.
    scale: float = 1.0
    model_type: str | None = None
    attention: str | None = None


GPT = {
    "layers": "transformer.h",
    "attn": "attn",
    "o": "attn.c_proj",
    "qkv": ("attn.c_attn", "stacked"),
    "mid": "ln_2",
    "values": "mlp.c_proj",
}
DENSE = {
    "layers": "transformer.h",
    "attn": "self_attention",
    "o": "self_attention.dense",
    "qkv": ("self_attention.query_key_value", "interleaved"),
    "values": "mlp.dense_4h_to_h",
}
FC = {"o": "self_attn.out_proj", "mid": "final_layer_norm", "mlp": ("fc1", "fc2"), "values": "fc2"}
GPTJ = GPT | {"o": "attn.out_proj", "mid": None, "values": "mlp.fc_out"}
SANDWICH = {
    "mid": "pre_feedforward_layernorm",
    "added": ("post_attention_layernorm", "post_feedforward_layernorm"),
}
POST_NORM = SANDWICH | {"mid": "mlp"}
MOE = {"values": None, "added": ("self_attn.o_proj", "mlp")}
QWEN = {"num_experts": 4, "moe_intermediate_size": 16}
NEO = "attn.attention"

FAMILIES = {
    "apertus": Family(GROUPED, mid="feedforward_layernorm"),
    "bloom": Family(**DENSE),
    "codegen": Family({"rotary_dim": 4}, **GPTJ | {"qkv": ("attn.qkv_proj", "values first")}),
    "cohere": Family(GROUPED | {"logit_scale": 0.5}, mid=None),
    "exaone4": Family(GROUPED | {"sliding_window": 3, "sliding_window_pattern": 2}, **POST_NORM),
    "falcon": Family(**DENSE, mid=None),
    "falcon (alibi)": Family(
        {"alibi": True, "multi_query": False, "parallel_attn": False},
        attention="eager",  # Its fused attention gives other logits.
        **DENSE,
        model_type="falcon",
    ),
    "falcon (40B)": Family(
        {"new_decoder_architecture": True, "num_kv_heads": 2},
        **DENSE,
        mid=None,
        model_type="falcon",
    ),
    "gemma": Family(GROUPED),
    "gemma2": Family(
        GROUPED
        | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": None, "sliding_window": 3},
        **SANDWICH,
    ),
    "gemma3_text": Family(GROUPED | {"sliding_window": 3}, **SANDWICH),
    "glm4": Family(GROUPED, added=("post_self_attn_layernorm", "post_mlp_layernorm")),
    "gpt2": Family(**GPT),
    "gpt_bigcode": Family(**GPT),
    "gpt_neo": Family(
        {"attention_types": [[["global", "local", "global"], 1]], "window_size": 3},
        **GPT
        | {"attn": NEO, "o": f"{NEO}.out_proj", "qkv": tuple(f"{NEO}.{x}_proj" for x in "qkv")},
    ),
    "gpt_neox": Family(
        MLP,
        layers="gpt_neox.layers",
        attn="attention",
        o="attention.dense",
        qkv=("attention.query_key_value", "interleaved"),
        mid=None,
        values="mlp.dense_4h_to_h",
    ),
    "gptj": Family({"rotary_dim": 4}, **GPTJ | {"qkv": tuple(f"attn.{x}_proj" for x in "qkv")}),
    "granite": Family(
        GROUPED | {"logits_scaling": 8.0, "residual_multiplier": 0.5, "embedding_multiplier": 3.0},
        scale=0.5,
    ),
    "granitemoe": Family(
        EXPERTS | {"num_local_experts": 4, "residual_multiplier": 0.5},
        mlp=("block_sparse_moe",),
        values=None,
        added=("self_attn.o_proj", "block_sparse_moe"),
        scale=0.5,
    ),
    "helium": Family(GROUPED),  # TransformerLens has no adapter for it.
    "hrm_text": Family(
        MLP | {"head_dim": 8, "num_hidden_layers": 2, "H_cycles": 2, "L_cycles": 1},
        layers="model.L_module.layers model.H_module.layers",
    ),
    "llama": Family(GROUPED),
    "mistral": Family(GROUPED | {"sliding_window": 3}),
    "mixtral": Family(EXPERTS | {"num_local_experts": 4}, **MOE),
    "mpt": Family(
        layers="transformer.blocks",
        attn="attn",
        o="attn.out_proj",
        qkv=("attn.Wqkv", "stacked"),
        mid="norm_2",
        mlp=("ffn",),
        values="ffn.down_proj",
    ),
    "nemotron": Family(GROUPED),
    "olmo": Family(GROUPED),
    "olmo2": Family(GROUPED, **POST_NORM),
    "olmoe": Family(EXPERTS | {"num_experts": 4}, **MOE),
    "opt": Family({"ffn_dim": 48, "word_embed_proj_dim": D_MODEL}, "model.decoder.layers", **FC),
    "opt (350m)": Family(
        {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False},
        "model.decoder.layers",
        **FC | {"mid": None},
        model_type="opt",
    ),
    "phi": Family(MLP, o="self_attn.dense", mid=None, values="mlp.fc2"),
    "phi3": Family(GROUPED, qkv=("self_attn.qkv_proj", "stacked")),
    "qwen2": Family(GROUPED),
    "qwen2_moe": Family(EXPERTS | QWEN | {"shared_expert_intermediate_size": 24}, **MOE),
    "qwen3": Family(GROUPED),
    "qwen3_moe": Family(EXPERTS | QWEN | {"norm_topk_prob": True}, **MOE),
    "smollm3": Family(GROUPED),
    "stablelm": Family(GROUPED),
    "starcoder2": Family(GROUPED, values="mlp.c_proj"),
    "xglm": Family({"ffn_dim": 48}, **FC),
}


def tiny_tokenizer():
    words = Tokenizer(WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = WhitespaceSplit()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=words, **special)


def tiny_model(name, attention=None, **changes):
    """The same weights at every call, large enough for every part to matter."""
    family = FAMILIES.get(name, Family())
    config = AutoConfig.for_model(family.model_type or name, **SIZES | family.sizes | changes)
    attention = attention or family.attention
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).float().eval()
    generator = torch.Generator().manual_seed(0)
    for key, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and key.endswith("weight")
        parameter.data = is_gain + 0.15 * torch.randn(parameter.shape, generator=generator)
    return model


def tiny_language_model(name="llama", **changes):
    return li.wrap(tiny_model(name, **changes), tiny_tokenizer())


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def tiny_bridge(name):
    return bridge_around(tiny_model(name, "eager"), tiny_tokenizer())


def bridge_around(inner, tokenizer=None):
    return build_bridge_from_module(
        inner, type(inner).__name__, hf_config=inner.config, tokenizer=tokenizer
    )


def as_queries(model, rows):
    """Lists of token ids, of any lengths."""
    first, *rest = (li.queries(model, torch.tensor(row)) for row in rows)
    return sum(rest, first)


# These stand for the others in a quick run: fused and separate projections, parallel blocks,
# scaled and capped outputs, and experts.
_TYPICAL = ("gpt2", "llama", "gpt_neox", "gemma2", "granite", "mixtral")
EVERY_FAMILY = [
    pytest.param(name, marks=() if name in _TYPICAL else pytest.mark.thorough) for name in FAMILIES
]
