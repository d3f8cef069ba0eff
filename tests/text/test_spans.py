"""Positions by name, and what is built on them: traces, the lens, and chains."""

import numpy as np
import pytest
import torch

import lmc_interp as li
from lmc_interp import ALL, SUBJECT, Chain, Fact, Site, patch
from tests.families import ids, tiny_language_model
from tests.helpers import close, differ
from tests.plain_hooks import Plain, set_at

pytestmark = pytest.mark.usefixtures("always_resuming")

FACTS = [
    Fact("w9 w10 w11 w12", "w5 {} w6 w7 w8 w4", "w20 w21"),
    Fact("w13", "{} w14", "w22"),
    Fact("w15 w16", "w17 w18 {} w19", "w23"),
]
SUBJECTS = [[1, 2, 3, 4], [0], [2, 3]]


@pytest.fixture(scope="module")
def llama():
    return tiny_language_model()


@pytest.fixture(scope="module")
def plain():
    return Plain("llama")


@pytest.mark.parametrize(
    ("pos", "expected"),
    [
        (SUBJECT, SUBJECTS),
        (SUBJECT[-1], [[4], [0], [3]]),
        (SUBJECT[1:-1], [[2, 3], [], []]),
        (SUBJECT.after[0], [[5], [1], [4]]),
        (SUBJECT.before, [[0], [], [0, 1]]),
        (li.span(["w6 w7", "w14", "w17"]), [[5, 6], [1], [0]]),
    ],
    ids=repr,
)
def test_a_span_selects_its_tokens_in_each_prompt(llama, plain, pos, expected):
    scores = li.score(
        llama, FACTS, li.ablate(Site("mlp", layer=0, pos=pos)), metric=li.log_probability()
    )
    for fact, positions, score in zip(FACTS, expected, scores, strict=True):
        change = ("mlp", 0, set_at(positions, 0))
        close(score, plain.log_probability(ids(fact.query), ids(fact.tail), [change]), 1e-4)


def test_a_donors_subject_may_stand_elsewhere(llama, plain):
    donors, site = [*FACTS[1:], FACTS[0]], Site("resid", layer=0, pos=SUBJECT[-1])
    logits = li.run(llama, FACTS, patch(site, donors)).answer_logits
    donated = plain.read(ids(FACTS[1].query), "resid", 0)[0]
    close(
        logits[0], plain.logits(ids(FACTS[0].query), [("resid", 0, set_at(4, donated))])[-1], 1e-4
    )
    with pytest.raises(ValueError, match=r"do not line up.*'w13 w14'"):
        li.run(llama, FACTS, patch(site.at(pos=SUBJECT), donors))


def test_a_span_is_found_in_token_ids_and_in_a_graphs_queries(llama, lmc):
    batch = llama.tokenizer(["w5 w9 w7", "w9 w8"], padding=True, return_tensors="pt")
    for model, queries, named, numbered in (
        (llama, batch, li.span("w9")[0], li.per_query([1, 0])),
        (lmc, ["e0 r1 r2", "e1 r3"], SUBJECT[-1], 0),
    ):
        sites = [Site("resid", layer=1, pos=pos) for pos in (named, numbered)]
        result = li.run(model, queries, record=sites)
        close(result[sites[0]], result[sites[1]])


@pytest.mark.parametrize(
    ("query", "pos", "message"),
    [
        ("w5 w6", li.span("w7"), "'w7' is not in the prompt 'w5 w6'"),
        ("w50 w6", li.span("w5"), "'w50 w6', except within a longer word"),
        ("w5 w6 w5", li.span("w5"), "in the prompt 'w5 w6 w5' 2 times"),
        ("w5 w6", SUBJECT, "'w5 w6' does not say where its SUBJECT is"),
        (FACTS[1], SUBJECT[1], r"'w13 w14' has no SUBJECT\[1\]"),
        (Fact("w5", "{} w6 {}", "w7"), SUBJECT, "'w5 w6 w5' has its SUBJECT more than once"),
        (Fact("w5", "w5 w6", "w7"), -1, "Write {} in place of 'w5'"),
        (Fact("w5", "{subject} w6", "w7"), -1, "Write {} in place of 'w5'"),
    ],
)
def test_a_missing_or_ambiguous_span_names_its_prompt(llama, query, pos, message):
    with pytest.raises(ValueError, match=message):
        li.run(llama, query, li.ablate(Site("mlp", pos=pos)))


def test_a_grid_of_prompts_of_different_lengths_ends_together_and_has_their_tokens(llama):
    metric = li.log_probability("w20")
    for grid_of in (
        lambda q: li.sweep(
            llama, q, li.ablate("mlp"), over={"layer": ALL, "pos": ALL}, metric=metric
        ),
        lambda q: li.logit_lens(llama, q, metric=metric),
    ):
        grid = grid_of(FACTS)
        for row, fact in enumerate(FACTS):
            words = fact.query.split()
            own = grid.isel(query=row)
            close(own.values[:, -len(words) :], grid_of(fact).values[..., 0], 1e-4)
            assert np.isnan(own.values[:, : -len(words)]).all()
            assert own["token"].values.tolist() == [""] * (9 - len(words)) + words


