import pickle

import pytest
import torch
import torch.nn.functional as F

import lmc_interp as li
from lmc_interp import ALL, Site, edit_row, patch
from tests.helpers import close, differ, last_logits, lively, tiny_config, tiny_graph, weights_hash


@pytest.fixture
def request_(kg):
    """Six facts, and a new tail for each."""
    return li.sample_edits(kg, 6)


def changes(model, edited):
    """What was added to each weight that differs."""
    pairs = zip(model.named_parameters(), edited.parameters(), strict=True)
    return {name: (new - old).detach() for (name, old), new in pairs if not old.equal(new)}


def direction(model, fact, to):
    """Equation 4, from the answer that the model gives."""
    old = last_logits(model, fact.query).argmax()
    return F.normalize(model.W_E[model.to_single_token(to)] - model.W_E[old], dim=0)


def test_the_baked_edit_differs_in_one_row_or_four_columns(trained):
    fact = trained.kg.facts[0]
    location = li.locate(trained, fact)
    [(name, delta)] = changes(trained, li.bake(trained, edit_row(trained, fact, to="e40"))).items()
    rows = delta.any(dim=-1).nonzero().tolist()
    if trained.config.n_experts:
        assert (name, rows) == (
            "blocks.2.memory.values.weight",
            [[location.expert, *location.rows]],
        )
    else:
        assert trained.get_parameter(name) is trained.blocks[location.layer].mlp.W_out
        assert rows == [[row] for row in sorted(location.rows)]
    assert len(rows) == (1 if trained.config.n_experts else 4)


@pytest.mark.parametrize(("m", "step"), [(1, 0), (3, 1), (8, 2)])
def test_the_expert_write_is_equation_5(lmc, request_, m, step):
    fact, to = request_[0][0], request_[1][0]
    edit = edit_row(lmc, fact, to, m=m, key_at=Site("memory", step=step), strength=2.5)
    _, cache = lmc.run_with_cache(fact.query)
    hidden = cache[f"steps.{step}.memory.hook_hidden"][0, -1, 0]
    expert = cache[f"steps.{step}.memory.hook_expert_ids"][0, -1, 0]
    kept = hidden * (hidden.abs() >= hidden.abs().sort().values[-m])
    expected = torch.zeros(5, 8, 16, dtype=torch.float64)
    expected[expert] = 2.5 * torch.outer(kept / kept.norm(), direction(lmc, fact, to))
    [delta] = changes(lmc, li.bake(lmc, edit)).values()
    close(delta, expected)


@pytest.mark.parametrize("layer", [0, 4, 11])
def test_the_column_write_is_equation_6(model, request_, layer):
    fact, to = request_[0][0], request_[1][0]
    edit = edit_row(model, fact, to, key_at=Site("mlp", layer=layer), strength=2.5)
    hidden = model.run_with_cache(fact.query)[1]["post", layer][0, -1]
    kept = hidden * (hidden.abs() >= hidden.abs().sort().values[-4])
    [delta] = changes(model, li.bake(model, edit)).values()
    close(delta, 2.5 * torch.outer(kept / kept.square().sum(), direction(model, fact, to)))


@pytest.mark.parametrize("make", [edit_row, li.edit_whitened])
def test_an_edit_in_run_equals_the_baked_edit_also_with_a_patch(model, kg, request_, make):
    edit = make(model, request_[0][0], request_[1][0], strength=3.0)
    queries, baked = kg.split("atomic") + kg.split("id"), li.bake(model, edit)
    close(li.run(model, queries, edit).answer_logits, last_logits(baked, queries))
    differ(last_logits(baked, queries), last_logits(model, queries))
    with li.applied(model, edit):
        close(last_logits(model, queries), last_logits(baked, queries))
    component = "expert_hidden" if model.config.n_experts else "neuron"
    for site in (Site("resid", step=0, pos=0), Site(component, step=0, pos=-1), Site("mlp", pos=1)):
        fixed = patch(site, li.run(model, queries.tokens.flip(0), record=site)[site])
        expected = li.run(baked, queries, fixed).answer_logits
        close(li.run(model, queries, edit, fixed).answer_logits, expected)
        close(li.run(model, queries, fixed, edit).answer_logits, expected)


