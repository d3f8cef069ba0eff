"""TransformerLens's own tools, unmodified, on our models."""

import copy
from importlib.metadata import entry_points

import pytest
import torch
from transformer_lens import ActivationCache, SVDInterpreter, head_detector, patching
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformer_lens.tools.analysis.attribution_patching import (
    EdgeAttributionConfig,
    Node,
    attribution_patch,
    cache_activation_and_gradient,
    faithfulness,
)
from transformer_lens.tools.analysis.direct_logit_attribution import direct_logit_attribution
from transformer_lens.tools.analysis.interchange import fit_das
from transformer_lens.tools.analysis.logit_lens import logit_lens

import lmc_interp as li
from lmc_interp import ALL, Site, patch
from tests.helpers import close, last_logits


def gap(logits):
    return (logits[:, -1, 3] - logits[:, -1, 5]).mean()


@pytest.mark.parametrize("layer", [3, 5, 12])
def test_every_decomposition_sums_to_the_residual(trained, layer):
    _, cache = trained.run_with_cache(trained.kg.split("id")[:3])
    resid = cache["resid_post", layer - 1]
    for stack in (
        cache.decompose_resid(layer),
        cache.get_full_resid_decomposition(layer),
        cache.get_full_resid_decomposition(layer, expand_neurons=False),
        cache.stack_head_results(layer, incl_remainder=True),
        cache.stack_neuron_results(layer, incl_remainder=True),
        cache.accumulated_resid(layer)[-1:],
    ):
        close(stack.sum(dim=0), resid, atol=1e-4)


@pytest.mark.parametrize("method", ["decompose_resid", "get_full_resid_decomposition"])
def test_the_memorys_reads_are_rows_of_their_own(lmc, pairs, method):
    _, cache = lmc.run_with_cache(pairs.recipient)
    for part in (cache, cache.apply_slice_to_batch_dim([1, 2]), cache.apply_slice_to_batch_dim(0)):
        stack, labels = getattr(part, method)(return_labels=True)
        assert [label for label in labels if "mem" in label] == [
            "2_mem_out",
            "5_mem_out",
            "8_mem_out",
        ]
        assert stack[labels.index("5_mem_out")].equal(part["steps.1.memory.hook_out"])
        close(stack.sum(dim=0), part["resid_post", 11])
    normed = getattr(cache, method)(5, mlp_input=True, apply_ln=True, pos_slice=-1).sum(dim=0)
    close(normed, cache["blocks.5.ln2.hook_normalized"][:, -1])
    stock = ActivationCache(cache.cache_dict, lmc).decompose_resid().sum(dim=0)
    assert not torch.allclose(stock, cache["resid_post", 11], atol=0.1)


def test_a_projected_decomposition_gives_the_logit(model, pairs):
    logits, cache = model.run_with_cache(pairs.recipient)
    direction = model.tokens_to_residual_directions("e3")
    parts = cache.get_full_resid_decomposition(apply_ln=True, project_output_onto=direction)
    close(parts.sum(dim=0) + model.ln_final.bias @ model.W_E[3], logits[..., 3])


@pytest.mark.parametrize(
    ("name", "component", "axes"),
    [
        ("resid_pre", "resid_pre", ("layer", "pos")),
        ("resid_mid", "resid_mid", ("layer", "pos")),
        ("attn_out", "attn", ("layer", "pos")),
        ("mlp_out", "mlp", ("layer", "pos")),
        *[
            (f"attn_head_{part}_all_pos", part, ("layer", "head"))
            for part in ("q", "k", "v", "pattern")
        ],
        *[(f"attn_head_{part}_by_pos", part, ("layer", "pos", "head")) for part in "qkv"],
        ("attn_head_out_all_pos", "head", ("layer", "head")),
        ("attn_head_out_by_pos", "head", ("layer", "pos", "head")),
        ("attn_head_pattern_by_pos", "pattern", ("layer", "head", "pos")),
    ],
)
def test_activation_patching_equals_our_sweep(lmc, pairs, name, component, axes):
    _, cache = lmc.run_with_cache(pairs.donor)
    with torch.no_grad():
        theirs = getattr(patching, f"get_act_patch_{name}")(lmc, pairs.recipient.tokens, cache, gap)
    swap, over = patch(component, pairs.donor), dict.fromkeys(axes, ALL)
    ours = li.sweep(lmc, pairs.recipient, swap, over=over, metric=li.logit_diff(3, 5))
    close(ours.mean("query").to_numpy(), theirs, atol=1e-5)
    assert theirs.std() > 1e-3


