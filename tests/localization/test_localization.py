import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import lmc_interp as li
from lmc_interp import Site, patch
from tests.helpers import close, last_logits


def lens(model, cache, pos):
    """The top token after each layer, as [layer, query]."""
    resid = torch.stack([cache["resid_post", layer][:, pos] for layer in range(12)])
    return model.unembed(model.ln_final(resid))


def address(cache, step):
    """The dominant expert and its most active row, at the answer position."""
    hidden = cache[f"steps.{step}.memory.hook_hidden"][:, -1, 0]
    return cache[f"steps.{step}.memory.hook_expert_ids"][:, -1, 0], hidden.abs().argmax(dim=1)


def test_a_fact_is_located_at_its_dominant_expert(lmc, kg):
    _, cache = lmc.run_with_cache(kg.split("atomic"))
    for step, at in ((0, None), (2, Site("memory", step=2))):
        table = pd.DataFrame(li.locate(lmc, kg.facts, at=at))
        experts, rows = address(cache, step)
        assert table["expert"].tolist() == experts.tolist()
        assert table["rows"].tolist() == [(row,) for row in rows.tolist()]
        close(
            table["weight"].tolist(),
            cache[f"steps.{step}.memory.hook_expert_weights"][:, -1, 0],
            atol=1e-6,
        )
        assert set(table["step"]) == {step}


@pytest.mark.parametrize("cell", ["dense", "loop"])
def test_without_a_memory_a_fact_is_where_the_lens_first_reads_it(shipped, cell):
    model = shipped(cell)
    queries = model.kg.split("atomic")[:20]
    _, cache = model.run_with_cache(queries)
    first = (lens(model, cache, -1).argmax(dim=2) == queries.answers).byte().argmax(dim=0)
    for row, location in enumerate(li.locate(model, model.kg.facts[:20])):
        assert (location.layer, location.expert) == (first[row], None)
        assert (
            list(location.rows)
            == cache["post", location.layer][row, -1].abs().topk(4).indices.tolist()
        )


def test_the_probe_set_passes_its_gates_and_counts_the_rest(shipped):
    model = li.bake(shipped("lmc"), li.lesion("experts", fraction=0.5))
    probes, kg = li.confident_facts(model, 100), model.kg
    top = last_logits(model, probes.queries).softmax(dim=1).topk(2)
    assert top.indices[:, 0].equal(probes.queries.answers)
    assert top.values[:, 0].min() >= 0.9
    counts = [
        sum(q.startswith(f"{fact.query} ") for q in kg.split("id").text) for fact in probes.facts
    ]
    assert counts == sorted(counts, reverse=True)
    assert min(counts) > 0
    excluded = probes.table["excluded"].value_counts()
    assert excluded.sum() + 100 == len(kg.facts)
    assert excluded["wrong"] == len(kg.facts) - li.accuracy(model, kg.split("atomic")).hits > 0


def test_the_routing_table(lmc, kg):
    _, cache = lmc.run_with_cache(kg.split("atomic"))
    table = li.routing(lmc).query("step == 1")
    assert table["query"].tolist() == kg.split("atomic").text
    assert table[["expert", "row"]].to_numpy().T.tolist() == torch.stack(address(cache, 1)).tolist()
    weights = cache["steps.1.memory.hook_expert_weights"][:, -1]
    close(table["fan_out"].tolist(), 1 / weights.square().sum(dim=1), atol=1e-5)
    assert set(
        li.routing(lmc, "e0 r1", li.force(4))[["expert", "fan_out"]].itertuples(index=False)
    ) == {(4, 1)}


def test_co_residents_share_the_expert(lmc, kg):
    _, cache = lmc.run_with_cache(kg.split("atomic"))
    experts, hidden = address(cache, 0)[0], cache["steps.0.memory.hook_hidden"][:, -1, 0]
    table = li.co_residents(lmc, kg.facts[0])
    rows = [kg.facts.index(fact) for fact in table["fact"]]
    assert sorted([0, *rows]) == (experts == experts[0]).nonzero()[:, 0].tolist()
    close(table["cosine"].tolist(), F.cosine_similarity(hidden[rows], hidden[0]), atol=1e-6)


def test_reuse_compares_the_second_hop_with_its_direct_query(lmc, kg):
    queries = kg.split("train")
    direct = torch.column_stack([queries.bridges, queries.tokens[:, 2]])
    expert, row = address(lmc.run_with_cache(direct)[1], 0)
    own_expert, own_row = address(lmc.run_with_cache(queries)[1], 1)
    hits = li.reuse(lmc, queries)["hits"]
    assert hits[1, "expert", "fact"] == (expert == own_expert).sum()
    assert hits[1, "row", "fact"] == ((expert == own_expert) & (row == own_row)).sum()


def test_the_controls_expose_a_router_that_keys_on_the_relation(lmc, kg):
    tokens = []
    lmc.embed.register_forward_hook(lambda _, inputs, __: tokens.append(inputs[0]))
    by_relation = li.intervene("router", lambda logits: F.one_hot(tokens[-1] % 5, 5).to(logits))
    with li.applied(lmc, by_relation):
        rates = li.reuse(lmc, kg.split("train"))["rate"]
    assert rates[1, "expert", "fact"] == rates[1, "expert", "same relation"] == 1
    assert rates[1, "expert", "random fact"] == pytest.approx(0.2, abs=0.07)


