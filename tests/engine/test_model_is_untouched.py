"""No call changes the user's model, not even for a moment that Ctrl-C or a thread can see."""

import gc
import os
import random
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import nnsight
import pytest
import torch

import lmc_interp as li
from lmc_interp import ALL, Site, patch
from lmc_interp.modules import all_modules
from tests.families import tiny_bridge, tiny_model
from tests.helpers import close, differ, is_hooked, last_logits, weights_hash

TOKENS = torch.tensor([[5, 9, 12], [8, 21, 6]])
DONORS = torch.tensor([[5, 3, 12], [7, 21, 2]])
METRIC = li.logit_diff(3, 5)


@pytest.fixture(params=["lmc", "hugging face", "bridge"])
def any_model(request, lmc, always_resuming):
    makers = {"lmc": lambda: lmc, "hugging face": lambda: tiny_model("llama")}
    model = makers.get(request.param, lambda: tiny_bridge("llama"))()
    own_logits(model)  # A bridge wires hooks of its own at its first call.
    return model


@pytest.fixture
def switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def own_logits(model):
    output = model(TOKENS)
    return getattr(output, "logits", output)[:, -1]


def state_of(model):
    """The very objects that each module holds, and the model's own logits."""
    modules = all_modules(model) + all_modules(getattr(model, "original_model", model))
    kept = ("_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks")
    held = [[*map(id, vars(m)[name].values())] for m in modules for name in kept]
    return held, [(m.training, "forward" in vars(m)) for m in modules], own_logits(model).tolist()


def works(model):
    def lesions():
        over = {"seed": range(3)}
        return li.sweep(
            model, TOKENS, li.lesion("mlp", fraction=0.5), over=over, metric=METRIC
        ).values

    def patches():
        over = {"layer": [0, 2], "pos": ALL}
        return li.sweep(model, TOKENS, patch("resid", DONORS), over=over, metric=METRIC).values

    def in_a_block():
        with li.applied(
            model, li.lesion("attention", fraction=0.5), li.ablate(Site("mlp", layer=1))
        ):
            return own_logits(model).detach()

    def plain():
        return li.run(model, TOKENS).answer_logits, own_logits(model).detach()

    return [lesions, patches, in_a_block, plain]


def test_ctrl_c_at_any_moment_leaves_the_model_as_it_was(any_model):
    lesions, patches, in_a_block, _ = works(any_model)
    lesions()  # Or Ctrl-C could leave xarray half imported, for all later tests.
    before, rng, dropped = state_of(any_model), random.Random(0), []

    def interrupt(work):
        """Work until a real SIGINT comes. Python drops one that lands in a destructor."""
        timer = threading.Timer(rng.uniform(0, 0.02), os.kill, (os.getpid(), signal.SIGINT))
        deadline = time.monotonic() + 5
        dropped.clear()
        with torch.enable_grad():
            try:
                timer.start()
                while not dropped and time.monotonic() < deadline:
                    work()
            except KeyboardInterrupt:
                return True
        return False

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: dropped.append(None)
    try:
        arrived = 0
        for work in [lesions, patches] * 40:
            arrived += interrupt(work)
            assert state_of(any_model) == before
        for _ in range(40):  # A block's detour may stay, but then does nothing.
            arrived += interrupt(in_a_block)
            assert own_logits(any_model).tolist() == before[-1]
    finally:
        signal.signal(signal.SIGINT, previous)
        sys.unraisablehook = hook
    assert arrived > 60


@pytest.mark.usefixtures("switching_often")
def test_threads_get_the_serial_results(any_model):
    listed, before = works(any_model), state_of(any_model)
    serial = [work() for work in listed]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda work: work(), listed * 12))
    for actual, expected in zip(results, serial * 12, strict=True):
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    assert state_of(any_model) == before


def test_the_model_is_as_it_was_in_the_midst_of_a_pass(any_model):
    before, seen = state_of(any_model.train()), []
    look = li.intervene(Site("mlp", layer=1), lambda _: seen.append(state_of(any_model)))
    li.run(any_model, TOKENS, li.lesion("attention"), patch("resid_pre", DONORS), look)
    assert seen == [before]


def test_a_block_holds_for_its_own_thread(any_model):
    plain = own_logits(any_model)
    with li.applied(any_model, li.lesion("mlp")), ThreadPoolExecutor(1) as other:
        differ(own_logits(any_model), plain)
        assert other.submit(own_logits, any_model).result().equal(plain)


def test_saving_in_a_block_keeps_neither_edits_nor_lesions(lmc, tmp_path):
    edit = li.edit_row(lmc, lmc.kg.facts[0], to="e7", strength=5.0)
    with li.applied(lmc, edit, li.lesion("mlp")):
        li.save(lmc, tmp_path)
        baked = li.bake(lmc)
    assert weights_hash(li.load(tmp_path, dtype=torch.float64)) == weights_hash(lmc)
    assert last_logits(baked, TOKENS).equal(last_logits(lmc, TOKENS))


