from collections import Counter

import pytest
import torch

import lmc_interp as li
from lmc_interp import Rate
from tests.helpers import last_logits


def answers(model, queries):
    """A plain forward pass, scored as the paper does."""
    vocab, logits = model.kg.vocab, last_logits(model, queries)
    rows = zip(queries, logits, strict=True)
    return [
        vocab.names[(row if len(q.split()) == 2 else row[: vocab.n_entities]).argmax()]
        for q, row in rows
    ]


def by_hand(model, edit, hop, unrelated, others=()):
    """C.3 for one edit, with dictionaries and really edited weights: {(measure, hit): count}."""
    kg, [fact], [to], edited = model.kg, edit.facts, edit.to, li.bake(model, edit)
    key, old = (fact.head, fact.relation), {(f.head, f.relation): f.tail for f in kg.facts}
    new, ood = (
        old | {key: to},
        {pair for pair, is_ood in zip(old, kg.is_ood, strict=True) if is_ood},
    )
    if any(answers(m, [fact.query]) != [fact.tail] for m in (model, *others)):
        return Counter()
    if answers(edited, [fact.query]) != [to]:
        return Counter({("direct", False): 1})
    counts = Counter({("direct", True): 1})
    queries = {split: kg.split(split).text for split in ("train", "id", "ood")}
    queries["mixed"] = [
        f"{entity} {first} {second}"
        for (entity, first), bridge in old.items()
        for second in kg.vocab.relations
        if (bridge, second) in old
        and key in ood
        and ((entity, first) in ood) != ((bridge, second) in ood)
    ]
    for split, texts in queries.items():
        for query in texts:
            entity, first, second = query.split()
            new_hop = (new[entity, first], second)
            if hop == 2 and (entity, first) == key:
                continue
            if ((entity, first) if hop == 1 else (old[entity, first], second)) != key:
                continue
            before = old[old[entity, first], second]
            if new.get(new_hop, before) == before or (new_hop in ood and key not in ood):
                continue
            if all(answers(m, [query]) == [before] for m in (model, *others)):
                [after] = answers(edited, [query])
                counts.update(
                    [
                        (f"strong, {split}", after == new[new_hop]),
                        (f"weak, {split}", after != before),
                    ]
                )
    for query, before, after in zip(
        unrelated, answers(model, unrelated), answers(edited, unrelated), strict=True
    ):
        entity, first, *second = query.split()
        if key not in [(entity, first), (old[entity, first], *second)]:
            counts[f"unrelated {1 + len(second)}-hop", before != after] += 1
    if edit.terms.component == "memory":
        queries = [f.query for f in li.co_residents(model, fact)["fact"]]
        counts.update(
            ("co-resident", a != b)
            for a, b in zip(answers(model, queries), answers(edited, queries), strict=True)
        )
    return counts