def test_the_logit_lens_equals_ours(model, pairs):
    theirs = logit_lens(model, pairs.recipient.tokens, positions=None, return_type="probs")
    ours = li.logit_lens(model, pairs.recipient, metric=li.probability("e3"))
    close(ours.transpose("layer", "query", "pos").to_numpy(), theirs.values[1:, ..., 3], atol=1e-5)


@pytest.mark.parametrize("unit", ["component", "head"])
def test_direct_logit_attribution_sums_to_the_logit_difference(model, unit):
    result = direct_logit_attribution(model, "e0 r3 r7", "e3", "e5", unit=unit)
    constant = model.ln_final.bias @ (model.W_E[3] - model.W_E[5])
    close(result.attribution.sum() + constant, gap(model("e0 r3 r7")))
    assert ("5_mem_out" in result.labels) == (unit == "component" and model.config.n_experts > 0)


@pytest.mark.parametrize(
    ("node", "site"),
    [
        (Node("mlp_out", position=1, layer=4), Site("mlp", layer=4, pos=1)),
        (Node("attn_head_out", position=2, layer=1, head=1), Site("head", layer=1, pos=2, head=1)),
    ],
)
def test_attribution_patching_is_the_slope_of_a_real_patch(loop, pairs, node, site):
    model = loop
    result = attribution_patch(model, pairs.donor.tokens, pairs.recipient.tokens, gap)
    own, donated = (li.run(model, q, record=site)[site] for q in (pairs.recipient, pairs.donor))
    nudged = [li.run(model, pairs.recipient, patch(site, own.lerp(donated, t))) for t in (0, 1e-7)]
    slope = (gap(nudged[1].answer_logits[:, None]) - gap(nudged[0].answer_logits[:, None])) / 1e-7
    assert result.node_scores[node] == pytest.approx(float(slope), rel=1e-3)


def test_edges_are_right_without_a_memory_and_refused_with_one(lmc, loop, pairs):
    clean, corrupt = pairs.donor.tokens[:1], pairs.recipient.tokens[:1]
    edges = EdgeAttributionConfig(granularity="edge")
    by_edge = attribution_patch(loop, clean, corrupt, gap, edges).node_scores
    assert by_edge == pytest.approx(attribution_patch(loop, clean, corrupt, gap).node_scores)
    assert faithfulness(loop, clean, corrupt, gap, []).recovered == pytest.approx(0, abs=1e-6)
    with pytest.raises(NotImplementedError, match="no node for the memory"):
        attribution_patch(lmc, clean, corrupt, gap, edges)
    with pytest.raises(NotImplementedError, match="no node for the memory"):
        faithfulness(lmc, clean, corrupt, gap, [])


def test_no_graph_without_the_memory_is_scored(lmc, pairs):
    clean, corrupt = pairs.donor.tokens[:1], pairs.recipient.tokens[:1]
    caches = [lmc.run_with_cache(tokens)[1] for tokens in (clean, corrupt)]
    for call in (
        lambda: attribution_patch(lmc, clean, corrupt, gap),
        lambda: attribution_patch(li.to_bridge(lmc).eval(), clean, corrupt, gap),
        lambda: patching.get_act_patch_direct_path(lmc, corrupt, *caches, gap, 0, 0),
    ):
        with pytest.raises(NotImplementedError, match="no node for the memory"):
            call()
    read = "blocks.2.memory.hook_out"
    assert cache_activation_and_gradient(lmc, corrupt, gap, [read]).gradients[read].any()


