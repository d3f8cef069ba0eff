import copy

import pytest
import torch

import lmc_interp as li
from lmc_interp.architectures import kernels
from tests.helpers import close, differ, last_logits, lively, tiny_config
from tests.reference import reference_logits


def count(model, part=""):
    return sum(p.numel() for name, p in model.named_parameters() if part in name)


def test_forward_equals_the_papers_equations(model, kg):
    queries = kg.split("id")[:5]
    weights = model.copy_weights()
    expected = [reference_logits(model.config, weights, row) for row in queries.tokens.tolist()]
    close(last_logits(model, queries), torch.stack(expected))


def test_float32_experts_equal_float64_ones(lmc, kg):
    queries = kg.split("id")
    close(last_logits(copy.deepcopy(lmc).float(), queries), last_logits(lmc, queries), atol=1e-3)


def test_the_papers_lmc_has_a_98304_parameter_router():
    model = li.build(li.get_config("lmc-paper", d_vocab=2202))
    assert count(model, ".router.") == 98_304
    assert round(count(model) / 1e6) == 86
    assert model.config.memory_layers == (2, 5, 8)


def test_every_form_of_input_gives_the_same_logits(lmc):
    expected = lmc("e0 r3 r7")
    assert expected.shape == (1, 3, len(lmc.kg.vocab))
    tokens = lmc.to_tokens("e0 r3 r7")
    for form in (["e0 r3 r7"], ("e0", "r3", "r7"), tokens, tokens[0], lmc.kg.queries(tokens)):
        assert lmc(form).equal(expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_query(model, side):
    queries = ["e0 r3", "e1 r2 r7", "e5"]
    tokens = model.to_tokens(queries, padding_side=side)
    is_token = tokens != model.kg.vocab.pad
    masked = model(tokens.where(is_token, 0), attention_mask=is_token.long())
    for logits in (model(tokens), masked):
        for row, query in enumerate(queries):
            close(logits[row, is_token[row]], model(query)[0])


def test_shared_weights_stay_shared(lmc, tmp_path):
    li.save(lmc, tmp_path)
    copies = [copy.deepcopy(lmc), li.load(tmp_path), li.bake(lmc), copy.deepcopy(lmc).half()]
    for model in [*copies, copy.deepcopy(lmc).to("meta")]:
        assert model.blocks[9].mlp.W_out is model.blocks[0].mlp.W_out
        assert model.blocks[8].memory.keys.weight is model.blocks[2].memory.keys.weight
        assert model.unembed.weight is model.W_E
        assert model.W_E is not lmc.W_E
        assert count(model) == count(lmc)
        assert model.cfg.dtype == model.W_E.dtype


def test_no_module_is_shared(lmc):
    assert len(list(lmc.named_modules(remove_duplicate=False))) == len(list(lmc.modules()))


def test_starting_and_stopping_at_a_layer(model):
    resid = model("e0 r3 r7", stop_at_layer=5)
    close(model(resid, start_at_layer=5), model("e0 r3 r7"))


def test_the_loss_skips_padding(lmc):
    expected = (lmc("e0 r3", "loss") + 2 * lmc("e1 r2 r7", "loss")) / 3
    close(lmc(["e0 r3", "e1 r2 r7"], return_type="loss"), expected)


def test_router_ties_go_to_the_lowest_experts(lmc):
    ids = li.run(lmc, "e0 r3", li.lesion("router"), record="expert_ids")["expert_ids"]
    assert ids.flatten(end_dim=-2).unique(dim=0).tolist() == [[0, 1]]


def test_a_config_of_ones_own(kg):
    config = li.Config(d_model=8, n_heads=2, layers_per_step=4, n_steps=3, looped=True)
    li.register("four-by-three", config)
    li.register("four-by-three", config)
    assert count(li.build("four-by-three", kg), "blocks.3.") > 0
    assert count(li.build("four-by-three", kg), "blocks.4.") == 0
    with pytest.raises(ValueError, match="already names another"):
        li.register("lmc", config)


def test_building_is_seeded_and_leaves_the_global_generator_alone(kg):
    state = torch.get_rng_state()
    first, again, other = (li.build(tiny_config("lmc"), kg, seed=seed) for seed in (1, 1, 2))
    assert first.W_E.equal(again.W_E)
    differ(first.W_E, other.W_E)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("n_steps", [1, 2, 6])
def test_a_loop_runs_for_other_numbers_of_steps(lmc, n_steps):
    changed = lmc.with_steps(n_steps)
    assert len(changed.blocks) == 3 * n_steps
    assert len(changed.config.memory_layers) == n_steps - 1
    common = 3 * min(n_steps, 4) - 1
    close(changed("e0 r3", stop_at_layer=common), lmc("e0 r3", stop_at_layer=common))
    close(
        last_logits(changed, "e0 r3")[0],
        reference_logits(changed.config, lmc.copy_weights(), [0, 27]),
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(torch.tensor([0, 999])), "Token 999 is outside"),
        (lambda m: m(torch.tensor([-1, 2])), "Token -1 is outside"),
        (lambda m: m("e0 " * 9), "9 tokens; the limit is 8"),
        (lambda m: m([]), "no queries"),
        (lambda m: m("e0", prepend_bos=True), "no BOS"),
        (lambda m: m("e0", return_type="probs"), "logits, loss, both"),
        (lambda m: li.build("lcm", m.kg), "Did you mean 'lmc'"),
        (lambda m: li.build("lmc"), "knowledge graph or `d_vocab`"),
        (lambda m: li.get_config("lmc", width=3), "Unknown config field 'width'"),
        (lambda m: li.Config(d_model=10), "must divide"),
        (lambda m: li.Config(n_experts=1), "top_k"),
        (lambda m: li.Config(n_experts=4, memory_steps=(7,)), "memory step 7"),
        (lambda m: lively(tiny_config("dense"), m.kg).with_steps(5), "Only a looped model"),
        (lambda m: li.Transformer(m.config, m.kg, weights={}), "the weights have nothing"),
    ],
)
def test_bad_input_names_its_cause(lmc, call, message):
    with pytest.raises(ValueError, match=message):
        call(lmc)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_fast_product_takes_a_strided_bias_and_carries_tangents(monkeypatch):
    monkeypatch.setattr(kernels, "_HAS_ONEDNN", torch.backends.mkldnn.is_available())
    x, weight, bias = torch.randn(256, 256), torch.randn(256, 256), torch.randn(256, 2)[:, 0]
    with torch.no_grad():
        close(kernels.affine(x, weight, bias), x @ weight.T + bias, atol=1e-3)
        _, tangent = torch.func.jvp(lambda x: kernels.affine(x, weight), (x,), (x,))
    close(tangent, x @ weight.T, atol=1e-3)


def test_the_tests_check_shapes(lmc):
    with pytest.raises(TypeError, match=r"MLP\.forward"):
        lmc.blocks[0].mlp(torch.zeros(16, dtype=torch.float64))
