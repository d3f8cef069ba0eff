from itertools import pairwise

import numpy as np
import pytest
import torch

import lmc_interp as li
from lmc_interp.interventions import lesions
from tests.helpers import close, differ, last_logits, weights_hash


def zeros(model, *changes):
    """Which parameters a lesion zeroes."""
    return {
        name: p == 0 for name, p in li.bake(model, *changes).named_parameters() if (p == 0).any()
    }


def flat(model, lesion):
    return torch.cat([(p == 0).flatten() for p in li.bake(model, lesion).parameters()])


@pytest.mark.parametrize(
    ("group", "parts"),
    [
        ("experts", {"memory.keys", "memory.values"}),
        ("router", {"memory.router"}),
        ("mlp", {"mlp.keys", "mlp.values"}),
        ("attention", {"attn.qkv", "attn.out"}),
        ("backbone", {"attn.qkv", "attn.out", "mlp.keys", "mlp.values"}),
    ],
)
def test_a_lesion_zeroes_its_group_and_no_more(lmc, pairs, group, parts):
    before, lesion = weights_hash(lmc), li.lesion(group)
    zeroed = zeros(lmc, lesion)
    assert {".".join(name.split(".")[2:4]) for name in zeroed} == parts
    assert all(mask.all() for mask in zeroed.values())
    lesioned = li.run(lmc, pairs.donor, lesion).answer_logits
    close(lesioned, last_logits(li.bake(lmc, lesion), pairs.donor))
    differ(lesioned, last_logits(lmc, pairs.donor))
    assert weights_hash(lmc) == before


def test_memory_off_equals_experts_off_unless_biases_stay(lmc, pairs):
    off = li.run(lmc, pairs.donor, li.memory_off()).answer_logits
    close(li.run(lmc, pairs.donor, li.lesion("experts")).answer_logits, off)
    differ(li.run(lmc, pairs.donor, li.lesion("experts", biases=False)).answer_logits, off)


def test_partial_lesions_are_exact_seeded_and_nested(lmc):
    quarter = flat(lmc, li.lesion("experts", fraction=0.25))
    assert quarter.sum() == flat(lmc, li.lesion("experts")).sum() // 4
    assert flat(lmc, li.lesion("mlp", count=37)).sum() == 37
    assert flat(lmc, li.lesion("experts", fraction=0.25)).equal(quarter)
    assert not flat(lmc, li.lesion("experts", fraction=0.25, seed=1)).equal(quarter)
    assert flat(lmc, li.lesion("experts", fraction=0.5))[quarter].all()


def test_whole_experts_are_lost_together(lmc):
    masks = zeros(lmc, li.lesion("experts", count=2, unit="expert")).values()
    lost = torch.stack([mask.flatten(1).double().mean(dim=1) for mask in masks])
    assert sorted(lost.mean(dim=0).tolist()) == [0, 0, 0, 1, 1]


def test_lesions_sweep_over_their_settings(lmc, pairs):
    over = {"fraction": [0, 0.5], "seed": [0, 1]}
    grid = li.sweep(lmc, pairs.donor, li.lesion("mlp"), over=over, metric=li.probability(0))
    for fraction, seed in ((0, 0), (0.5, 1)):
        baked = li.bake(lmc, li.lesion("mlp", fraction=fraction, seed=seed))
        expected = last_logits(baked, pairs.donor).softmax(dim=1)[:, 0]
        close(grid.sel(fraction=fraction, seed=seed).to_numpy(), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: li.lesion("mlps"), "Did you mean 'mlp'"),
        (lambda m: li.lesion("mlp", fraction=25), "between 0 and 1"),
        (lambda m: li.lesion("mlp", fraction=0.5, count=3), "not both"),
        (lambda m: li.lesion("mlp", unit="expert"), "needs the group 'experts'"),
        (lambda m: li.run(m, "e0", li.lesion("mlp", count=10**9)), "fewer than"),
        (lambda m: li.run(m, "e0", li.lesion("router")), "has no router"),
        (lambda m: li.bake(m, li.ablate("mlp")), "cannot be baked"),
    ],
)
def test_bad_lesions_name_their_cause(loop, call, message):
    with pytest.raises(ValueError, match=message):
        call(loop)


@pytest.mark.parametrize("n_lots", [2, 2**16])
def test_every_unit_is_as_likely_to_go_and_each_count_holds_the_last(monkeypatch, n_lots):
    monkeypatch.setattr(lesions, "_LOTS", n_lots)  # With two, nearly all units are tied.

    def lost(count, seed):
        return np.concatenate(lesions._first_to_go(count, [3, 8, 1], seed))

    masks = [lost(count, seed=0) for count in range(1, 12)]
    assert [mask.sum() for mask in masks] == list(range(1, 12))
    assert all(larger[smaller].all() for smaller, larger in pairwise(masks))
    shares = np.mean([lost(3, seed) for seed in range(600)], axis=0)
    assert abs(shares - 0.25).max() < 0.07
