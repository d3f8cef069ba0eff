"""The primitives on tiny TransformerBridges, booted from a folder as a user's would be."""

from functools import cache

import pytest
import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

import lmc_interp as li
from lmc_interp import ALL, Fact, Site, patch
from lmc_interp.descriptions.views import view_of
from tests.byte_tokenizer import byte_tokenizer
from tests.families import tiny_model
from tests.helpers import close, differ, weights_hash

pytestmark = pytest.mark.usefixtures("always_resuming")

PROMPTS = ["The cat sat on the", "Dogs run", "It is a very long way to"]
DONORS = ["The cat ran to the", "Dogs sit", "It was a very long way to"]
TOWER = Fact("The Eiffel Tower", "{} is located in the city of", "Paris")
TOKENIZER_TEXT = "\n".join([*PROMPTS, *DONORS, TOWER.query, " Paris Rome Italy Spain a"])


def booted(family, folder):
    tokenizer = byte_tokenizer(TOKENIZER_TEXT + f" {family}")
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    tiny_model(family, vocab_size=len(tokenizer), **ids).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return TransformerBridge.boot_transformers(str(folder), device="cpu")


@pytest.fixture(scope="module")
def bridge_of(tmp_path_factory):
    return cache(lambda family: booted(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(params=["gpt2", pytest.param("llama", marks=pytest.mark.thorough)])
def tiny(request, bridge_of):
    return bridge_of(request.param)


def answer(model, prompt, hooks=()):
    with torch.no_grad():
        return model.run_with_hooks(prompt, fwd_hooks=list(hooks))[0, -1]


@pytest.mark.parametrize(
    ("component", "axis", "theirs"),
    [
        ("resid_pre", "pos", patching.get_act_patch_resid_pre),
        ("resid_mid", "pos", patching.get_act_patch_resid_mid),
        ("attn", "pos", patching.get_act_patch_attn_out),
        ("mlp", "pos", patching.get_act_patch_mlp_out),
        ("head", "head", patching.get_act_patch_attn_head_out_all_pos),
        ("pattern", "head", patching.get_act_patch_attn_head_pattern_all_pos),
    ],
)
def test_grids_equal_transformer_lens_patching(tiny, component, axis, theirs):
    with torch.no_grad():
        _, cache = tiny.run_with_cache(DONORS[0])
        expected = theirs(
            tiny, tiny.to_tokens(PROMPTS[0]), cache, lambda x: x[0, -1, 7] - x[0, -1, 9]
        )
    for source in (DONORS[0], cache):
        over = {"layer": ALL, axis: ALL}
        grid = li.sweep(
            tiny, PROMPTS[0], patch(component, source), over=over, metric=li.logit_diff(7, 9)
        )
        close(grid.values[..., 0], expected, atol=1e-4)
    differ(expected.max(), expected.min())


@pytest.mark.parametrize("component", ["resid", "neuron", "k"])
def test_a_sweep_of_ragged_prompts_equals_each_cell_and_prompt_alone(tiny, component):
    swap, fixed = patch(component, DONORS), li.ablate(Site("attn", layer=1, pos=-2))
    over, metric = {"layer": ALL, "pos": [1, -1]}, li.logit_diff(7, 9)
    for others in ((), (fixed,)):
        grid = li.sweep(tiny, PROMPTS, swap, *others, over=over, metric=metric)
        for layer in range(3):
            for row, (prompt, donor) in enumerate(zip(PROMPTS, DONORS, strict=True)):
                alone = patch(Site(component, layer=layer, pos=-1), donor)
                logits = li.run(tiny, prompt, *others, alone).answer_logits[0]
                close(grid.sel(layer=layer, pos=-1)[row].item(), logits[7] - logits[9], atol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_tokens_are_their_prompts(tiny, side):
    tokens = tiny.to_tokens(PROMPTS, padding_side=side)
    mask = li.queries(tiny, PROMPTS).is_token
    queries = li.queries(tiny, tokens, mask=mask if side == "left" else mask.flip(1))
    close(
        li.run(tiny, queries).answer_logits, torch.stack([answer(tiny, p) for p in PROMPTS]), 1e-4
    )


def test_applied_acts_on_padded_calls_and_on_generation(tiny):
    silence = li.ablate(Site("mlp", layer=1, pos=-1))
    expected, lengths = (
        li.run(tiny, PROMPTS, silence).answer_logits,
        li.queries(tiny, PROMPTS).lengths,
    )
    with li.applied(tiny, silence), torch.no_grad():
        close(tiny(PROMPTS)[range(3), lengths - 1], expected, atol=1e-4)
        with pytest.raises(ValueError, match="use_past_kv_cache=False"):
            tiny.generate(PROMPTS[0], max_new_tokens=2, verbose=False)
    everywhere, options = (
        li.ablate("mlp"),
        {"max_new_tokens": 2, "do_sample": False, "verbose": False},
    )
    with li.applied(tiny, everywhere):
        cached = tiny.generate(PROMPTS[0], **options)
        assert cached == tiny.generate(PROMPTS[0], use_past_kv_cache=False, **options)
    assert cached != tiny.generate(PROMPTS[0], **options)


def test_holdans_keeps_the_answer_subspace(tiny):
    pairs = li.Pairs(li.queries(tiny, PROMPTS), li.queries(tiny, DONORS))
    site, directions = Site("resid", layer=1, pos=-1), li.answer_directions(tiny, pairs)
    own = li.run(tiny, PROMPTS, record=site)[site]
    held = li.run(tiny, PROMPTS, patch(site, DONORS, hold=directions), record=site)[site]
    close(directions @ held[..., None], directions @ own[..., None], atol=1e-4)
    differ(held, own)
    assert li.interchange(tiny, pairs).sel(metric="flipped", mode="FULL", step=2).all()


def test_a_lesion_equals_zeroed_outputs_and_leaves_the_weights(tiny):
    before = weights_hash(tiny)
    for group, component in (("mlp", "mlp"), ("attention", "attn")):
        lesioned = li.run(tiny, PROMPTS, li.lesion(group)).answer_logits
        close(lesioned, li.run(tiny, PROMPTS, li.ablate(component)).answer_logits, atol=1e-4)
    assert weights_hash(tiny) == before


def test_an_edit_equals_its_baked_copy(tiny):
    edit = li.edit_row(tiny, TOWER, to="Rome", key_at=Site("mlp", layer=1), strength=5.0)
    before, half = weights_hash(tiny), li.lesion("attention", fraction=0.5)
    edited = li.run(tiny, TOWER.query, edit, half).answer_logits
    close(answer(li.bake(tiny, edit, half), TOWER.query), edited[0], atol=1e-4)
    differ(edited, li.run(tiny, TOWER.query, half).answer_logits)
    assert weights_hash(tiny) == before


@pytest.mark.parametrize("family", ["opt", "gpt_neox"])
def test_a_block_without_an_mlp_module_and_a_parallel_one(bridge_of, family):
    model = bridge_of(family)
    edit = li.edit_row(model, TOWER, to="Rome", strength=5.0)
    for change, same in ((li.lesion("mlp"), li.ablate("mlp")), (edit, edit)):
        expected = li.run(model, PROMPTS, same).answer_logits
        close(li.run(li.bake(model, change), PROMPTS).answer_logits, expected, atol=1e-4)
        differ(expected, li.run(model, PROMPTS).answer_logits)
    swap, metric = patch(Site("attn", layer=0, pos=-2), DONORS), li.logit_diff(7, 9)
    logits = li.run(model, PROMPTS, swap).answer_logits
    grid = li.sweep(model, PROMPTS, swap, over={"layer": ALL}, metric=metric)
    close(grid.values[0], logits[:, 7] - logits[:, 9], atol=1e-4)


def test_the_lens_ends_at_the_models_own_answer(tiny):
    lens = li.logit_lens(tiny, PROMPTS[0])
    close(lens.values[-1, -1, 0], answer(tiny, PROMPTS[0]).softmax(0).max(), atol=1e-5)


def test_causal_tracing_corrupts_the_subject_alone(tiny):
    trace = li.causal_trace(tiny, TOWER.query, subject="Eiffel Tower")
    close(trace.values[-1, -1], trace["clean"].values, atol=1e-6)
    close(trace.values[:, 1, 0], trace["corrupted"].values.repeat(3), atol=1e-6)
    differ(trace["clean"].values / trace["corrupted"].values, 1, by=0.05)


def test_the_users_hooks_see_whole_batches_and_stay(tiny):
    shapes = []
    with tiny.hooks(
        [("blocks.0.hook_mlp_out", lambda x, hook: shapes.append(x.shape[:2]) or x * 0)]
    ):
        grid = li.sweep(
            tiny, PROMPTS, li.ablate("attn"), over={"layer": [1, 2]}, metric=li.logit_diff(7, 9)
        )
        assert view_of(tiny).is_observed
    assert shapes == [li.queries(tiny, PROMPTS).tokens.shape] * 2
    both = li.run(tiny, PROMPTS, li.ablate(Site("mlp", layer=0)), li.ablate(Site("attn", layer=2)))
    close(grid.sel(layer=2).values, both.answer_logits[:, 7] - both.answer_logits[:, 9], atol=1e-4)


def test_an_interruption_leaves_nothing_behind(tiny):
    before = answer(tiny, PROMPTS[0])
    wrong = torch.zeros(1, 2, 3)
    with pytest.raises(KeyboardInterrupt), pytest.MonkeyPatch.context() as patched:  # noqa: PT012

        def interrupt(*_):
            raise KeyboardInterrupt

        patched.setattr("lmc_interp.engine.resumed_pass.run_again", interrupt)
        li.sweep(tiny, PROMPTS, li.ablate("attn"), over={"layer": [1, 2]}, metric=li.prediction())
    with pytest.raises(ValueError, match="must return a tensor"):
        li.run(tiny, PROMPTS, li.lesion("mlp"), li.intervene("mlp", lambda _: wrong))
    assert not view_of(tiny).is_observed
    assert answer(tiny, PROMPTS[0]).equal(before)


def test_train_mode_drops_nothing_out_and_is_kept(bridge_of):
    model = bridge_of("gpt2")
    expected = li.run(model, PROMPTS).answer_logits
    try:
        assert li.run(model.train(), PROMPTS).answer_logits.equal(expected)
        assert model.training
    finally:
        model.eval()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: li.edit_row(m, TOWER, to=" Paris"), "already has that tail"),
        (lambda m: li.edit_row(m, Fact("Rome", "Rome is in", "Italy"), "Spain"), "in place of"),
        (lambda m: li.causal_trace(m, TOWER.query, subject="Louvre"), "is not in the prompt"),
        (lambda m: li.causal_trace(m, TOWER.query), "Name the prompt's `subject`"),
        (lambda m: li.accuracy(m, PROMPTS), "name the token to score"),
        (lambda m: li.run(m, PROMPTS, li.memory_off()), "has no memory"),
        (lambda m: li.run(m, PROMPTS, li.ablate(Site("mlp", layer=3))), "Choose from: 0, 1, 2"),
        (lambda m: li.run(m, PROMPTS, li.ablate("embed.hook_in")), "cannot be a site"),
        (lambda m: li.run(m, ["a", ""]), "prompt is empty"),
        (lambda m: li.run(m, "a " * 9000), "the limit is"),
        (lambda m: li.run(m, li.generate_graph().split("ood")), "another graph"),
        (lambda m: li.routing(m), "needs a model with a knowledge graph"),
    ],
)
def test_bad_input_names_its_cause(tiny, call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny)


def test_queries_of_another_tokenizer_are_refused(bridge_of):
    with pytest.raises(ValueError, match="another tokenizer"):
        li.run(bridge_of("gpt2"), li.queries(bridge_of("opt"), PROMPTS))
