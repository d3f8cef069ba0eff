"""A patching grid on GPT-2, beside TransformerLens on the same bridge."""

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

    def ours():
        swap, metric = li.patch("resid_pre", clean), li.logit_diff(*answers.T)
        over = {"layer": li.ALL, "pos": li.ALL}
        return li.sweep(model, corrupt, swap, over=over, metric=metric).mean("query").data

    @torch.no_grad()
    def theirs():
        _, cache = model.run_with_cache(clean, names_filter=lambda name: "resid_pre" in name)

        def gap(logits):
            return -logits[:, -1].gather(1, answers).diff().mean()

        return lens.get_act_patch_resid_pre(model, model.to_tokens(corrupt), cache, gap)

    sides = {"lmc_interp": ours, "TransformerLens": theirs}
    yield from compare("layer x pos", sides, min(size.repeats, 2), agree(2e-3))
