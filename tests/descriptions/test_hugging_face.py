"""Plain Hugging Face models, and the faults that odd families once showed on bridges."""

import pickle

import nnsight
import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM

import lmc_interp as li
from lmc_interp import ALL, Fact, Site, patch
from lmc_interp.descriptions import calling
from lmc_interp.descriptions.views import view_of
from lmc_interp.engine import call_pass
from lmc_interp.engine.shortcuts import shortcuts_of
from tests.families import SIZES, tiny_bridge, tiny_model, tiny_tokenizer
from tests.helpers import close, differ, weights_hash

pytestmark = pytest.mark.usefixtures("always_resuming")

PROMPTS, DONORS = ["w5 w9 w12 w7", "w8 w21"], ["w5 w9 w40 w7", "w13 w21"]
FACT = Fact("w9", "w5 {} w12", "w20")
TOKENS = torch.tensor([[5, 9, 12, 7]])


@pytest.fixture
def llama():
    return li.wrap(tiny_model("llama"), tiny_tokenizer())


def logits_of(model, tokens=TOKENS):
    with torch.no_grad():
        output = model(tokens)
    return getattr(output, "logits", output)[:, -1]


def edit_of(model, to="w41"):
    return li.edit_row(model, FACT, to=to, key_at=Site("mlp", layer=1), strength=4.0)


def test_a_folder_loads_and_the_model_still_saves(llama, tmp_path):
    llama.model.save_pretrained(tmp_path / "a")
    llama.tokenizer.save_pretrained(tmp_path / "a")
    loaded = li.load(tmp_path / "a")
    li.causal_trace(loaded, PROMPTS[0], subject="w9")
    li.bake(loaded, edit := edit_of(loaded)).model.save_pretrained(tmp_path / "edited")
    loaded.model.save_pretrained(tmp_path / "b")
    assert pickle.dumps(loaded.model)
    files = [(tmp_path / name / "model.safetensors").read_bytes() for name in "ab"]
    assert files[0] == files[1]
    edited = AutoModelForCausalLM.from_pretrained(tmp_path / "edited")
    close(logits_of(edited), li.run(loaded, TOKENS, edit).answer_logits, atol=1e-5)
    differ(logits_of(edited), logits_of(loaded))


def test_a_bare_model_finds_its_tokenizer_or_says_that_it_has_none(llama, tmp_path):
    llama.model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no tokenizer"):
        li.run(AutoModelForCausalLM.from_pretrained(tmp_path), PROMPTS)
    llama.tokenizer.save_pretrained(tmp_path)
    bare = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert li.run(bare, PROMPTS).names == li.run(llama, PROMPTS).names


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_what_a_mask_says(llama, side):
    batch = llama.tokenizer(PROMPTS, padding=True, padding_side=side, return_tensors="pt")
    close(li.run(llama, batch).answer_logits, li.run(llama, PROMPTS).answer_logits)
    close(li.run(llama, batch.input_ids).answer_logits, logits_of(llama, batch.input_ids), 1e-5)


def test_every_primitive_equals_that_on_the_bridge(llama):
    def results(model):
        pairs = li.Pairs(
            *(
                li.queries(model, llama.tokenizer(side, padding=True, return_tensors="pt"))
                for side in (PROMPTS, DONORS)
            )
        )
        first, gap = pairs.recipient[:1], li.logit_diff(7, 9)
        site = Site("resid", layer=1, pos=-1)
        holdans = patch(site, pairs.donor, hold=li.answer_directions(model, pairs))
        return [
            li.interchange(model, pairs).values,
            li.logit_lens(model, first).values,
            li.causal_trace(
                model, first, "mlp", corrupt=patch(Site("embed", pos=1), li.noise(1))
            ).values,
            li.sweep(
                model,
                pairs.recipient,
                patch("pattern", pairs.donor),
                over={"layer": ALL, "head": ALL},
                metric=gap,
            ).values,
            li.run(model, pairs.recipient, holdans, li.lesion("mlp", fraction=0.3)).answer_logits,
            li.run(model, pairs.recipient, patch(site, li.mean(pairs.donor))).answer_logits,
        ]

    for ours, bridges in zip(results(llama), results(tiny_bridge("llama")), strict=True):
        close(ours, bridges, atol=1e-4)