def test_das_learns_a_subspace_that_works_in_our_patch(shipped):
    model = shipped("lmc")
    pairs, site = model.kg.bridge_pairs(96), Site("resid", step=2, pos=-1)
    last = torch.full((96,), 2)
    result = fit_das(
        model,
        "steps.2.hook_out",
        pairs.recipient.tokens,
        pairs.donor.tokens,
        pairs.donor.answers,
        lambda tokens: model(tokens)[:, -1],
        rank=24,
        base_positions=last,
        source_positions=last,
        epochs=30,
    )

    def flips(basis):
        rest = torch.eye(len(basis)) - basis @ basis.T
        return (
            (
                li.run(model, pairs.recipient, patch(site, pairs.donor, hold=rest)).predictions
                == pairs.donor.answers
            )
            .float()
            .mean()
        )

    assert result.losses[-1] < result.losses[0] / 2
    assert flips(result.basis) > flips(torch.eye(len(result.basis))[:, :24]) + 0.5


def test_the_head_detector_finds_a_planted_head(lmc):
    def look_back(pattern, hook):
        pattern[:, 1] = torch.eye(3)[[0, 0, 1]]

    with lmc.hooks([("blocks.4.attn.hook_pattern", look_back)]):
        scores = head_detector.detect_head(lmc, "e0 r3 r7", "previous_token_head")
    assert scores.shape == (12, 2)
    assert scores[4, 1] == pytest.approx(2 / 3) == scores.max()


def test_the_svd_interpreter_reads_the_weights_that_the_model_uses(lmc):
    _, cache = lmc.run_with_cache("e0 r3 r7")
    block, normed = lmc.blocks[4], cache["normalized", 4, "ln1"]
    value = (normed * block.ln1.weight + block.ln1.bias) @ lmc.W_V[4, 1] + lmc.b_V[4, 1]
    close(value, cache["v", 4][:, :, 1])
    for kind, head, matrix in (("w_out", None, block.mlp.W_out), ("OV", 1, lmc.OV.AB[4, 1])):
        vectors = SVDInterpreter(lmc).get_singular_vectors(kind, 4, num_vectors=2, head_index=head)
        close(vectors[:, 0].abs(), (lmc.W_E @ torch.linalg.svd(matrix).Vh[:2].T).abs())


def test_the_exported_bridge_has_equal_logits_and_caches(model, pairs):
    tokens = (pairs.recipient + model.kg.split("atomic")[:2]).tokens
    logits, cache = model.run_with_cache(tokens)
    bridge = li.to_bridge(model)
    bridge_logits, bridge_cache = bridge.run_with_cache(tokens)
    assert isinstance(bridge, TransformerBridge)
    close(bridge_logits, logits, atol=1e-5)
    for name, activation in cache.items():
        close(bridge_cache[name], activation, atol=1e-5)
    close(bridge_cache.decompose_resid().sum(dim=0), cache["resid_post", 11], atol=1e-5)
    close(bridge(cache["resid_pre", 4][:6], start_at_layer=4), logits[:6], atol=1e-5)
    silenced = bridge.run_with_hooks(
        tokens, fwd_hooks=[("blocks.4.hook_mlp_out", lambda x, hook: 0 * x)]
    )
    close(
        silenced[:, -1],
        li.run(model, tokens, li.ablate(Site("mlp", layer=4))).answer_logits,
        atol=1e-5,
    )
    assert model.run_with_cache(tokens)[0].equal(logits)


def test_the_architecture_is_registered_through_the_entry_point(lmc, pairs):
    assert "LMCTransformer" in entry_points(group="transformer_lens.architectures").names
    bridge = build_bridge_from_module(copy.deepcopy(lmc), "LMCTransformer", tl_config=lmc.cfg)
    close(last_logits(bridge, pairs.donor.tokens), last_logits(lmc, pairs.donor), atol=1e-5)
