import pytest
import torch

import lmc_interp as li
from lmc_interp import Site, patch
from lmc_interp.sites import COMPONENTS
from tests.helpers import close, differ, last_logits, lively, tiny_graph

SITE = Site("resid", step=1, pos=-1)


def logits(model, queries, *interventions):
    return li.run(model, queries, *interventions).answer_logits


@pytest.mark.parametrize("component", COMPONENTS)
def test_a_patch_from_the_query_itself_changes_nothing(lmc, pairs, component):
    queries, clean = pairs.recipient, last_logits(lmc, pairs.recipient)
    cached = [] if component == "expert" else [lmc.run_with_cache(queries)[1]]
    for source in (queries, *cached):
        close(logits(lmc, queries, patch(component, source)), clean)
        with li.applied(lmc, patch(component, source)):
            close(last_logits(lmc, queries), clean)
    if component != "pos_embed":
        differ(logits(lmc, queries, patch(component, pairs.donor)), clean)


def test_a_patch_from_the_query_itself_undoes_a_change_upstream(lmc, pairs):
    queries, restore = pairs.recipient, patch(Site("resid", layer=11), pairs.recipient)
    for damage in (li.ablate(Site("mlp", layer=0, pos=0)), li.lesion("mlp")):
        close(logits(lmc, queries, damage, restore), logits(lmc, queries))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_cache_of_padded_queries_equals_those_donors(lmc, side):
    recipients, donors = ["e0 r1 r2", "e1 r3", "e2 r2 r2"], ["e4 r3", "e5 r1 r1", "e6 r6 r6"]
    _, cache = lmc.run_with_cache(lmc.to_tokens(donors, padding_side=side))
    close(logits(lmc, recipients, patch(SITE, cache)), logits(lmc, recipients, patch(SITE, donors)))


def test_a_mean_is_taken_position_by_position(lmc, kg, pairs):
    site, others = Site("head", layer=4, head=1), kg.split("train")
    mean = lmc.run_with_cache(others)[1]["z", 4][:, :, 1].mean(dim=0, keepdim=True)
    with li.memory_budget(0.5):
        patched = logits(lmc, pairs.recipient, patch(site, li.mean(others)))
    close(patched, logits(lmc, pairs.recipient, patch(site, mean)))


def test_noise_has_its_size_and_ignores_the_batch(lmc, kg):
    site, queries = Site("resid", layer=2, pos=1), kg.split("train")

    def added(queries, seed=0):
        noisy = li.run(lmc, queries, patch(site, li.noise(0.5, seed)), record=site)
        return noisy[site] - li.run(lmc, queries, record=site)[site]

    noise = added(queries)
    assert noise.std(dim=0).mean() == pytest.approx(0.5, abs=0.02)
    assert noise.mean().abs() < 0.03
    close(added(kg.split("atomic")[:2] + queries[7:9])[2:], noise[7:9])
    differ(added(queries, seed=1), noise)


@pytest.mark.parametrize("same_answers", [False, True])
def test_holdans_is_equation_7(model, pairs, same_answers):
    answers = li.Pairs(pairs.recipient, pairs.recipient) if same_answers else pairs
    directions = li.answer_directions(model, answers)
    close(directions[:, 1], model.W_E[answers.donor.answers])
    own, donated = (li.run(model, q, record=SITE)[SITE] for q in (pairs.recipient, pairs.donor))
    held = li.run(model, pairs.recipient, patch(SITE, pairs.donor, hold=directions), record=SITE)
    for row in range(len(pairs)):
        span = directions[row, :1] if same_answers else directions[row]
        projector = span.T @ torch.linalg.inv(span @ span.T) @ span
        close(held[SITE][row], projector @ own[row] + (torch.eye(16) - projector) @ donated[row])


def test_no_patch_lets_a_query_attend_to_padding(lmc):
    flat = patch(Site("pattern", layer=1, pos=-1), 0.5)
    close(logits(lmc, ["e0 r3", "e1 r2 r7"], flat)[:1], logits(lmc, "e0 r3", flat))


def test_list_order_breaks_ties_at_one_site(lmc):
    double = li.intervene(SITE, lambda x: x.mul_(2))
    assert li.run(lmc, "e0 r3", patch(SITE, 1.0), double, record=SITE)[SITE].eq(2).all()
    assert li.run(lmc, "e0 r3", double, patch(SITE, 1.0), record=SITE)[SITE].eq(1).all()


