"""Looped architectures from transformers, through nnsight."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import lmc_interp as li
from lmc_interp import ALL, Site, patch
from tests.helpers import close, differ

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
LAYER = "albert.encoder.albert_layer_groups.0"
TOKENS = torch.tensor([[5, 6, 7, 8], [9, 6, 3, 2]])
DONORS = torch.tensor([[5, 11, 7, 8], [4, 6, 3, 12]])


def albert(**changes):
    config = AutoConfig.for_model(
        "albert", embedding_size=8, num_hidden_layers=4, **SMALL | changes
    )
    return AutoModelForMaskedLM.from_config(config).eval()


@pytest.fixture(params=["albert", "hrm_text"])
def parts(request):
    """A model, the name of its repeating module, and how often that runs."""
    torch.manual_seed(0)
    if request.param == "albert":
        return albert(), LAYER, 4
    sizes = {"head_dim": 8, "num_hidden_layers": 1, "H_cycles": 2, "L_cycles": 3}
    config = AutoConfig.for_model("hrm_text", **SMALL, **sizes)
    return AutoModelForCausalLM.from_config(config).eval(), "model.L_module", 6


def by_hand(model, name, tokens, change=lambda step, output: output):
    """The last logits and each call's output, under a plain torch hook."""
    outputs = []

    def hook(module, inputs, output):
        outputs.append(change(len(outputs), output.clone()))
        return outputs[-1]

    with model.get_submodule(name).register_forward_hook(hook), torch.no_grad():
        return model(tokens).logits[:, -1], torch.stack(outputs, dim=1)


def test_each_step_is_recorded(parts):
    model, name, n_steps = parts
    logits, outputs = by_hand(model, name, TOKENS)
    result = li.run(li.looped(model, name), TOKENS, record="resid")
    assert result["resid"].shape == (2, n_steps, 4, 16)
    close(result["resid"], outputs, atol=1e-5)
    close(result.answer_logits, logits, atol=1e-5)


def test_a_sweep_equals_plain_hooks(parts):
    model, name, n_steps = parts
    _, donated = by_hand(model, name, DONORS)
    over, metric = {"step": ALL, "pos": ALL}, li.logit_diff(3, 4)
    grid = li.sweep(
        li.looped(model, name), TOKENS, patch("resid", DONORS), over=over, metric=metric
    )
    for step in range(n_steps):
        for pos in range(4):

            def swap(call, output, step=step, pos=pos):
                if call == step:
                    output[:, pos] = donated[:, step, pos]
                return output

            logits, _ = by_hand(model, name, TOKENS, swap)
            close(grid.sel(step=step, pos=pos).values, logits[:, 3] - logits[:, 4], atol=1e-4)
    differ(grid.max("step").values, grid.min("step").values)


def test_a_patch_of_one_steps_input_leaves_earlier_steps(parts):
    model = li.looped(*parts[:2])
    plain = li.run(model, TOKENS, record="resid")["resid"]
    changed = li.run(model, TOKENS, li.ablate(Site("resid_pre", step=2)), record="resid")["resid"]
    assert changed[:, :2].equal(plain[:, :2])
    differ(changed[:, 2], plain[:, 2])


@pytest.mark.download
def test_ragged_prompts_are_read_at_their_mask():
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    model, prompts = albert(vocab_size=len(tokenizer)), ["a [MASK] b c d", "[MASK] e"]
    logits = li.run(li.looped(model, LAYER, tokenizer=tokenizer), prompts).answer_logits
    for prompt, at, actual in zip(prompts, (2, 1), logits, strict=True):
        expected = model(tokenizer(prompt, return_tensors="pt").input_ids).logits[0, at]
        close(actual, expected.detach(), atol=1e-4)


def test_an_error_in_a_function_comes_through_and_leaves_the_model(parts):
    model = li.looped(*parts[:2])
    before = li.run(model, TOKENS).answer_logits
    with pytest.raises(ZeroDivisionError):
        li.run(model, TOKENS, li.intervene(Site("resid", step=1), lambda _: 1 / 0))
    assert li.run(model, TOKENS).answer_logits.equal(before)


def test_what_it_cannot_do_says_so():
    model = albert()
    with pytest.raises(ValueError, match=f"Did you mean '{LAYER}'"):
        li.looped(model, LAYER.replace("groups", "group"))
    with pytest.raises(ValueError, match="never calls"):
        li.looped(model, LAYER.removesuffix(".0"))
    wrapped = li.looped(model, LAYER)
    with pytest.raises(ValueError, match="Choose from: resid, resid_pre"):
        li.run(wrapped, TOKENS, li.ablate("mlp"))
    with pytest.raises(NotImplementedError, match="Lesions and edits cannot be used"):
        li.run(wrapped, TOKENS, li.lesion("mlp"))
    with pytest.raises(NotImplementedError, match="logit lens cannot be used"):
        li.logit_lens(wrapped, TOKENS)
    model.config.num_hidden_layers = 5
    with pytest.raises(ValueError, match="ran 5 times, and 4"):
        li.run(wrapped, TOKENS)