def test_the_editors_and_propagation(llama, tmp_path):
    texts = [" ".join(f"w{4 + (7 * i + j * j) % 60}" for j in range(20)) for i in range(8)]
    for edit in (
        li.edit_row(llama, FACT, to="w41"),
        li.edit_whitened(llama, FACT, to="w41", preserve=texts),
        li.edit_rome(
            llama, FACT, to="w41", corpus=texts, cache=tmp_path, key_at=Site("mlp", layer=2, pos=-1)
        ),
    ):
        assert li.run(llama, FACT.query, edit).names == ["w41"] != li.run(llama, FACT.query).names
        probes = li.TextProbes(paraphrases=["w6 {} w12"])
        assert li.propagation(llama, edit, probes=probes, only_correct=False).direct == li.Rate(
            1, 1
        )
    assert all(parameter.grad is None for parameter in llama.model.parameters())


def test_applied_acts_on_generate_and_on_the_base_model(llama):
    edit, options = edit_of(llama), {"max_new_tokens": 4, "do_sample": False}
    batch = llama.tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    changes = edit, li.lesion("attention", fraction=0.3)
    baked = li.bake(llama, *changes).model
    with li.applied(llama, *changes):
        generated = llama.model.generate(**batch, **options)
        close(llama.model.model(TOKENS)[0], baked.model(TOKENS)[0], atol=1e-5)
    assert generated.equal(baked.generate(**batch, **options))
    assert not generated.equal(llama.model.generate(**batch, **options))
    with li.applied(llama, edit.at(pos=1)), pytest.raises(ValueError, match="use_cache=False"):
        llama.model.generate(**batch, **options)


