"""Answers of several tokens, with aliases. Each word is one token of the tiny tokenizer."""

import pytest
import torch

import lmc_interp as li
from lmc_interp import ALL, Fact, Site, patch
from tests.families import WORDS, ids, tiny_bridge, tiny_language_model
from tests.helpers import close, lively, tiny_config
from tests.plain_hooks import Plain, set_at

pytestmark = pytest.mark.usefixtures("always_resuming")

PROMPTS = ["w5 w9 w12 w7", "w8 w21", "w5 w30 w6"]
DONORS = ["w5 w9 w40 w7", "w13 w21", "w6 w30 w6"]
ANSWERS = ["w20 w21 w22", "w33", "w40 w5"]


@pytest.fixture(scope="module")
def llama():
    return tiny_language_model()


@pytest.fixture(scope="module")
def plain():
    return Plain("llama")


def by_hand(plain, answers, changes_of=lambda row: ()):
    pairs = enumerate(zip(PROMPTS, answers, strict=True))
    return torch.stack(
        [plain.log_probability(ids(p), ids(a), changes_of(n)) for n, (p, a) in pairs]
    )


def written(plain, prompt, count):
    return " ".join(WORDS[token] for token in plain.greedy(ids(prompt), count))


@pytest.mark.parametrize("budget", [0.005, 256])
@pytest.mark.parametrize("make", [tiny_language_model, tiny_bridge])
def test_every_metric_takes_the_whole_answer(make, budget, plain):
    model, others = make("llama"), ["w9", "w10 w11", "w12 w13 w14 w15"]
    queries = li.queries(model, tiny_language_model().tokenizer(PROMPTS))
    metrics = {
        "log": li.log_probability(ANSWERS),
        "plain": li.probability(ANSWERS),
        "gap": li.logit_diff(ANSWERS, others),
    }
    with li.memory_budget(budget):
        scores = li.score(model, queries, metric=metrics)
    expected = by_hand(plain, ANSWERS)
    close(scores["log"], expected, 1e-4)
    close(scores["plain"].log(), expected, 1e-4)
    close(scores["gap"], expected - by_hand(plain, others), 1e-4)


def test_an_answer_is_said_if_greedy_generation_starts_with_it(llama, plain):
    said = [written(plain, prompt, 3) for prompt in PROMPTS]
    ends_wrongly = [f"{answer} w63 w62" for answer in said]
    assert li.score(llama, PROMPTS, metric=li.flips_to(said)).all()
    assert not li.score(llama, PROMPTS, metric=li.flips_to(ends_wrongly)).any()
    assert li.score(llama, PROMPTS, metric=li.changes_from(ends_wrongly)).all()
    facts = [Fact("w5", "{} w9 w12 w7", said[0]), Fact("w8", "{} w21", ends_wrongly[1])]
    assert li.run(llama, facts).correct.tolist() == [True, False]
    assert li.accuracy(llama, facts) == li.Rate(1, 2)
    assert li.score(llama, facts, metric=lambda result: result.correct).tolist() == [1, 0]


def test_any_alias_may_be_said_and_the_likeliest_is_scored(llama, plain):
    said = written(plain, PROMPTS[1], 2)
    fact = Fact("w8", "{} w21", "w50 w51 w52", aliases=["w60", said])
    each = [plain.log_probability(ids(PROMPTS[1]), ids(answer)) for answer in fact.answers]
    assert li.score(llama, fact).tolist() == [1]
    assert li.score(llama, Fact("w8", "{} w21", "w50 w51 w52", aliases=["w60"])).tolist() == [0]
    close(li.score(llama, fact, metric=li.log_probability()), [max(each)], 1e-4)
    close(li.score(llama, fact, metric=li.log_probability({*fact.answers})), [max(each)], 1e-4)


@pytest.mark.parametrize("component", ["resid", "mlp", "head", "k", "pattern"])
def test_a_sweep_counts_positions_within_the_prompt(llama, plain, component):
    over, metric = {"layer": ALL, "pos": [0, -1]}, li.log_probability(ANSWERS)
    grid = li.sweep(llama, PROMPTS, patch(component, DONORS), over=over, metric=metric)
    for layer, pos in ((0, 0), (1, -1), (2, -1)):

        def swap(row, layer=layer, pos=pos):
            donated = plain.read(ids(DONORS[row]), component, layer)
            where = (pos % len(donated), ..., slice(donated.shape[-1]))
            return [(component, layer, set_at(where, donated[pos]))]

        close(grid.sel(layer=layer, pos=pos).values, by_hand(plain, ANSWERS, swap), 1e-4)


def test_a_change_without_a_position_covers_the_answer_too(llama, plain):
    silence, metric = li.ablate(Site("mlp", layer=1)), li.log_probability(ANSWERS)
    expected = by_hand(plain, ANSWERS, lambda _: [("mlp", 1, torch.zeros_like)])
    for change in (silence, li.intervene(silence.site, torch.zeros_like)):
        close(li.score(llama, PROMPTS, change, metric=metric), expected, 1e-4)
        with li.applied(llama, change):
            close(li.score(llama, PROMPTS, metric=metric), expected, 1e-4)


def test_a_recording_holds_the_prompt_alone(llama):
    fact, site = Fact("w8", "{} w21", "w50 w51 w52"), Site("resid", layer=1)
    close(*(li.run(llama, query, record=site)[site] for query in (fact, fact.query)))


def test_an_edit_writes_where_the_new_answer_parts_from_the_old(llama, plain):
    first, second = written(plain, "w5 w13 w7", 2).split()
    fact, new = Fact("w5", "{} w13 w7", f"{first} {second}"), f"{first} w41"
    edit = li.edit_row(llama, fact, to=new, key_at=Site("mlp", layer=1))
    assert li.generate(llama, fact, edit, max_new_tokens=2) == [f" {new}"]
    report = li.propagation(llama, edit)
    assert report.direct == li.Rate(1, 1)
    assert report.table.loc[0, ["before", "after"]].tolist() == [fact.tail, new]


def test_any_of_a_graphs_several_tails_counts(tmp_path):
    rows = [f"e{h}\tr\te{t}" for h in range(6) for t in range(6) if t != (h + 1) % 6]
    (tmp_path / "facts.tsv").write_text("\n".join(rows))
    kg = li.KnowledgeGraph.from_file(tmp_path / "facts.tsv")
    model, queries = lively(tiny_config("dense"), kg), kg.split("atomic")
    right = li.score(model, queries)
    close(li.score(model, queries, metric=li.flips_to(queries)), right)
    first_tails_alone = li.score(model, queries, metric=li.flips_to(queries.answers))
    assert first_tails_alone.sum() < right.sum()


@pytest.mark.parametrize(
    ("prompt", "answer", "message"),
    [
        ("w5 w6", "zebra", "'zebra' cannot be tokenised after 'w5 w6'"),
        ("w5 w6", "", "cannot be tokenised after 'w5 w6'"),
        ("w7 " * 33, "w5", r"The query 'w7 w7 .* has 33 tokens; the limit is 32"),
        ("w7 " * 31, "w5 w5 w5", r"The query 'w7 w7 .* need 33 tokens"),
    ],
)
def test_an_error_names_the_prompt(llama, prompt, answer, message):
    with pytest.raises(ValueError, match=message):
        li.score(llama, ["w4", prompt], metric=li.probability(["w4", answer]))