def test_gradients_reach_the_entries_that_a_lesion_spares(any_model):
    tenth = li.lesion("mlp", fraction=0.1)
    baked = li.bake(any_model, tenth)
    with li.applied(any_model, tenth):
        for _ in range(2):
            (own_logits(any_model)[:, 3].sum() / 2).backward()
    own_logits(baked)[:, 3].sum().backward()
    pairs = zip(any_model.named_parameters(), baked.parameters(), strict=True)
    lesioned = [(own, copy) for (name, own), copy in pairs if "mlp" in name and own.ndim == 2]
    assert len(lesioned) >= 6
    for own, copy in lesioned:
        close(own.grad, copy.grad * (copy != 0), atol=1e-5)
        assert (copy == 0).any()
        assert own.grad.any()


def test_nested_edits_of_one_fact_conflict(lmc):
    first, second = (li.edit_row(lmc, lmc.kg.facts[0], to=to, strength=5.0) for to in ("e7", "e8"))
    with li.applied(lmc, first):
        with pytest.raises(ValueError, match="Two edits conflict"), li.applied(lmc, second):
            pass
        with pytest.raises(ValueError, match="Two edits conflict"):
            li.run(lmc, TOKENS, second)
    assert not is_hooked(lmc)


def test_hooks_keep_their_order_around_a_block(lmc):
    name, site = "blocks.1.hook_mlp_out", Site("mlp", layer=1)
    with (
        lmc.hooks([(name, lambda x, hook: x * 0 + 1)]),
        li.applied(lmc, li.intervene(site, lambda x: x * 3)),
    ):
        assert lmc.run_with_cache(TOKENS)[1][name].eq(3).all()
        with lmc.hooks([(name, lambda x, hook: x + 1)]):
            assert (
                li.run(lmc, TOKENS, li.intervene(site, lambda x: x * 2), record=site)[site]
                .eq(8)
                .all()
            )


def test_a_users_hook_is_handed_the_users_module():
    model, seen = tiny_model("llama"), []
    mlp = model.model.layers[1].mlp
    mlp.register_forward_hook(lambda module, *_: seen.append(module))
    li.run(model, TOKENS, li.lesion("mlp"), li.ablate("mlp"))
    assert seen == [mlp]


def test_nnsight_may_wrap_a_model_within_a_block(lmc):
    expected = li.run(lmc, TOKENS, li.lesion("mlp")).answer_logits
    plain = last_logits(lmc, TOKENS)
    with li.applied(lmc, li.lesion("mlp")):
        traced = nnsight.NNsight(lmc)
        with traced.trace(TOKENS):
            logits = traced.output.save()
    close(logits[:, -1], expected)
    close(last_logits(lmc, TOKENS), plain)
    close(li.run(lmc, TOKENS, li.lesion("mlp")).answer_logits, expected)
    with li.applied(lmc, li.lesion("mlp")):
        close(last_logits(lmc, TOKENS), expected)


def test_a_block_follows_the_weights_as_they_are_trained(any_model):
    half = li.lesion("attention", fraction=0.5)
    with li.applied(any_model, half), torch.no_grad():
        before = own_logits(any_model)
        for parameter in any_model.parameters():
            parameter.data.mul_(1.5)
        after = own_logits(any_model)
    close(after, li.run(any_model, TOKENS, half).answer_logits, atol=1e-4)
    differ(after, before)


def test_gradient_checkpointing_reruns_the_interventions():
    model, gradients = tiny_model("llama").train(), []
    for switch in (model.activation_checkpointing_disable, model.activation_checkpointing_enable):
        switch()
        with li.applied(model, li.lesion("mlp", fraction=0.5), li.ablate(Site("head", head=1))):
            loss = model(TOKENS, labels=TOKENS, use_cache=False).loss
        model.zero_grad()
        loss.backward()
        gradients.append(model.model.layers[0].mlp.up_proj.weight.grad.clone())
    close(*gradients, atol=1e-6)


def test_lesioned_weights_are_freed_at_once(any_model, monkeypatch):
    made, masked_fill = [], torch.Tensor.masked_fill

    def noting(tensor, *args):
        result = masked_fill(tensor, *args)
        made.extend([weakref.ref(result)] if isinstance(tensor, torch.nn.Parameter) else [])
        return result

    monkeypatch.setattr(torch.Tensor, "masked_fill", noting)
    gc.disable()
    try:
        works(any_model)[0]()
        assert len(made) > 10
        assert not any(weight() is not None for weight in made)
    finally:
        gc.enable()
