"""Graphs with several tails and uneven degrees, and chains of three hops."""

import numpy as np
import pytest
import torch

import lmc_interp as li
from lmc_interp import Fact
from lmc_interp.cli import main
from lmc_interp.training.batches import Batches, Packing, unpacked
from lmc_interp.training.objective import Objective
from tests.helpers import close, last_logits, lively, tiny_config, tiny_graph


def uneven_triples():
    drawn = np.random.default_rng(0).integers([20, 8, 22], size=(130, 3))
    triples = [(f"town {h}", f"road {r}", f"town {t}") for h, r, t in drawn]
    return [*triples, ("<b>island</b>", "road 0", "NA"), ("<b>island</b>", "road 0", "007")]


@pytest.fixture(scope="module")
def uneven():
    return li.KnowledgeGraph.from_triples(uneven_triples(), min_ood_queries=5)


def walk(kg, query, new_tails=None):
    """The facts that a query passes through, found from the names alone."""
    reached, *relations = kg.vocab.decode(query.tokens[0].tolist())
    for relation in relations:
        [fact] = [f for f in kg.facts if (f.head, f.relation) == (reached, relation)]
        reached = (new_tails or {}).get(fact, fact.tail)
        yield fact, reached


@pytest.mark.parametrize("generated", [False, True])
def test_chains_use_single_valued_facts_of_their_own_kind(generated):
    settings = {"hops": 3, "min_ood_queries": 12, "phi": 2}
    kg = li.generate_graph(16, 6, 4, **settings)
    kg = kg if generated else li.KnowledgeGraph.from_triples(uneven_triples(), **settings)
    ood = {fact for fact, is_ood in zip(kg.facts, kg.is_ood, strict=True) if is_ood}
    everything = [text for name in kg.chains for text in kg.split(name).text]
    assert len(set(everything)) == len(everything)
    for name in kg.chains:
        queries = kg.split(name)[:40]
        assert kg.split_of(queries.tokens).eq(["tr", "id", "oo"].index(name[:2])).all()
        for query in queries:
            facts = [fact for fact, _ in walk(kg, query)]
            assert {fact in ood for fact in facts} == {name.startswith("ood")}
            assert kg.vocab.decode(query.answers) == [facts[-1].tail]
    assert set(kg.split("train-3")[:, :3].text) <= set(kg.split("train").text)


def test_the_summary_counts_what_there_is(uneven):
    tails = {}
    for head, relation, tail in uneven_triples():
        tails.setdefault((head, relation), set()).add(tail)
    summary = uneven.summary
    assert summary["facts"] == len(set(uneven_triples()))
    assert summary["single-valued facts"] == sum(len(each) == 1 for each in tails.values())
    assert summary["pairs with several tails"] == sum(len(each) > 1 for each in tails.values())
    n_id = summary["single-valued facts"] - summary["OOD facts"]
    assert summary["φ available"] == round(
        (summary["train queries"] + summary["id queries"]) / n_id, 2
    )


def test_any_tail_is_right_and_none_can_be_edited(uneven):
    model, query = lively(tiny_config("lmc"), uneven), ("<b>island</b>", "road 0")
    for name, right in (("NA", 1), ("007", 1), ("town 3", 0)):
        forced = li.patch(
            "ln_final.hook_normalized",
            50 * model.W_E[uneven.vocab.token(name)] / model.ln_final.weight,
        )
        result = li.run(model, query, forced)
        assert result.names == [name]
        assert result.accuracy.hits == li.accuracy(model, query, forced).hits == right
    with pytest.raises(ValueError, match="has several tails"):
        li.edit_row(model, Fact(*query, "NA"), to="town 3")
    assert uneven.is_single[uneven.rows_of(li.sample_edits(uneven, 10)[0])].all()