def test_an_nnsight_model_is_its_module(llama):
    changes = li.lesion("mlp", fraction=0.5), li.ablate(Site("head", layer=1, head=2))
    expected = li.run(llama, TOKENS, *changes).answer_logits
    traced = nnsight.NNsight(llama.model)
    close(li.run(traced, TOKENS, *changes).answer_logits, expected)
    assert not view_of(traced).is_observed
    with traced.edit(inplace=True):
        traced.model.layers[0].mlp.output[:] = 0
    with pytest.raises(ValueError, match="has edits"):
        li.run(traced, TOKENS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_no_type_or_mode_fails_a_check(dtype, mode):
    model = li.wrap(tiny_model("gpt2"), tiny_tokenizer())
    model.model.to(dtype).train()
    with mode():
        view = view_of(model)
        assert (view.description.refused, shortcuts_of(view).resumes) == ({}, True)
    first, again = (li.run(model, PROMPTS, edit_of(model)).answer_logits for _ in range(2))
    assert (first.dtype, first.equal(again), model.model.training) == (dtype, True, True)


@pytest.mark.parametrize("make", [tiny_model, tiny_bridge])
def test_a_trace_scales_its_noise_to_what_enters_the_residual(make):
    model, site = make("gemma"), Site("embed", pos=0)
    everything = li.run(model, torch.arange(3, 64)[:, None], record=site)[site]
    trace = li.causal_trace(
        li.wrap(model, tiny_tokenizer()) if make is tiny_model else model,
        li.queries(model, TOKENS),
        subject="w5",
        metric=li.logit_diff(7, 9),
    )
    logits = li.run(model, TOKENS, patch(site, li.noise(3 * float(everything.std())))).answer_logits
    close(trace["corrupted"].values, logits[:, 7] - logits[:, 9], atol=0.02)
    differ(trace["corrupted"].values, trace["clean"].values, by=0.2)


@pytest.mark.parametrize(
    "make", [lambda name: li.wrap(tiny_model(name), tiny_tokenizer()), tiny_bridge]
)
def test_an_edit_is_baked_once(make):
    model = make("llama")
    baked = li.bake(model, edit := edit_of(model))
    for again in (lambda: li.bake(baked, edit), lambda: li.run(baked, TOKENS, edit)):
        with pytest.raises(ValueError, match="already holds an edit"):
            again()


def test_a_copy_runs_its_own_weights_behind_a_closure():
    model = tiny_model("llama")
    mlp, before = model.model.layers[1].mlp, weights_hash(model)
    own_forward = mlp.forward
    mlp.forward = lambda x: own_forward(x)
    expected = li.run(model, TOKENS, li.ablate("mlp")).answer_logits
    close(li.run(model, TOKENS, li.lesion("mlp")).answer_logits, expected, atol=1e-5)
    close(logits_of(li.bake(model, li.lesion("mlp"))), expected, atol=1e-5)
    assert weights_hash(model) == before


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_edits_in_compatibility_mode(name):
    bridge = tiny_bridge(name)
    li.run(bridge, TOKENS)
    bridge.enable_compatibility_mode(disable_warnings=True)
    edited = li.run(bridge, TOKENS, edit := edit_of(bridge)).answer_logits
    differ(edited, logits_of(bridge))
    close(logits_of(li.bake(bridge, edit)), edited, atol=1e-4)
    for group, site in (("mlp", "mlp"), ("attention", "attn")):
        close(
            *(li.run(bridge, TOKENS, c).answer_logits for c in (li.lesion(group), li.ablate(site))),
            1e-4,
        )
    bridge.blocks[1].mlp.W_out.data += edit.terms.keys.T @ edit.terms.values
    close(logits_of(bridge), edited, atol=1e-4)


@pytest.mark.parametrize(("name", "component"), [("olmo2", "resid_mid"), ("granite", "mlp")])
def test_a_bridges_sweep_over_positions_equals_its_hooks(name, component):
    bridge, hook = tiny_bridge(name), li.sites.COMPONENTS[component]
    over, metric = {"layer": ALL, "pos": ALL}, li.logit_diff(7, 9)
    grid = li.sweep(bridge, TOKENS, li.ablate(component), over=over, metric=metric)

    def silence(x, hook):
        x[:, 2] = 0
        return x

    with bridge.hooks([(f"blocks.1.{hook}", silence)]):
        [logits] = logits_of(bridge)
    close(grid.sel(layer=1, pos=2).item(), logits[7] - logits[9], atol=1e-4)


class Int8(nn.Module):
    """A projection as quantizers leave it."""

    def __init__(self, linear):
        super().__init__()
        self.out_features, self.scale = (
            linear.out_features,
            float(linear.weight.data.abs().max()) / 127,
        )
        self.weight = nn.Parameter((linear.weight / self.scale).to(torch.int8), requires_grad=False)

    def forward(self, x):
        return x @ self.weight.T.to(x) * self.scale


def test_quantized_weights_are_patched_but_not_changed(llama):
    li.run(llama, TOKENS)
    for layer in llama.model.model.layers:
        layer.mlp.down_proj = Int8(layer.mlp.down_proj)
    silenced = [li.run(llama, TOKENS, li.ablate(site)).answer_logits for site in ("neuron", "mlp")]
    close(*silenced, atol=1e-5)
    for call in (lambda: li.run(llama, TOKENS, li.lesion("mlp")), lambda: edit_of(llama)):
        with pytest.raises(NotImplementedError, match="these are quantized"):
            call()


def test_a_wrong_map_is_caught():
    model = tiny_model("llama")
    layer = type(model.model.layers[0])

    class Halving(layer):
        """It adds half of the MLP's output, and hands its second norm a copy of the residual."""

        def forward(self, hidden_states, **options):
            resid = (
                hidden_states + self.self_attn(self.input_layernorm(hidden_states), **options)[0]
            )
            return resid + self.mlp(self.post_attention_layernorm(resid.clone())) / 2

    for each in model.model.layers:
        each.__class__ = Halving
    with pytest.raises(ValueError, match="is not what this model adds"):
        li.run(model, TOKENS, li.ablate("mlp"))
    with pytest.raises(ValueError, match="is not the residual between"):
        li.run(model, TOKENS, li.ablate("resid_mid"))
    differ(li.run(model, TOKENS, li.ablate("attn")).answer_logits, logits_of(model))


def test_layers_that_pass_on_more_than_the_residual_are_not_skipped():
    model, kept = tiny_model("llama"), {}

    class Remembering(type(model.model.layers[0])):
        def forward(self, hidden_states, **options):
            if self.self_attn.layer_idx == 0:
                kept["first"] = hidden_states
            return super().forward(hidden_states + kept["first"], **options)

    for layer in model.model.layers:
        layer.__class__ = Remembering
    both = torch.cat([TOKENS, TOKENS.flip(1)])
    grid = li.sweep(
        model, both, li.ablate(Site("mlp", pos=2)), over={"layer": ALL}, metric=li.logit_diff(7, 9)
    )
    assert not shortcuts_of(view_of(model)).resumes
    with li.applied(model, li.ablate(Site("mlp", layer=1, pos=2))):
        logits = logits_of(model, both)
    close(grid.sel(layer=1).values, logits[:, 7] - logits[:, 9], atol=1e-5)


def test_what_is_no_causal_model_is_refused(tmp_path):
    bert = AutoConfig.for_model("bert", intermediate_size=8, **SIZES)
    with pytest.raises(ValueError, match="is not causal"):
        li.wrap(AutoModelForMaskedLM.from_config(bert))
    headless = AutoModel.from_config(tiny_model("llama").config)
    with pytest.raises(ValueError, match="AutoModelForCausalLM"):
        li.run(headless, TOKENS)
    headless.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks 1 weights.*lm_head"):
        li.load(tmp_path)
    with pytest.raises(TypeError, match="name its layer with `looped`"):
        li.wrap(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="has no `seed`"):
        li.load(tmp_path, seed=1)


def test_no_pickle_is_read(tmp_path):
    (model := tiny_model("llama")).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="safetensors"):
        li.load(tmp_path)