@pytest.mark.parametrize("make", [edit_row, li.edit_whitened])
def test_many_edits_equal_one_at_a_time(trained, make):
    facts, tails = li.sample_edits(trained.kg, 4)
    options = {} if make is edit_row else {"preserve": trained.kg.split("atomic")[::4]}
    for edit, fact, to in zip(make(trained, facts, tails, **options), facts, tails, strict=True):
        alone = make(trained, fact, to, **options)
        assert (edit.facts, edit.to) == (alone.facts, alone.to)
        torch.testing.assert_close(
            li.bake(trained, edit).copy_weights(),
            li.bake(trained, alone).copy_weights(),
            atol=1e-3,
            rtol=1e-3,
        )


def test_the_strength_is_the_first_that_succeeds_and_then_up_to_twice_that(shipped):
    model, grid = shipped("lmc"), [0.01 * 1.5**n for n in range(25)]
    facts, tails = li.sample_edits(model.kg, 3)
    first = edit_row(model, facts, tails, strength=grid, overshoot=1)
    for edit, fact, to in zip(first, facts, tails, strict=True):
        at = [li.run(model, fact.query, edit_row(model, fact, to, strength=s)).names for s in grid]
        assert float(edit.strengths) == pytest.approx(grid[at.index([to])])
        assert at[0] == [fact.tail]
    further = edit_row(model, facts, tails, strength=grid)
    factors = (further.table["strength"] / first.table["strength"]).round(2)
    assert factors.max() == 2
    assert {*factors} <= {1, 1.41, 2}


@pytest.mark.thorough
@pytest.mark.parametrize("cell", ["loop", "dense"])
def test_the_default_overshoot_moves_hardly_more_than_none(shipped, cell):
    model = shipped(cell)
    facts, tails = li.sample_edits(model.kg, 60, seed=3)
    first = edit_row(model, facts, tails, overshoot=1)
    edits = first, edit_row(model, facts, tails), first.at(scale=2)
    none, default, blind = (li.propagation(model, each).unrelated_1hop.value for each in edits)
    assert default - none < (blind - none) / 5


def test_a_baked_fact_is_edited_again_and_back(trained):
    fact = trained.kg.facts[0]
    model = li.bake(trained, li.edit_whitened(trained, fact, to="e40"))
    for given, to in ((fact, "e41"), (li.Fact(fact.head, fact.relation, "e41"), fact.tail)):
        edit = li.edit_whitened(model, given, to)
        assert li.propagation(model, edit).direct == li.Rate(1, 1)
        model = li.bake(model, edit)
        assert li.run(model, fact.query).names == [to]
        assert model.history.edits == ((fact.head, fact.relation, to),)


def test_a_graph_takes_new_facts_forgets_and_edits_in_sequence(shipped):
    model = shipped("lmc")
    kg, (facts, tails) = model.kg, li.sample_edits(model.kg, 20)
    unused = next(
        r for r in kg.vocab.relations if r not in {f.relation for f in kg.facts if f.head == "e0"}
    )
    edit = li.edit_jointly(model, facts[:10], tails[:10], refine=0)
    edit = li.edit_jointly(model, li.Fact("e0", unused, "e5"), after=edit, refine=0)
    edit = li.forget(model, facts[10:], after=edit)
    answers = li.run(model, [f"e0 {unused}", *(fact.query for fact in facts)], edit).names
    assert answers[:11] == ["e5", *tails[:10]]
    assert not any(said == fact.tail for said, fact in zip(answers[11:], facts[10:], strict=True))
    assert li.propagation(model, edit).direct == li.Rate(21, 21)
    assert li.run(model, facts[0], edit.without(facts[0])).names == [facts[0].tail]


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*did not reach direct success")
@pytest.mark.parametrize("method", ["memit", "alphaedit", "finetune"])
def test_the_published_methods_run_on_every_cell(trained, method):
    facts, tails = li.sample_edits(trained.kg, 5)
    edit = li.edit_jointly(trained, facts, tails, method=method)
    after, before = (
        li.score(trained, facts, *e, metric=li.logit_diff(tails)) for e in ([edit], [])
    )
    assert after.mean() > before.mean()