@pytest.mark.parametrize(
    "kg",
    [
        li.KnowledgeGraph.from_triples(uneven_triples(), hops=3),
        li.KnowledgeGraph.from_triples([("a", "r", "b"), ("a", "r", "c"), ("d", "r", "b")]),
        li.generate_graph(12, 6, 4, phi=2, min_ood_queries=4, hops=3),
    ],
)
def test_batches_hold_every_fact_and_only_trained_chains(kg):
    batches, seen = Batches(kg, Packing(groups=64, compositions=2, extra_facts=2), 0, "cpu"), set()
    for batch in (batches[step] for step in range(12)):
        seen |= set(zip(unpacked(batch, kg).text, kg.vocab.decode(batch.answers), strict=True))
    facts = {(fact.query, fact.tail) for fact in kg.facts}
    chains = [kg.split(name) for name in kg.chains if name.startswith("train")]
    trained = {
        pair for q in chains for pair in zip(q.text, kg.vocab.decode(q.answers), strict=True)
    }
    assert facts <= seen <= facts | trained
    assert len(seen - facts) >= len(trained) / 2
    model, recipe = lively(tiny_config("lmc"), kg), li.Recipe(model="lmc", steps=1)
    close(Objective(model, recipe).logits(batch)[-1], last_logits(model, unpacked(batch, kg)))


@pytest.mark.parametrize("hop", [1, 2, 3])
def test_three_hop_probes_expect_what_the_edit_implies(hop):
    kg = tiny_graph()
    model, ([fact], [tail]) = lively(tiny_config("lmc"), kg), li.sample_edits(kg, 1, seed=1)
    edit = li.edit_row(model, fact, to=tail, strength=1.0)
    table = li.propagation(model, edit, hop=hop, hops=3, only_correct=False).table
    probes = table[(table["kind"] == "probe") & table["excluded"].isin([np.nan, "edit failed"])]
    assert len(probes) > 3
    for query, expected in zip(probes["query"], probes["expected"], strict=True):
        path = list(walk(kg, kg.queries(query), {fact: tail}))
        assert (len(path), path[hop - 1][0], path[-1][1]) == (3, fact, expected)


@pytest.mark.filterwarnings("ignore:.*did not reach direct success")
def test_a_model_trained_on_a_file_works_with_the_primitives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "roads.tsv").write_text("\n".join(map("\t".join, uneven_triples())))
    (tmp_path / "mine.toml").write_text(
        'base = "quick"\ngroups = 32\nwarmup_steps = 5\nlr = 0.02\nweight_decay = 0.1\n'
        "config = { d_model = 32, n_experts = 4, layers_per_step = 1, n_steps = 2 }"
    )
    with pytest.warns(UserWarning, match="too little to expect grokking: φ is"):
        main(["train", "mine.toml", "--graph", "roads.tsv", "--steps", "150", "--edit-study"])
    assert (tmp_path / "runs/mine/seed-0/edit-study.csv").exists()
    model = li.load("runs/mine/seed-0")
    kg = model.kg
    assert kg == li.KnowledgeGraph.from_file("roads.tsv")
    assert li.accuracy(model, kg.split("atomic")).value > 0.95
    assert li.run(model, ("<b>island</b>", "road 0")).names[0] in ("NA", "007")
    facts, tails = li.sample_edits(kg, 5)
    for editor in (li.edit_row, li.edit_whitened, li.edit_rome, li.edit_jointly):
        assert li.propagation(model, editor(model, facts, to=tails)).direct.hits >= 4
    chains = kg.split("train")
    assert li.locate(model, kg.facts[0]).fact == kg.facts[0]
    assert len(li.routing(model)) == len(kg.facts)
    assert len(li.confident_facts(model, split="train"))
    assert li.reuse(model, chains)["total"].max() == len(li.hop_steps(model, chains))
    assert li.causal_trace(model, chains[:3]).notnull().all()
    assert li.interchange(model, kg.bridge_pairs(5, split="train")).notnull().any()
    close(
        li.run(model, facts[0].query).answer_logits,
        last_logits(model, torch.tensor(kg.vocab.encode(facts[0].query))),
        1e-4,
    )
