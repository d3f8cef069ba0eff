import pytest
import torch

import lmc_interp as li
from lmc_interp.data.vocabulary import Vocabulary
from tests.helpers import tiny_graph


def hops_of(kg, split):
    """The two facts of each query, found from the names alone."""
    facts = {(fact.head, fact.relation): fact for fact in kg.facts}
    for entity, first, second in map(str.split, kg.split(split).text):
        yield facts[entity, first], facts[facts[entity, first].tail, second]


def test_the_papers_graph_has_the_papers_sizes():
    kg = li.generate_graph(2000, 200, 20)
    assert (len(kg.vocab), len(kg.triples), int(kg.is_ood.sum())) == (2202, 40_000, 2000)
    assert len(kg.split("train")) == round(12.6 * 38_000)
    assert kg.triples[:, 0].bincount().eq(20).all()
    assert len(kg.triples[:, :2].unique(dim=0)) == 40_000


@pytest.mark.parametrize("seed", range(3))
def test_no_ood_fact_is_in_a_training_composition(seed):
    kg = li.generate_graph(seed=seed)
    ood = {fact for fact, is_ood in zip(kg.facts, kg.is_ood, strict=True) if is_ood}
    for split in ("train", "id"):
        assert not any(ood.intersection(hops) for hops in hops_of(kg, split))
    assert all(ood.issuperset(hops) for hops in hops_of(kg, "ood"))
    assert not set(kg.split("train").text) & set(kg.split("id").text)
    assert 200 <= len(kg.split("ood")) < 220


def test_the_seed_decides_the_graph():
    assert tiny_graph(0) == tiny_graph(0)
    assert tiny_graph(0) != tiny_graph(1)


def test_answers_and_bridges_follow_the_facts(kg):
    queries, hops = kg.split("id"), list(hops_of(kg, "id"))
    assert kg.vocab.decode(queries.answers) == [second.tail for _, second in hops]
    assert kg.vocab.decode(queries.bridges) == [first.tail for first, _ in hops]
    assert kg.vocab.decode(kg.split("atomic").answers) == [fact.tail for fact in kg.facts]


def test_queries_of_mixed_lengths_keep_their_answers(kg):
    atomic, chains = kg.split("atomic")[:3], kg.split("ood")[:2]
    mixed = atomic + chains
    assert mixed.text == atomic.text + chains.text
    assert mixed.answers.tolist() == atomic.answers.tolist() + chains.answers.tolist()
    assert kg.queries(["e0", "r0 e0", "e0 e1 r0"]).answers.tolist() == [-1, -1, -1]


def test_changing_a_split_leaves_the_graph_alone(kg):
    kg.split("ood").tokens.zero_()
    assert kg.split("ood").tokens.any()


def test_bridge_pairs_share_only_the_second_relation(kg):
    pairs = kg.bridge_pairs(40, seed=3)
    recipient, donor = pairs.recipient, pairs.donor
    assert len(set(recipient.text)) == 40
    assert recipient.tokens[:, 2].equal(donor.tokens[:, 2])
    assert (recipient.bridges != donor.bridges).all()
    assert (recipient.answers != donor.answers).all()
    assert kg.bridge_pairs(40, seed=3).donor.text == donor.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda kg: li.generate_graph(10, 4, 5), "cannot exceed the number of relations"),
        (lambda kg: li.generate_graph(64, 16, 8), "Lower phi or raise degree"),
        (lambda kg: li.generate_graph(10**7, 200, 20), "at most 100,000,000"),
        (lambda kg: li.generate_graph(0), "entities must be a whole number"),
        (lambda kg: kg.split("test"), "atomic, train, id, ood"),
        (lambda kg: kg.queries("e0 r99"), "Unknown token 'r99'"),
        (lambda kg: kg.queries(["e0 r1", " "]), "empty"),
        (lambda kg: kg.queries([]), "no queries"),
        (lambda kg: kg.queries(torch.zeros(2, 3)), "must be integers"),
        (lambda kg: kg.queries(tiny_graph(1).split("id")), "another graph"),
        (lambda kg: kg.bridge_pairs(10_000), "has only"),
        (lambda kg: kg.rows_of(tiny_graph(1).facts), "is not a fact of this graph"),
        (lambda kg: li.Pairs(kg.split("id")[:2], kg.split("id")[:3]), "2 recipients but 3 donors"),
        (lambda kg: Vocabulary(["a", "a"], ["r"]), "names two tokens"),
    ],
)
def test_bad_input_names_its_cause(kg, call, message):
    with pytest.raises(ValueError, match=message):
        call(kg)
