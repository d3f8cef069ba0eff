import pytest
import torch

from tests.helpers import close, differ, is_hooked

QUERY = "e0 r3 r7"


def test_a_looped_layer_is_cached_once_per_step(lmc):
    logits, cache = lmc.run_with_cache(QUERY)
    close(logits, lmc(QUERY))
    outputs = [cache["mlp_out", layer] for layer in (0, 3, 6, 9)]
    assert len(torch.stack(outputs).unique(dim=0)) == 4
    assert not is_hooked(lmc)


def test_step_names_are_aliases(lmc):
    _, cache = lmc.run_with_cache(QUERY)
    assert cache["steps.1.memory.hook_out"] is cache["blocks.5.memory.hook_out"]
    assert cache["steps.1.hook_in"].equal(cache["steps.0.hook_out"])
    assert "steps.2.memory.hook_hidden" in cache
    assert "steps.3.memory.hook_hidden" not in cache
    read = cache["steps.1.memory.hook_in"] + cache["steps.1.memory.hook_out"]
    close(read, cache["steps.1.hook_out"])


def test_a_hook_fires_once_however_it_is_named(lmc):
    seen = []
    hooks = [
        (name, lambda _, hook: seen.append(hook.name))
        for name in (
            "steps.1.memory.hook_out",
            lambda name: name.endswith("memory.hook_out"),
            lambda name: name.startswith("steps.3."),
        )
    ]
    lmc.run_with_hooks(QUERY, fwd_hooks=hooks)
    reads = [f"blocks.{layer}.memory.hook_out" for layer in (2, 5, 5, 8)]
    assert seen == [*reads, "blocks.9.hook_resid_pre", "blocks.11.hook_resid_post"]


def test_a_filter_keeps_only_what_it_names(lmc):
    _, cache = lmc.run_with_cache(QUERY, names_filter=["steps.0.hook_out", "hook_embed"])
    assert list(cache) == ["hook_embed", "blocks.2.hook_resid_post"]
    assert not cache["hook_embed"].requires_grad
    with pytest.raises(KeyError, match="left it out"):
        cache["steps.1.hook_out"]


def test_the_cache_can_be_a_plain_dict_without_a_batch_axis(lmc):
    _, cache = lmc.run_with_cache(QUERY, return_cache_object=False, remove_batch_dim=True)
    assert (type(cache), cache["hook_embed"].shape) == (dict, (3, 16))


def test_pos_slice_cuts_positions_at_every_hook(lmc):
    _, whole = lmc.run_with_cache(QUERY)
    _, last = lmc.run_with_cache(QUERY, pos_slice=-1)
    for name, activation in whole.items():
        by_key = name.endswith(("pattern", "scores"))
        assert last[name].equal(activation[:, :, -1:] if by_key else activation[:, -1:]), name


def test_changing_the_routers_logits_reroutes(lmc):
    def prefer_the_last(logits, hook):
        logits[..., -1] += 100

    with lmc.hooks([("steps.0.memory.hook_router_logits", prefer_the_last)]):
        _, cache = lmc.run_with_cache(QUERY)
    assert cache["steps.0.memory.hook_expert_ids"][..., 0].eq(4).all()


@pytest.mark.parametrize("name", ["blocks.2.memory.hook_in", "blocks.3.hook_resid_pre"])
def test_writing_in_place_leaves_the_residual_before_it_alone(lmc, name):
    _, clean = lmc.run_with_cache(QUERY)
    with lmc.hooks([(name, lambda x, hook: x.zero_())]):
        _, cache = lmc.run_with_cache(QUERY)
    earlier = "blocks.2.hook_resid_pre_memory" if "memory" in name else "blocks.2.hook_resid_post"
    assert cache[earlier].equal(clean[earlier])
    differ(cache["resid_post", 3], clean["resid_post", 3])


@pytest.mark.parametrize("name", ["attn.hook_q", "attn.hook_z", "mlp.hook_post", "memory.hook_out"])
def test_gradients_pass_hooks_that_write_in_place(lmc, name):
    def silence(x, hook):
        x[:, 0] = 0

    lmc.run_with_hooks(QUERY, fwd_hooks=[(f"blocks.2.{name}", silence)]).sum().backward()
    assert lmc.W_E.grad.any()


def test_gradients_are_cached(lmc):
    _, cache = lmc.run_with_cache(QUERY, return_type="loss", incl_bwd=True)
    assert cache["steps.0.memory.hook_out_grad"].equal(cache["steps.0.hook_out_grad"])


@pytest.mark.parametrize("flag", ["attn_result", "split_qkv_input", "hook_mlp_in"])
def test_optional_hooks_leave_the_logits_as_they_were(model, flag):
    expected, without = model.run_with_cache(QUERY)
    getattr(model, f"set_use_{flag}")(True)
    logits, cache = model.run_with_cache(QUERY)
    close(logits, expected)
    assert len(cache) > len(without)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("steps.3.memory.hook_out", "steps.0.memory.hook_out, steps.1.memory.hook_out"),
        ("blocks.1.hook_resid_pots", "Did you mean 'blocks.1.hook_resid_post'"),
        ("blocks.0.attn.hook_result", "set_use_attn_result"),
    ],
)
def test_a_hook_that_cannot_fire_is_an_error(lmc, name, message):
    with pytest.raises(ValueError, match=message):
        lmc.run_with_hooks(QUERY, fwd_hooks=[("hook_embed", print), (name, print)])
    with pytest.raises(ValueError, match=message):
        lmc.run_with_cache(QUERY, names_filter=name)
    assert not is_hooked(lmc)
