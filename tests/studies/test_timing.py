import torch

import lmc_interp as li
from lmc_interp import studies
from lmc_interp.studies import depth
from tests.helpers import last_logits


def test_an_early_edit_that_comes_in_late_equals_plain_hooks(shipped, monkeypatch):
    monkeypatch.setattr(depth, "FACTS", 4)
    model = shipped("lmc")
    found = studies.timing(model).set_index(["measure", "layer"])
    edits = li.edit_row(model, *li.sample_edits(model.kg, 4), overshoot=1)
    probes = li.propagation(model, edits, unrelated=0, co_resident=False).table
    probes = probes.query("kind == 'probe' and excluded.isna()")
    hits = dict.fromkeys((1, 4, 5), 0)
    for number, own in probes.groupby("edit"):
        queries, expected = own["query"].tolist(), model.kg.vocab.encode(tuple(own["expected"]))
        _, cache = li.bake(model, edits[number]).run_with_cache(queries)
        for layer in hits:

            def let_in(resid, hook, cache=cache):
                resid[:, 1] = cache[hook.name][:, 1]

            with model.hooks([(f"blocks.{layer}.hook_resid_post", let_in)]):
                answers = last_logits(model, queries)[:, : model.kg.vocab.n_entities].argmax(dim=1)
            hits[layer] += int((answers == torch.tensor(expected)).sum())
    assert found.loc["first edit, strong"].loc[list(hits), "hits"].tolist() == list(hits.values())
    assert hits[4] > max(hits[1], hits[5])
    # A whole bridge does what a donor's does, and neither counts once the second hop has read.
    for measure in ("state, strong", "donor's bridge is used"):
        assert found.loc[(measure, 3), "value"] > 0.9 > 0.1 > found.loc[(measure, 6), "value"]


def test_the_figure_of_depth_pools_the_halves_and_takes_the_memory(shipped):
    models = {name: shipped(name) for name in ("loop", "lmc")}
    maps = studies.pipeline.shipped_maps()
    table = studies.across(lambda m: maps["lmc" if m.config.n_experts else "loop", 0], models)
    lines = [trace for trace in li.plot.depth(table).data if trace.name == "the paper's edit"]
    assert [list(line.x) for line in lines] == [list(range(12)), [2, 5, 8]]
    cell = "operator == 'row' and component == 'memory' and layer == 5 and scale == 1"
    own = maps["lmc", 0].query(f"{cell} and measure == 'strong, gated'")
    assert lines[1].y[1] == own["hits"].sum() / own["total"].sum()