@pytest.mark.parametrize("hop", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_batched_propagation_equals_one_baked_edit_at_a_time(trained, shipped, hop):
    kg = trained.kg
    chosen = [li.sample_edits(kg, 2, split=split, seed=hop) for split in ("id", "ood")]
    facts, tails = ([item for pair in chosen for item in pair[side]] for side in (0, 1))
    edits = li.edit_row(trained, facts, tails, overshoot=3)
    unrelated = [facts[0].query, *(kg.split("atomic")[::40] + kg.split("id")[::80]).text]
    others = [shipped("loop")] if hop == 1 else []
    summary = li.propagation(
        trained, edits, hop=hop, unrelated=unrelated, shared_with=others
    ).summary
    counts = sum((by_hand(trained, edit, hop, unrelated, others) for edit in edits), Counter())
    for measure, row in summary.drop(["strong", "weak"]).iterrows():
        assert (row["hits"], row["total"] - row["hits"]) == (
            counts[measure, True],
            counts[measure, False],
        )
    assert (
        summary.loc["strong", "total"] == summary.filter(like="strong, ", axis=0)["total"].sum() > 0
    )


def test_every_candidate_probe_is_counted_or_excluded(shipped):
    model = shipped("lmc")
    report = li.propagation(model, li.edit_row(model, *li.sample_edits(model.kg, 20)))
    assert report.strong.total + report.excluded["probe"].sum() == 20 * 16
    probes = report.table.query("kind == 'probe'")
    assert all(
        q.startswith(report.facts[e].query)
        for q, e in zip(probes["query"], probes["edit"], strict=True)
    )
    leakage = report.leakage()
    assert Rate(leakage["hits"].sum(), leakage["total"].sum()) == report.co_resident


def test_facts_that_the_model_never_knew_give_no_rate(lmc):
    known = li.run(lmc, lmc.kg.split("atomic")).correct
    fact = lmc.kg.facts[known.tolist().index(False)]
    edit = li.edit_row(lmc, fact, "e0" if fact.tail != "e0" else "e1", strength=9.0)
    report = li.propagation(lmc, edit)
    assert report.direct == report.strong == report.unrelated_1hop == Rate(0, 0)
    assert report.excluded["direct", "wrong before"] == 1
    assert report.summary["rate"].isna().all()
    assert li.propagation(lmc, edit, only_correct=False).direct.total == 1


def test_a_study_under_the_users_hook_is_still_cut_to_the_budget(shipped):
    model, sizes = li.bake(shipped("lmc")), []
    edits = li.edit_row(model, *li.sample_edits(model.kg, 10))
    expected = li.propagation(model, edits)
    model.add_hook("hook_embed", lambda x, hook: sizes.append(len(x)))
    with li.memory_budget(2):
        assert li.propagation(model, edits).summary.equals(expected.summary)
    assert max(sizes) < 300 < expected.unrelated_1hop.total


def test_a_restricted_edit_is_measured_as_restricted(shipped):
    model = shipped("lmc")
    edits = li.edit_row(model, *li.sample_edits(model.kg, 20))
    assert li.propagation(model, edits.at(pos=1), co_resident=False).direct.hits == 20
    assert li.propagation(model, edits.at(scale=0), co_resident=False).direct.hits == 0


@pytest.mark.parametrize(("cell", "width"), [("lmc", "d_expert"), ("dense", "d_mlp")])
def test_whitening_moves_fewer_other_facts_than_the_plain_rank_one_write(shipped, cell, width):
    model = shipped(cell)
    facts, tails = li.sample_edits(model.kg, 30)
    plain = li.edit_row(model, facts, tails, m=getattr(model.config, width))
    whitened = li.edit_whitened(model, facts, tails)
    others = model.kg.split("atomic")[::3]
    plain, whitened = (
        li.propagation(model, e, unrelated=others, co_resident=False) for e in (plain, whitened)
    )
    assert whitened.direct == Rate(30, 30)
    assert whitened.unrelated_1hop.hits < plain.unrelated_1hop.hits / 2


@pytest.mark.thorough
def test_a_joint_edit_holds_all_its_facts_and_is_measured_as_one(trained):
    kg, (facts, tails) = trained.kg, li.sample_edits(trained.kg, 20)
    joint = li.edit_jointly(trained, facts, tails, preserve=kg.split("atomic"), refine=1)
    baked = li.bake(trained, joint)
    assert answers(baked, [fact.query for fact in facts]) == tails
    report = li.propagation(trained, joint, unrelated=kg.split("atomic"))
    others = [fact.query for fact in kg.facts if fact not in facts]
    moved = [a != b for a, b in zip(answers(trained, others), answers(baked, others), strict=True)]
    assert (report.direct, report.unrelated_1hop) == (Rate(20, 20), Rate.of(moved))
    new = {f.query: f.tail for f in kg.facts} | {
        f.query: to for f, to in zip(facts, tails, strict=True)
    }
    probes = report.table.query("kind == 'probe' and excluded.isna()")
    assert probes["after"].tolist() == answers(baked, probes["query"].tolist())
    for query, expected in zip(probes["query"], probes["expected"], strict=True):
        first, _, second = query.rpartition(" ")
        assert expected == new[f"{new[first]} {second}"]


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*did not reach direct success")
def test_refining_wins_back_held_out_answers_and_keeps_the_writes(shipped):
    model = shipped("lmc")
    facts, tails = li.sample_edits(model.kg, 150, seed=9)
    site, queries = li.Site("memory", step=0, pos=-1), [fact.query for fact in facts]
    moved, writes = [], []
    for rounds in (0, 2):
        joint = li.edit_jointly(model, facts, tails, refine=rounds)
        report = li.propagation(model, joint, unrelated=model.kg.split("id"), co_resident=False)
        moved.append(report.unrelated_2hop.hits)
        dominant_only = li.patch(li.Site("expert_weights", step=0), torch.tensor([1.0, 0.0]))
        writes.append(li.run(model, queries, joint.at(pos=-1), dominant_only, record=site)[site])
    assert moved[1] < 0.7 * moved[0]
    assert (writes[1] - writes[0]).norm(dim=1).median() < 0.02 * writes[0].norm(dim=1).median()


def test_sampled_edits_are_seeded_nested_and_have_probes(shipped):
    model = shipped("lmc")
    facts, tails = li.sample_edits(model.kg, 30, split="id")
    assert li.sample_edits(model.kg, 10, split="id") == (facts[:10], tails[:10])
    assert li.sample_edits(model.kg, 30, split="id", seed=1)[0] != facts
    table = li.propagation(
        model, li.edit_row(model, facts, tails), unrelated=0, co_resident=False
    ).table
    assert (
        table.query("split == 'id' and excluded.isna()")["edit"].nunique() == len(set(facts)) == 30
    )
    assert set(li.sample_edits(model.kg, 5, among=facts, seed=2)[0]) < set(facts)
    with pytest.raises(ValueError, match="Found only"):
        li.sample_edits(model.kg, 5000)


def test_bad_calls_name_their_cause(lmc, shipped):
    edit = li.edit_row(lmc, *li.sample_edits(lmc.kg, 2), strength=1.0)
    with pytest.raises(ValueError, match="Choose from: 1, 2"):
        li.propagation(lmc, edit, hop=3)
    with pytest.raises(ValueError, match="same graph"):
        li.propagation(lmc, edit, shared_with=[shipped("lmc")])
    with pytest.raises(TypeError, match="Expected an edit"):
        li.propagation(lmc, li.memory_off())
    with pytest.raises(ValueError, match="Choose from: train, id, ood"):
        li.propagation(lmc, edit).rate("strong", "test")