def test_a_patch_keeps_the_values_it_was_given(lmc):
    values = torch.ones(16)
    ones = patch(SITE, values)
    values.zero_()
    assert li.run(lmc, "e0 r3", ones, record=SITE)[SITE].eq(1).all()


def test_suppressing_and_forcing_an_expert(lmc, pairs):
    ids, weights = Site("expert_ids", step=1, pos=-1), Site("expert_weights", step=1, pos=-1)

    def routed(*interventions):
        result = li.run(lmc, pairs.recipient, *interventions, record=[ids, weights])
        return result[ids], result[weights]

    clean_ids, clean_weights = routed()
    first = li.per_query(clean_ids[:, 0])
    zeroed_ids, zeroed_weights = routed(li.suppress(first, step=1))
    assert zeroed_ids.equal(clean_ids)
    close(zeroed_weights, clean_weights * torch.tensor([0, 1]))
    rerouted_ids, rerouted_weights = routed(li.suppress(first, step=1, reroute=True))
    assert rerouted_ids[:, 0].equal(clean_ids[:, 1])
    close(rerouted_weights.sum(dim=1), torch.ones(6))
    forced_ids, forced_weights = routed(li.force(3))
    assert forced_ids[:, 0].eq(3).all()
    assert forced_weights[:, 0].eq(1).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m, p: patch(SITE, p.donor[:4]), "4 donors for 6 queries"),
        (lambda m, p: patch(SITE, p.donor[0]), "1 donors for 6 queries"),
        (lambda m, p: patch(SITE, tiny_graph(1).split("id")[:6]), "another graph"),
        (lambda m, p: patch("resid", m.kg.split("atomic")[:6]), "differ in length"),
        (lambda m, p: patch(Site("resid", pos=2), m.kg.split("atomic")[:6]), "of 2 tokens"),
        (lambda m, p: patch(SITE, torch.zeros(6, 3, 16)), r"must be \[query, d_model=16\]"),
        (lambda m, p: patch(SITE, torch.zeros(5, 16)), "5 sets of values for 6"),
        (lambda m, p: patch(Site("resid", step=0), torch.zeros(6, 2, 16)), "2 positions, not 3"),
        (
            lambda m, p: patch(SITE, m.run_with_cache(p.donor, names_filter="hook_embed")[1]),
            "left out",
        ),
        (lambda m, p: patch(SITE, m.run_with_cache(p.donor, pos_slice=0)[1]), "pos_slice"),
        (
            lambda m, p: patch(SITE, lively(m.config, tiny_graph(1)).run_with_cache(["e0"] * 6)[1]),
            "another",
        ),
        (lambda m, p: patch("head", p.donor, hold=torch.ones(16)), "residual stream"),
        (lambda m, p: patch(SITE, p.donor, hold=torch.ones(4, 2, 16)), "4 sets of directions"),
        (lambda m, p: patch(Site("expert_hidden", expert=1), p.donor), "cannot be read"),
        (lambda m, p: patch("expert_ids", 9), "from 0 to 4"),
        (lambda m, p: li.intervene(SITE, lambda x: x[:, -1]), r"shape \[6, 3, 16\]"),
    ],
)
def test_bad_patches_name_their_cause(lmc, pairs, make, message):
    with pytest.raises(ValueError, match=message):
        li.run(lmc, pairs.recipient, make(lmc, pairs))


def test_a_routing_that_cannot_be_is_refused(lmc, pairs):
    for too_many in ([li.force([1, 2, 3])], [li.force([1, 2]), li.force(3)]):
        with pytest.raises(ValueError, match="no more can be forced"):
            li.run(lmc, pairs.donor, *too_many)
    with pytest.raises(ValueError, match="barred from every expert"):
        li.run(lmc, pairs.donor, li.suppress(range(5), reroute=True))


def test_logits_that_overflow_are_no_answer(pairs, lmc):
    model, huge = lmc.half(), li.patch(Site("resid", layer=3), 1e6)
    for metric in (li.correct(), li.probability()):
        with pytest.raises(FloatingPointError, match="NaN or infinite"):
            li.score(model, pairs.donor, huge, metric=metric)
    with pytest.raises(FloatingPointError, match="NaN or infinite"):
        li.generate(model, pairs.donor, huge, max_new_tokens=1)