def test_edits_are_small_and_plain_and_load_for_their_own_model(shipped, tmp_path):
    model = shipped("lmc")
    edits = edit_row(model, *li.sample_edits(model.kg, 3))
    report = li.propagation(model, edits)
    assert len(pickle.dumps(edits[0])) < 10_000
    edits.table.to_parquet(tmp_path / "table.parquet")
    li.save(edits, tmp_path / "edits")
    li.save(report, tmp_path / "report")
    loaded = li.load(tmp_path / "edits")
    assert li.propagation(li.load("lmc"), loaded).summary.equals(report.summary)
    assert li.load(tmp_path / "report").leakage().equals(report.leakage())
    with pytest.raises(ValueError, match="another model: its weights"):
        li.run(li.load("lmc", seed=1), "e0 r3", loaded[0])
    with pytest.raises(ValueError, match="restricted edit cannot be saved"):
        li.save(edits[0].at(step=0), tmp_path / "restricted")
    manifest = tmp_path / "edits" / "edit.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="Upgrade lmc_interp"):
        li.load(tmp_path / "edits")


def test_an_edit_can_act_at_chosen_steps_and_positions_only(lmc, request_):
    fact = request_[0][0]
    edit = edit_row(lmc, fact, request_[1][0], key_at=Site("mlp", layer=1), strength=3.0)
    clean, edited = (
        li.run(lmc, fact.query, *acting, record="mlp")["mlp"][0]
        for acting in ([], [edit.at(step=2, pos=1)])
    )
    moved = (edited - clean).norm(dim=-1) > 1e-9
    assert moved.nonzero().tolist() == [[layer, 1] for layer in range(7, 12)]
    grid = li.sweep(
        lmc, fact.query, edit, over={"layer": ALL, "scale": [0, 1]}, metric=li.probability()
    )
    assert grid["layer"].to_numpy().tolist() == [1, 4, 7, 10]
    assert grid.sel(scale=0).std() < 1e-12 < grid.sel(scale=1).std()
    with pytest.raises(ValueError, match=r"only at layers \[1, 4, 7, 10\]"):
        li.run(lmc, fact.query, edit.at(layer=2))
    with pytest.raises(ValueError, match="restricted"):
        li.bake(lmc, edit.at(step=0))


def test_edit_bake_save_load(trained, tmp_path):
    fact, before = trained.kg.facts[0], weights_hash(trained)
    edit = edit_row(trained, fact, to="e40")
    with li.applied(trained, edit):
        li.save(li.bake(trained, edit), tmp_path)
    loaded = li.load(tmp_path)
    assert li.run(loaded, fact.query).names == ["e40"]
    assert loaded.history.edits == ((fact.head, fact.relation, "e40"),)
    close(
        last_logits(loaded, fact.query), li.run(trained, fact.query, edit).answer_logits, atol=1e-3
    )
    assert weights_hash(trained) == before
    assert li.run(trained, fact.query).names == [fact.tail]


def test_alternatives_are_swept_but_never_stacked(lmc, request_):
    edits = edit_row(lmc, *request_, strength=3.0)
    queries = [fact.query for fact in request_[0]]
    grid = li.sweep(lmc, queries, edits, over={"edit": ALL}, metric=li.logit_diff(0, 1))
    logits = last_logits(li.bake(lmc, edits[-2]), queries)
    close(grid[4].to_numpy(), logits[:, 0] - logits[:, 1])
    assert (len(edits[1:3]), edits[1:3][0].facts) == (2, edits[1].facts)
    for call in (
        lambda: li.bake(lmc, edits),
        lambda: li.run(lmc, queries, edits),
        li.applied(lmc, edits).__enter__,
    ):
        with pytest.raises(ValueError, match="edit_jointly"):
            call()


def test_two_edits_of_one_fact_are_reported(lmc, kg):
    fact = kg.facts[0]
    tails = [name for name in kg.vocab.entities if name != fact.tail][:2]
    first, second = (edit_row(lmc, fact, to, strength=1.0) for to in tails)
    for call in (
        lambda: li.run(lmc, fact.query, first, second),
        lambda: li.bake(lmc, first, second),
        lambda: li.edit_jointly(lmc, [fact, fact], tails),
    ):
        with pytest.raises(ValueError, match="Two edits conflict"):
            call()
    baked = li.bake(lmc, first)
    for call in (
        lambda: li.propagation(baked, first),
        lambda: li.bake(baked, first),
    ):
        with pytest.raises(ValueError, match="already holds an edit"):
            call()


