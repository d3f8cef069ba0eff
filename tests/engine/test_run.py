import copy

import pytest
import torch

import lmc_interp as li
from lmc_interp import Site, patch
from tests.helpers import close, differ, is_hooked, last_logits, tiny_graph

MIXED = ["e0 r3", "e1 r2 r7", "e0 r3 r7", "e4 r1"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_each_query_of_a_mixed_batch_is_as_if_alone(model, side):
    tokens = model.to_tokens(MIXED, padding_side=side)
    donors = ["e2 r4 r1", "e3 r0", "e9 r9 r9", "e5 r5"]
    site = Site("resid", step=1, pos=-1)
    alone = [
        li.run(model, q, patch(site, d)).answer_logits for q, d in zip(MIXED, donors, strict=True)
    ]
    close(li.run(model, tokens, patch(site, donors)).answer_logits, torch.cat(alone))
    with li.applied(model, patch(site, donors)):
        last = [1, 2, 2, 1] if side == "right" else [2] * 4
        close(model(tokens)[range(4), last], torch.cat(alone))


def test_a_patch_at_step_1_leaves_step_0_as_it_was(lmc, pairs):
    swap = patch(Site("mlp", step=1), pairs.donor)
    clean = li.run(lmc, pairs.recipient, record="mlp")["mlp"]
    patched = li.run(lmc, pairs.recipient, swap, record="mlp")["mlp"]
    close(patched[:, :3], clean[:, :3])
    close(patched[:, 3:6], li.run(lmc, pairs.donor, record="mlp")["mlp"][:, 3:6])
    differ(patched[:, 6:], clean[:, 6:])


def test_only_the_recorded_site_is_kept(lmc, kg):
    site, queries = Site("neuron", layer=4, pos=-1, neuron=[3, 5]), kg.split("train")
    result = li.run(lmc, queries, record=site)
    assert list(result.recorded) == [site]
    assert not result[site].requires_grad
    assert result[site].untyped_storage().nbytes() == len(queries) * 2 * 8
    close(result[site], lmc.run_with_cache(queries)[1]["post", 4][:, -1, [3, 5]])


def test_every_hook_point_records_what_the_cache_holds(lmc, pairs):
    _, cache = lmc.run_with_cache(pairs.recipient)
    plain = [name for name in cache if not name.endswith(("pattern", "scores"))]
    for names in (plain, list(cache)):
        result = li.run(lmc, pairs.recipient, record=names)
        for name in names:
            close(result[name], cache[name] if name in plain else cache[name].transpose(1, 2))


@pytest.mark.parametrize(
    ("site", "shape"),
    [
        (Site("resid"), (12, 3, 16)),
        (Site("resid", step=1, pos=-1), (16,)),
        (Site("resid", step=[1], pos=[0]), (1, 1, 16)),
        (Site("mlp", step=1, pos=0), (3, 16)),
        (Site("head", layer=2, head=1), (3, 8)),
        (Site("expert_hidden", step=0, pos=1), (2, 8)),
        (Site("mlp", step=li.per_query([3, 1] * 3), pos=1), (3, 16)),
        (Site("router", layer=li.per_query([2, 5] * 3), expert=-1), (3,)),
    ],
)
def test_a_recording_has_the_documented_axes_and_can_be_patched_back(lmc, pairs, site, shape):
    recording = li.run(lmc, pairs.donor, record=site)[site]
    assert recording.shape == (6, *shape)
    by_tensor = li.run(lmc, pairs.recipient, patch(site, recording)).answer_logits
    close(by_tensor, li.run(lmc, pairs.recipient, patch(site, pairs.donor)).answer_logits)


def test_two_hop_predictions_are_entities_and_atomic_ones_any_token(lmc):
    result = li.run(lmc, MIXED, patch(Site("resid", step=3), 50 * lmc.W_E[30].detach()))
    assert result.answer_logits.argmax(dim=1).eq(30).all()
    assert [name[0] for name in result.names] == ["r", "e", "e", "r"]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_leaves_the_model_as_it_was(lmc, pairs, error):
    def fail(*_, **__):
        raise error

    queries, before = pairs.recipient, last_logits(lmc, pairs.recipient)
    others = (li.lesion("mlp"), patch("resid", pairs.donor))

    def in_a_block():
        with li.applied(lmc, *others):
            fail()

    def in_a_users_hook():
        with lmc.hooks([("blocks.4.hook_mlp_out", fail)]):
            li.run(lmc, queries, li.ablate("mlp"), li.lesion("router"))

    for attempt in (
        lambda: li.run(lmc, queries, *others, li.intervene(Site("mlp", layer=5), fail)),
        lambda: li.sweep(lmc, queries, others[1], others[0], over={"step": li.ALL}, metric=fail),
        in_a_block,
        in_a_users_hook,
    ):
        with pytest.raises(error):
            attempt()
        assert not is_hooked(lmc)
        assert last_logits(lmc, queries).equal(before)


@pytest.mark.parametrize("kind", ["lens", "torch", "global", "forward"])
def test_the_users_hooks_act_on_the_shapes_that_they_expect(lmc, pairs, kind, request):
    point, shapes = lmc.blocks[0].hook_mlp_out, set()
    swap = patch(Site("resid", step=2, pos=-1), pairs.donor)
    without = li.run(lmc, pairs.recipient, swap).answer_logits

    def scale_rows(x):
        shapes.add(x.shape)
        return x * torch.arange(6)[:, None, None]

    if kind == "lens":
        point.add_hook(lambda x, hook: scale_rows(x))
    elif kind == "torch":
        point.register_forward_hook(lambda module, _, x: scale_rows(x))
    elif kind == "forward":
        point.forward = scale_rows
    else:
        register = torch.nn.modules.module.register_module_forward_hook
        request.addfinalizer(register(lambda m, _, x: scale_rows(x) if m is point else None).remove)

    donated = lmc(pairs.donor, stop_at_layer=9)
    resid = torch.cat([lmc(pairs.recipient, stop_at_layer=9)[:, :2], donated[:, 2:]], dim=1)
    expected = lmc(resid, start_at_layer=9)[:, -1].detach()
    with li.memory_budget(0.001):
        close(li.run(lmc, pairs.recipient, swap).answer_logits, expected)
        grid = li.sweep(
            lmc, pairs.recipient, swap, over={"step": li.ALL}, metric=li.logit_diff(0, 1)
        )
    close(grid[2].to_numpy(), expected[:, 0] - expected[:, 1])
    differ(expected, without)
    assert shapes == {(6, 3, 16)}
    assert is_hooked(lmc)


def test_an_outer_applied_acts_and_stays(lmc, pairs):
    outer, inner = li.ablate(Site("attn", layer=1, pos=-1)), li.memory_off(step=1)
    both = li.run(lmc, pairs.recipient, outer, inner).answer_logits
    alone = li.run(lmc, pairs.recipient, outer).answer_logits
    with li.applied(lmc, outer):
        close(li.run(lmc, pairs.recipient, inner).answer_logits, both)
        grid = li.sweep(lmc, pairs.recipient, inner, over={"step": [1]}, metric=li.logit_diff(0, 1))
        close(grid[0].to_numpy(), both[:, 0] - both[:, 1])
        close(lmc.run_with_cache(pairs.recipient)[0][:, -1], alone)
        lmc.reset_hooks()
        close(lmc.run_with_hooks(pairs.recipient)[:, -1], alone)
    assert not is_hooked(lmc)


def test_gradients_flow_through_applied(lmc):
    vector = torch.ones(16, dtype=torch.float64, requires_grad=True)
    with li.applied(lmc, patch(Site("mlp", layer=3, pos=1), vector)):
        lmc("e0 r3 r7")[0, -1, 0].backward()
    assert vector.grad.any()


@pytest.mark.parametrize(
    ("dtype", "mode"),
    [
        pytest.param(dtype, mode, marks=() if row % 3 == column else pytest.mark.thorough)
        for row, dtype in enumerate([torch.bfloat16, torch.float16, torch.float32, torch.float64])
        for column, mode in enumerate([torch.enable_grad, torch.no_grad, torch.inference_mode])
    ],
)
def test_any_dtype_and_mode_works_and_is_left_alone(shipped, dtype, mode):
    model = copy.deepcopy(shipped("lmc")).to(dtype).train()
    model.W_pos.requires_grad_(False)
    pairs, (facts, tails) = model.kg.bridge_pairs(8), li.sample_edits(model.kg, 4)
    with mode():
        grid = li.interchange(model, pairs)
        edits = li.edit_row(model, facts, tails)
        report = li.propagation(model, edits, unrelated=5, co_resident=False)
        baked = li.bake(model, edits[0])
        lesioned = li.accuracy(model, pairs.donor, li.lesion("attention"), li.force(3))
        whitened = li.edit_whitened(model, facts[0], tails[0], preserve=pairs.donor)
        joint = li.edit_jointly(model, facts, tails, preserve=model.kg.split("ood"), refine=1)
    assert joint.direct == li.Rate(4, 4)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert grid.sel(metric="flipped", mode="FULL", step=3).mean() == 1
    assert (report.direct.value, lesioned.hits, whitened.direct.hits) == (1, 0, 1)
    assert li.run(baked, facts[0].query).names == tails[:1]
    baked(facts[0].query).sum().backward()
    assert model.training
    assert {p.dtype for p in (*model.parameters(), *baked.parameters())} == {dtype}
    assert [n for n, p in model.named_parameters() if not p.requires_grad] == ["pos_embed.weight"]


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (Site("memory", step=3), "step for 'memory': 3. Choose from: 0, 1, 2"),
        (Site("memory", layer=3), "Choose from: 2, 5, 8"),
        (Site("resdi"), "Did you mean 'resid'"),
        (Site("resid", pos=9), "9. Choose from: 0, 1, 2"),
        (Site("resid", pos=-4), "-4. Choose from: 0, 1, 2"),
        (Site("resid", layer=12), "Choose from: 0, 1, 2, 3"),
        (Site("resid", layer=-13), "-13"),
        (Site("resid", step=0, layer=7), "in step 0: 7. Choose from: 0, 1, 2"),
        (Site("resid", head=0), "has no head axis"),
        (Site("head", head=2), "head 2. Choose from: 0, 1"),
        (Site("router", expert=5), "expert 5"),
        (Site("embed", step=1), "takes no step or layer"),
        (Site("attn.hook_result", layer=0), "set_use_attn_result"),
        (Site("resid", pos=li.per_query([0, 1])), "2 values for pos for 1 queries"),
    ],
)
def test_a_site_that_does_not_exist_lists_what_does(lmc, site, message):
    with pytest.raises(ValueError, match=message):
        li.run(lmc, "e0 r3 r7", li.ablate(site))
    with pytest.raises(ValueError, match=message):
        li.run(lmc, "e0 r3 r7", record=site)
    with pytest.raises(ValueError, match=message), li.applied(lmc, li.ablate(site)):
        lmc("e0 r3 r7")
    assert not is_hooked(lmc)


def test_a_model_without_memory_says_so(loop):
    with pytest.raises(ValueError, match=r"no memory.*It has: resid"):
        li.run(loop, "e0 r3", li.memory_off())


def test_other_mistakes_name_their_cause(lmc):
    with pytest.raises(TypeError, match="only says where"):
        li.run(lmc, "e0 r3", Site("resid"))
    with pytest.raises(TypeError, match="ambiguous"):
        Site("router", expert=torch.tensor([1, 2]))
    with pytest.raises(TypeError, match="whole numbers"):
        Site("resid", layer=1.5)
    with pytest.raises(ValueError, match="another graph"):
        li.run(lmc, tiny_graph(1).split("id"))
    with pytest.raises(ValueError, match="No graph gives an answer to 'r1 r2'"):
        li.accuracy(lmc, "r1 r2")
