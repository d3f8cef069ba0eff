"""Looped architectures from transformers, and one in plain PyTorch."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, BertTokenizer

import lmc_interp as li
from lmc_interp import ALL, Site, patch
from tests.families import tiny_tokenizer
from tests.helpers import close, differ

pytestmark = pytest.mark.usefixtures("always_resuming")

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


BERT_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]


def test_ragged_prompts_are_read_at_their_mask():
    tokenizer = BertTokenizer({word: n for n, word in enumerate(BERT_WORDS)})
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
    with pytest.raises(ValueError, match="has no memory"):
        li.run(wrapped, TOKENS, li.memory_off())
    model.config.num_hidden_layers = 5
    with pytest.raises(ValueError, match="ran 5 times, and 4"):
        li.run(wrapped, TOKENS)
    assert li.looped(model, LAYER).n_steps == 5


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.norm = nn.MultiheadAttention(16, 2, batch_first=True), nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16))

    def forward(self, x):
        x = x + self.attn(x, x, x, attn_mask=torch.ones(x.shape[1], x.shape[1]).triu(1).bool())[0]
        return x + self.mlp(self.norm(x))


class Recurrent(nn.Module):
    """A core of two layers that is given the input at every step, and then a coda."""

    def __init__(self):
        super().__init__()
        self.embed, self.core = nn.Embedding(64, 16), nn.Sequential(Layer(), Layer())
        self.coda, self.head = Layer(), nn.Linear(16, 64)

    def forward(self, tokens):
        x = embedded = self.embed(tokens)
        for _ in range(3):
            x = self.core(x + embedded)
        return self.head(self.coda(x))


# Each model's repeating module, and its MLPs' projections.
EDITED = {
    "albert": (LAYER, [f"{LAYER}.albert_layers.0.{name}" for name in ("ffn", "ffn_output")]),
    "recurrent": ("core", [f"core.{layer}.mlp.{n}" for layer in (0, 1) for n in (0, 2)]),
}


@pytest.fixture(params=EDITED)
def editable(request):
    """A model, the same from `looped`, and its MLPs' projections, that of layer 3's values last."""
    torch.manual_seed(0)
    model = albert(vocab_size=64) if request.param == "albert" else Recurrent()
    name, projections = EDITED[request.param]
    return model, li.looped(model, name, tokenizer=tiny_tokenizer()), projections


def own_logits(model, tokens):
    with torch.no_grad():
        output = model(tokens)
    return getattr(output, "logits", output)


def test_a_lesion_zeroes_the_weights_of_every_call(editable):
    model, wrapped, projections = editable
    lesioned = copy.deepcopy(model)
    for path in projections:
        for parameter in lesioned.get_submodule(path).parameters():
            parameter.data.zero_()
    expected = own_logits(lesioned, TOKENS)[:, -1]
    close(li.run(wrapped, TOKENS, li.lesion("mlp")).answer_logits, expected, atol=1e-5)
    with li.applied(wrapped, li.lesion("mlp")):
        close(own_logits(model, TOKENS)[:, -1], expected, atol=1e-5)
    differ(expected, own_logits(model, TOKENS)[:, -1])


def test_the_lens_reads_each_step_through_what_follows_the_loop(editable):
    model, wrapped, _ = editable
    grid = li.logit_lens(wrapped, TOKENS, metric=li.logit_diff(3, 4))
    for step in range(wrapped.n_steps):
        resid = li.run(wrapped, TOKENS, record=Site("resid", step=step))[Site("resid", step=step)]
        with model.get_submodule(wrapped.repeating).register_forward_hook(lambda *_, x=resid: x):
            logits = own_logits(model, TOKENS)
        last_layer = grid.where(grid["step"] == step, drop=True)[-1]
        close(last_layer.values.T, logits[..., 3] - logits[..., 4], atol=1e-4)


def test_an_edit_acts_at_every_call_or_at_one(editable):
    model, wrapped, projections = editable
    fact = li.Fact("w9", "w5 {} w12", "w20")
    site = Site("neuron", layer=3, pos=-1)
    hidden = li.run(wrapped, fact.query, record=site)[site][0]
    assert li.locate(wrapped, fact, at=Site("mlp", layer=3)).rows[0] == hidden.abs().argmax()
    runner_up = f"w{li.run(wrapped, fact.query).answer_logits[0].topk(2).indices[1]}"
    assert li.run(wrapped, fact.query, li.edit_row(wrapped, fact, runner_up)).names == [runner_up]
    edit = li.edit_row(wrapped, fact, to="w41", key_at=Site("mlp", layer=3), strength=3.0)
    edited, delta = copy.deepcopy(model), edit.terms.keys.T @ edit.terms.values
    edited.get_submodule(projections[-1]).weight.data += delta.T
    expected = own_logits(edited, TOKENS)[:, -1]
    close(li.run(wrapped, TOKENS, edit).answer_logits, expected, atol=1e-4)
    close(li.run(li.bake(wrapped, edit), TOKENS).answer_logits, expected, atol=1e-4)

    calls, wanted = [], 3 if wrapped.repeating == LAYER else 1

    def at_one_call(module, inputs, output):
        calls.append(None)
        return output + inputs[0] @ delta * (len(calls) == wanted + 1)

    with model.get_submodule(projections[-1]).register_forward_hook(at_one_call):
        once = own_logits(model, TOKENS)[:, -1]
    close(li.run(wrapped, TOKENS, edit.at(layer=3)).answer_logits, once, atol=1e-4)
    differ(once, expected)


def test_a_sweep_within_a_step_equals_plain_calls():
    torch.manual_seed(0)
    model = li.looped(Recurrent(), "core")
    ragged = li.queries(model, TOKENS[0]) + li.queries(model, TOKENS[1, :3])
    silence, metric = li.ablate("mlp"), li.logit_diff(3, 4)
    grid = li.sweep(model, ragged, silence, over={"layer": ALL, "pos": [0, -2]}, metric=metric)
    assert grid.sizes["layer"] == 6
    for layer in range(6):
        calls = []

        def hook(module, inputs, output, layer=layer, calls=calls):
            calls.append(None)
            if len(calls) == layer // 2 + 1:
                output[:, -2] = 0

        with model.model.core[layer % 2].mlp.register_forward_hook(hook):
            logits = own_logits(model, TOKENS[1:, :3])[0, -1]
        close(grid.sel(layer=layer, pos=-2)[1].item(), logits[3] - logits[4], atol=1e-5)


def test_a_state_beside_the_residual_leaves_no_lens():
    sizes = {"head_dim": 8, "num_hidden_layers": 1, "H_cycles": 2, "L_cycles": 3}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("hrm_text", **SMALL, **sizes))
    with pytest.raises(NotImplementedError, match="depend on more than the residual"):
        li.logit_lens(li.looped(model, "model.L_module"), TOKENS)