@pytest.mark.thorough
def test_a_hundred_edits_do_not_blow_up_the_weights(shipped):
    model = in_a_row = shipped("lmc")
    facts, tails = li.sample_edits(model.kg, 100)
    for fact, to in zip(facts, tails, strict=True):
        in_a_row = li.bake(in_a_row, edit_row(in_a_row, fact, to))
    at_once = li.bake(model, li.edit_jointly(model, facts, tails, refine=1))
    for edited in (in_a_row, at_once):
        assert len(edited.history.edits) == 100
        norms = [m.blocks[2].memory.values.weight.norm() for m in (model, edited)]
        assert norms[1] < 2 * norms[0]


def test_an_edit_that_never_succeeds_says_so(shipped):
    model = shipped("lmc")
    with pytest.warns(UserWarning, match="1 of 1 facts did not reach direct success"):
        edit = edit_row(model, model.kg.facts[0], to="e40", strength=[1e-6])
    assert "FAILED" in repr(edit)
    report = li.propagation(model, edit)
    assert (report.direct, report.strong) == (li.Rate(0, 1), li.Rate(0, 0))
    assert "no data (0/0)" in repr(report)
    assert report.excluded["probe", "edit failed"] > 0
    with pytest.raises(ValueError, match="nothing to bake"):
        li.bake(model, edit)


def test_an_edit_is_refused_by_other_models_only(lmc, kg, request_):
    edit = edit_row(lmc, request_[0][0], request_[1][0], strength=1.0)
    others = {
        "weights": lively(lmc.config, kg, seed=1),
        "config": lively(tiny_config("dense-mem", bias=True), kg),
        "graph": lively(lmc.config, tiny_graph(1)),
    }
    for cause, other in others.items():
        for call in (li.bake, li.propagation, lambda model, edit: li.run(model, "e0 r1", edit)):
            with pytest.raises(ValueError, match=f"another model: its {cause}"):
                call(other, edit)
    for same in (lmc.with_steps(6), li.bake(lmc).bfloat16()):
        assert changes(same, li.bake(same, edit))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "r1"}, "Unknown entity 'r1'"),
        ({"to": ["e1", "e2"]}, "2 new tails for 1 facts"),
        ({"facts": li.Fact("e0", "r99", "e1")}, "Unknown token 'r99'"),
        ({"facts": []}, "no facts"),
        ({"m": 9}, "has 8 rows"),
        ({"m": 0}, "at least 1"),
        ({"key_at": Site("memory", step=3)}, "Choose from: 0, 1, 2"),
        ({"key_at": "resid"}, "'memory' or an 'mlp' site"),
        ({"key_at": Site("neuron", neuron=3)}, "only steps or layers"),
        ({"strength": -1}, "positive numbers"),
        ({"overshoot": 0.5}, "1 or more"),
    ],
)
def test_bad_edits_name_their_cause(lmc, request_, options, message):
    with pytest.raises(ValueError, match=message):
        edit_row(lmc, **{"facts": request_[0][0], "to": request_[1][0]} | options)


def test_the_old_tail_is_no_new_tail(lmc, kg):
    with pytest.raises(ValueError, match="already has that tail"):
        edit_row(lmc, kg.facts[0], kg.facts[0].tail)


@pytest.mark.parametrize(("component", "layers"), [("mlp", [7, 1, -1]), ("memory", [5, 2, 8])])
def test_each_fact_can_name_its_layer(shipped, component, layers):
    model = shipped("lmc")
    facts, tails = li.sample_edits(model.kg, 3)
    site = li.Site(component, layer=li.per_query(layers))
    edits = li.edit_row(model, facts, tails, key_at=site, strength=1.0)
    for edit, fact, tail, layer in zip(edits, facts, tails, layers, strict=True):
        alone = li.edit_row(model, fact, tail, key_at=site.at(layer=layer), strength=1.0)
        assert edit.terms.layers == alone.terms.layers
        torch.testing.assert_close(edit.terms.keys, alone.terms.keys, atol=1e-4, rtol=1e-3)
    with pytest.raises(ValueError, match="3 layers for 2 facts"):
        li.edit_row(model, facts[:2], tails[:2], key_at=site)
    with pytest.raises((ValueError, IndexError), match="12"):
        li.edit_row(model, facts, tails, key_at=site.at(layer=li.per_query([2, 12, 5])))