def test_a_trace_equals_plain_hooks_cell_by_cell(llama, plain):
    trace = li.causal_trace(llama, FACTS, ["resid", "mlp"], window=3, samples=2, seed=5)
    std = 3 * float(plain.model.get_input_embeddings().weight.data.std())

    def by_hand(row, component, layers, positions):
        fact, chances = FACTS[row], []
        tokens = ids(fact.query)
        for seed in (5, 6):
            noisy = patch(Site("embed", pos=SUBJECT), li.noise(std, seed))
            embedded = li.run(llama, fact, noisy, record="embed")["embed"][0, SUBJECTS[row]]
            for pos in positions:
                changes = [("embed", None, set_at(SUBJECTS[row], embedded))]
                for layer in layers:
                    clean = plain.read(tokens, component, layer)[pos]
                    changes.append((component, layer, set_at(pos, clean)))
                chances.append(plain.log_probability(tokens, ids(fact.tail), changes).exp())
        return torch.stack(chances).mean()

    for row, site, layer, group, layers, positions in [
        (0, "resid", 1, "middle subject tokens", [1], [2, 3]),
        (0, "mlp", 0, "last subject token", [0, 1], [4]),
        (0, "mlp", 1, "further tokens", [0, 1, 2], [6, 7]),
        (1, "resid", 0, "first subject token", [0], [0]),
        (2, "mlp", 2, "first subsequent token", [1, 2], [4]),
        (2, "resid", 1, "last token", [1], [4]),
    ]:
        cell = trace.sel(site=site, layer=layer, pos=group)[row]
        close(cell.item() / by_hand(row, site, layers, positions), 1, 1e-3)
        close(cell["corrupted"].item() / by_hand(row, site, [], [0]), 1, 1e-3)
    assert trace.sel(pos="middle subject tokens").isnull().any(
        ["site", "layer"]
    ).values.tolist() == [
        False,
        True,
        True,
    ]


def test_noise_has_samples_and_ignores_the_batch_at_a_pattern_too(llama):
    site, prompt = Site("embed", pos=0), FACTS[1].query
    seeds = li.noise(1, li.per_query([0, 1, 0]))
    drawn = li.run(llama, [prompt] * 3, patch(site, seeds), record=site)[site]
    close(drawn[0], drawn[2])
    differ(drawn[0], drawn[1])
    metric = li.logit_diff(7, 9)
    swept = li.sweep(llama, prompt, patch(site, li.noise(1)), over={"seed": [0, 1]}, metric=metric)
    close(
        swept.values[:, 0],
        li.score(llama, [prompt] * 3, patch(site, seeds), metric=metric)[:2],
        1e-5,
    )
    with pytest.raises(TypeError, match="sweep over 'seed'"):
        li.noise(1, [0, 1])
    noisy = patch(Site("pattern", layer=1), li.noise(1))
    close(*(li.score(llama, q, noisy, metric=metric)[-1] for q in (FACTS[:2], prompt)), 1e-4)


def chain(head, bridge, tail):
    return Chain(Fact(head, "{} w6", bridge), Fact(bridge, "w7 {} w8", tail), "w5 {} w4")


def test_hop_steps_reads_a_chains_bridge_at_the_end_of_its_mention(llama, plain):
    tokens = ids("w7 w5 w9 w10 w4 w8")

    def lens(layer, pos):
        resid = plain.read(tokens, "resid", layer)
        return int(plain.logits(tokens, [("resid", 2, lambda _: resid)])[pos].argmax())

    bridges, answers = ([lens(layer, pos) for layer in range(3)] for pos in (4, 5))
    chains = [chain("w9 w10", f"w{bridges[1]}", f"w{answers[2]} w5"), chain("w9", "w63", "w63")]
    table = li.hop_steps(llama, chains)
    assert table.loc[0, "query"] == "w7 w5 w9 w10 w4 w8"
    assert table.loc[0, "first_hop_layer"] == bridges.index(bridges[1])
    assert table.loc[0, "second_hop_layer"] == answers.index(answers[2])
    assert table.loc[1].isna().sum() == 4


def test_bridge_substitution_swaps_the_end_of_the_mention(llama, plain):
    own, donor = ids("w7 w5 w9 w10 w4 w8"), ids("w7 w5 w30 w4 w8")
    [old], [new] = plain.greedy(own, 1), plain.greedy(donor, 1)
    sides = chain("w9 w10", "w11", f"w{old}"), chain("w30", "w12", f"w{new}")
    grid = li.bridge_substitution(llama, li.Pairs(*(li.queries(llama, side) for side in sides)))
    swaps = [("resid", n, set_at(4, plain.read(donor, "resid", n)[3])) for n in range(3)]
    after = [plain.greedy(own, 1, [swap])[0] for swap in swaps]
    assert grid.sel(metric="changed").values.ravel().tolist() == [a != old for a in after]
    assert grid.sel(metric="flipped").values.ravel().tolist() == [a == new for a in after]
    assert len(set(after)) > 1


def test_a_chain_must_be_one(llama):
    with pytest.raises(ValueError, match="form no chain"):
        Chain(FACTS[0], FACTS[1])
    with pytest.raises(ValueError, match="needs a `mention`"):
        li.run(llama, Chain(Fact("w9", "{} w6", "w13"), FACTS[1]))
    with pytest.raises(ValueError, match="'w5 w6' does not say what its hops are"):
        li.hop_steps(llama, "w5 w6")