def test_a_resumed_sweep_has_one_baseline_and_keeps_its_calls_in_the_budget(monkeypatch):
    model, calls = tiny_model("llama"), []
    both, site = torch.cat([TOKENS, TOKENS.flip(1)]), Site("neuron", layer=1)
    swap, gap = li.patch(site, both.flip(0)), li.logit_diff(7, 9)
    whole = li.sweep(model, both, swap, over={"neuron": ALL}, metric=gap)
    monkeypatch.setattr(
        call_pass, "call", lambda *given: calls.append(len(given[2])) or calling.call(*given)
    )
    with li.memory_budget(0.5):
        close(
            li.sweep(model, both, swap, over={"neuron": ALL}, metric=gap).values, whole.values, 1e-5
        )
    donors, baseline, *reruns = calls
    assert (donors, baseline, sum(reruns)) == (2, 2, 2 * 48)
    assert 2 < max(reruns) < 48


def test_a_head_that_mixes_its_logits_is_not_narrowed():
    model = tiny_model("llama")

    class Sharpening(type(model)):
        def forward(self, input_ids, attention_mask=None):
            logits = super().forward(input_ids, attention_mask).logits
            return logits * logits.amax(dim=-1, keepdim=True) * logits.shape[-1]

    model.__class__ = Sharpening
    with torch.no_grad():
        logits = model(TOKENS)[:, -1]
    close(li.score(model, TOKENS, metric=li.logit_diff(7, 9)), logits[:, 7] - logits[:, 9], 1e-2)
    assert not shortcuts_of(view_of(model)).narrows_head