def test_hop_steps_are_where_the_lens_first_reads_each_hop(shipped):
    model = shipped("lmc")
    queries = model.kg.split("id")[:30]
    _, cache = model.run_with_cache(queries)
    table = li.hop_steps(model, queries)
    for hop, pos, expected in (("first", 1, queries.bridges), ("second", 2, queries.answers)):
        reads = lens(model, cache, pos)[..., :128].argmax(dim=2) == expected
        assert table[f"{hop}_hop_layer"].tolist() == reads.byte().argmax(dim=0).tolist()
    assert table["second_hop_step"].equals(table["second_hop_layer"] // 3)
    with pytest.raises(ValueError, match="not a 2-hop query"):
        li.hop_steps(model, model.kg.split("atomic"))


def test_a_causal_trace_restores_one_place_at_a_time(model, pairs):
    queries, corrupt = pairs.recipient, patch(Site("embed", pos=0), li.noise(1.0))
    grid = li.causal_trace(model, queries, corrupt=corrupt)
    restored = li.run(model, queries, corrupt, patch(Site("resid", layer=4, pos=1), queries))
    close(
        grid.sel(layer=4, pos=1).to_numpy(),
        restored.answer_logits.softmax(1)[range(6), queries.answers],
    )
    close(grid.sel(layer=11, pos=2).to_numpy(), grid["clean"].to_numpy())
    close(grid.sel(layer=11, pos=0).to_numpy(), grid["corrupted"].to_numpy())
    assert grid["step"].to_numpy().tolist() == np.repeat(range(4), 3).tolist()
    default = li.causal_trace(model, queries, "mlp")
    assert abs(default["clean"] - default["corrupted"]).max() > 1e-4


@pytest.mark.parametrize("reroute", [False, True])
def test_a_knockout_suppresses_each_querys_own_expert(shipped, reroute):
    model = shipped("lmc")
    facts = model.kg.facts[::100]
    grid = li.expert_knockout(model, [fact.query for fact in facts], reroute=reroute)
    for condition, step in (("first read", 0), ("every read", None)):
        alone = [
            li.accuracy(
                model, found.fact.query, li.suppress(found.expert, step=step, reroute=reroute)
            ).hits
            for found in li.locate(model, facts)
        ]
        assert grid.sel(condition=condition).to_numpy().tolist() == alone
    rates = li.rates(grid)["rate"]
    assert rates["every read"] < 0.5 < min(rates["wrong expert"], rates["random site"])


def test_interchanges_gate_on_clean_answers(shipped):
    model = shipped("loop")
    pairs = model.kg.bridge_pairs(40, split="ood")
    right = (li.run(model, pairs.recipient).correct & li.run(model, pairs.donor).correct).numpy()
    grid, site = li.interchange(model, pairs), Site("resid", step=2, pos=-1)
    for mode, hold in (("FULL", None), ("HOLDANS", li.answer_directions(model, pairs))):
        result = li.run(model, pairs.recipient, patch(site, pairs.donor, hold=hold))
        flipped = np.where(right, result.predictions == pairs.donor.answers, np.nan)
        np.testing.assert_array_equal(grid.sel(metric="flipped", mode=mode, step=2), flipped)
    assert li.rates(grid)["excluded"].eq(40 - right.sum()).all()
    assert 0 < right.sum() < 40


def test_bridge_substitution_has_both_readings(shipped):
    model = shipped("lmc")
    pairs = model.kg.bridge_pairs(20)
    grid = li.bridge_substitution(model, pairs)
    for reading, site in (
        ("bridge token", Site("resid", pos=1)),
        ("memory input", Site("memory_in", pos=-1)),
    ):
        result = li.run(model, pairs.recipient, patch(site.at(step=1), pairs.donor))
        assert (
            grid.sel(metric="changed", reading=reading, step=1).to_numpy().tolist()
            == (~result.correct).tolist()
        )
    assert li.bridge_substitution(shipped("loop"), pairs).sizes == {
        "metric": 2,
        "reading": 1,
        "step": 4,
        "query": 20,
    }


@pytest.mark.parametrize("m", [None, 1])
def test_the_largest_activation_is_a_second_choice_of_layer(shipped, m):
    model = shipped("loop")
    facts = model.kg.facts[:40]
    hidden = li.run(model, facts, record="neuron")["neuron"][:, :, -1]
    expected = hidden.abs().topk(m or 4).values.norm(dim=2).argmax(dim=1).tolist()
    assert [each.layer for each in li.locate(model, facts, choose="largest", m=m)] == expected
    assert [each.layer for each in li.locate(model, facts, m=m)] != expected
    edits = li.edit_row(model, facts[:5], "e127", choose="largest", m=m, strength=1)
    assert edits.table["layer"].tolist() == expected[:5]
    with pytest.raises(ValueError, match="Did you mean 'largest'"):
        li.locate(model, facts, choose="large")
