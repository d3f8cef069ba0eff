"""Other people's models, for the benchmarks."""

import torch
from transformers import AlbertConfig, AlbertForMaskedLM, MixtralConfig, MixtralForCausalLM

SMOL = "HuggingFaceTB/SmolLM2-360M"


def small_mixture():
    """A random Mixtral with GPT-2's vocabulary: 8 layers of width 512, and 2 of 8 experts."""
    torch.manual_seed(0)
    config = MixtralConfig(
        vocab_size=50257,
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=8,
        num_local_experts=8,
        initializer_range=0.05,
    )
    return MixtralForCausalLM(config).eval()


def small_loop():
    """A random ALBERT, whose one layer of width 512 runs 12 times."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    return AlbertForMaskedLM(AlbertConfig(initializer_range=0.05, **sizes)).eval()
