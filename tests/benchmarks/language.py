"""A patching grid on GPT-2, plain and as a bridge, beside TransformerLens and nnsight."""

from functools import partial
from itertools import product

import nnsight
import torch
from transformer_lens import patching as lens
from transformer_lens.model_bridge import TransformerBridge

import lmc_interp as li
from tests.benchmarks.timing import agree, compare

PROMPT = "After {} and {} went to the store, {} gave a bottle of milk to"
NAMES = [("John", "Mary"), ("Mary", "John"), ("Tom", "James"), ("James", "Tom")]


def patching(size):
    if not size.is_trained:  # GPT-2 has one size.
        return
    model = TransformerBridge.boot_transformers("openai-community/gpt2", device=size.model.device)
    clean, corrupt = ([PROMPT.format(*pair, pair[i]) for pair in NAMES] for i in (1, 0))
    answers = model.to_tokens([f" {a} {b}" for a, b in NAMES], prepend_bos=False)

    plain = li.load("openai-community/gpt2", device=size.model.device)
    donors, tokens = model.to_tokens(clean), model.to_tokens(corrupt)  # With a BOS, for every side.

    def ours(model, queries, donors):
        swap, metric = li.patch("resid_pre", donors), li.logit_diff(*answers.T)
        over = {"layer": li.ALL, "pos": li.ALL}
        return li.sweep(model, queries, swap, over=over, metric=metric).mean("query").data

    def gap(logits):
        return -logits[:, -1].gather(1, answers).diff().mean()

    @torch.no_grad()
    def theirs():
        _, cache = model.run_with_cache(clean, names_filter=lambda name: "resid_pre" in name)
        return lens.get_act_patch_resid_pre(model, tokens, cache, gap)

    traced = nnsight.NNsight(li.load("openai-community/gpt2", device=size.model.device).model)

    @torch.no_grad()
    def in_nnsight():
        donated, gaps = [], []
        with traced.trace(donors, logits_to_keep=1):
            for layer in traced.transformer.h:
                donated.append(layer.input)
        for (depth, layer), pos in product(enumerate(traced.transformer.h), range(tokens.shape[1])):
            with traced.trace(tokens, logits_to_keep=1):
                layer.input[:, pos] = donated[depth][:, pos]
                gaps.append(gap(traced.output.logits))
        return torch.stack(gaps).view(len(donated), -1)

    sides = {
        "lmc_interp, Hugging Face": partial(ours, plain, tokens, donors),
        "lmc_interp, bridge": partial(ours, model, corrupt, clean),
        "TransformerLens": theirs,
        "nnsight": in_nnsight,
    }
    yield from compare("layer x pos", sides, min(size.repeats, 2), agree(2e-3))
