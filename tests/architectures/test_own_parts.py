import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import lmc_interp as li
from lmc_interp import ALL, patch
from lmc_interp.architectures.experts import Experts
from lmc_interp.descriptions.views import view_of
from lmc_interp.engine.shortcuts import shortcuts_of
from tests import own_parts
from tests.helpers import RECIPE, close, differ, last_logits, lively, tiny_config, weights_hash

pytestmark = pytest.mark.usefixtures("always_resuming")

PARTS = {
    "product keys": {"memory": "product-keys", "n_experts": 16},
    "table": {"memory": "table", "n_experts": 0},
    "injected": {"loop": "injected"},
    "both": {"memory": "product-keys", "n_experts": 16, "loop": "injected"},
}


@pytest.fixture(params=PARTS)
def own(request, kg):
    return lively(tiny_config("lmc", **PARTS[request.param]), kg)


def sweep_equals_lens_hooks(model, pairs, component, hook):
    _, cache = model.run_with_cache(pairs.donor)
    over, metric = {"layer": ALL, "pos": ALL}, li.logit_diff(3, 5)
    grid = li.sweep(model, pairs.recipient, patch(component, pairs.donor), over=over, metric=metric)
    for layer in grid["layer"].values.tolist():
        for pos in range(3):

            def swap(x, hook, pos=pos):
                x[:, pos] = cache[hook.name][:, pos]

            with model.hooks([(f"blocks.{layer}.{hook}", swap)]):
                logits = last_logits(model, pairs.recipient)
            close(grid.sel(layer=layer, pos=pos).values, logits[:, 3] - logits[:, 5])
    differ(grid.max("layer").values, grid.min("layer").values)


def test_sweeps_equal_transformer_lens_hooks_and_keep_a_shortcut(own, pairs):
    sweep_equals_lens_hooks(own, pairs, "resid", "hook_resid_post")
    sweep_equals_lens_hooks(own, pairs, "memory", "memory.hook_out")
    shortcuts = shortcuts_of(view_of(own))
    assert (shortcuts.resumes, shortcuts.shares_tokens) == (True, own.config.loop is None)


def test_a_prelude_and_a_coda_have_weights_of_their_own(kg):
    model = li.build(tiny_config("loop", loop="injected", n_steps=5), kg)
    first_layers = [model.blocks[3 * step].mlp.keys.weight for step in range(5)]
    assert [[a is b for b in first_layers].index(True) for a in first_layers] == [0, 1, 1, 1, 4]
    with pytest.raises(ValueError, match="Only a looped model"):
        model.with_steps(6)
    with pytest.raises(NotImplementedError, match="need not add up"):
        model.run_with_cache("e0 r3")[1].decompose_resid()


def test_a_fact_is_located_edited_baked_and_saved(own, kg, tmp_path):
    fact, queries = kg.facts[5], kg.split("id")
    location = li.locate(own, fact)
    assert (location.component, location.layer) == ("memory", 2)
    assert (location.expert is None) == (own.config.memory == "table")
    edit = li.edit_row(own, fact, to="e7" if fact.tail != "e7" else "e8", strength=30.0)
    baked = li.bake(own, edit)
    [changed] = [n for n, w in baked.copy_weights().items() if not w.equal(own.copy_weights()[n])]
    assert changed == "blocks.2.memory.values.weight"
    close(li.run(own, queries, edit).answer_logits, last_logits(baked, queries))
    differ(last_logits(baked, fact.query), last_logits(own, fact.query))
    assert li.propagation(own, edit, only_correct=False).direct.total == 1
    li.save(baked, tmp_path)
    loaded = li.load(tmp_path, dtype=torch.float64)
    assert last_logits(loaded, queries).equal(last_logits(baked, queries))
    assert loaded.history.edits == baked.history.edits != ()


def test_lesions_cover_the_memory(own, pairs):
    off = li.run(own, pairs.donor, li.memory_off()).answer_logits
    close(li.run(own, pairs.donor, li.lesion("experts")).answer_logits, off)
    differ(off, last_logits(own, pairs.donor))


def test_product_keys_are_routed_like_experts(kg):
    model = lively(tiny_config("lmc", **PARTS["product keys"]), kg)
    location, table = li.locate(model, kg.facts[5]), li.routing(model, kg.facts[5].query)
    assert table.loc[0, ["expert", "row"]].tolist() == [location.expert, 0]
    silenced = li.run(model, kg.facts[5].query, li.suppress(location.expert)).answer_logits
    by_hand = copy.deepcopy(model)
    by_hand.blocks[2].memory.values.weight.data[location.expert] = 0
    close(silenced, last_logits(by_hand, kg.facts[5].query))
    lost = li.bake(model, li.lesion("experts", count=3, unit="expert")).blocks[2].memory
    assert (lost.values.weight == 0).all(dim=1).sum() == 3


def test_a_hook_point_of_its_own_is_a_site(kg, pairs):
    model = lively(tiny_config("lmc", **PARTS["table"]), kg)
    sweep_equals_lens_hooks(model, pairs, "memory.hook_scores", "memory.hook_scores")
    assert li.site_table(model).equals(model.sites)


@pytest.mark.thorough
@pytest.mark.parametrize("name", PARTS)
def test_it_trains_and_resumes(name, tmp_path):
    options = {"config": PARTS[name], "optimizer": "muon", "progress": False}
    whole = li.train(RECIPE, **options)
    start = li.build(whole.config, whole.kg).copy_weights()
    assert not any(p.equal(start[n]) for n, p in whole.named_parameters() if p.ndim > 1)
    li.train(RECIPE, tmp_path, callback=lambda model, row: True, **options)
    assert weights_hash(li.train(RECIPE, tmp_path, **options)) == weights_hash(whole)


def test_the_seed_draws_a_parts_weights_and_spares_torchs_generator(kg):
    config, state = tiny_config("lmc", **PARTS["both"]), torch.get_rng_state()
    first, again, other = (li.build(config, kg, seed=s).loop.mix.weight for s in (0, 0, 1))
    assert first.equal(again)
    differ(first, other)
    assert torch.get_rng_state().equal(state)


@pytest.mark.thorough
def test_an_unregistered_part_is_named_and_nothing_is_imported(kg, tmp_path):
    li.save(li.build(tiny_config("lmc", **PARTS["both"]), kg), tmp_path)
    script = f"import lmc_interp; lmc_interp.load({str(tmp_path)!r})"
    failed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "The memory 'product-keys' is not registered" in failed.stderr


def test_only_a_checkpoint_with_parts_has_the_newer_format(own, lmc, tmp_path):
    for version, model in ((2, own), (1, lmc)):
        li.save(model, tmp_path / str(version))
        manifest = json.loads((tmp_path / str(version) / "checkpoint.json").read_text())
        assert (manifest["version"], "memory" in manifest["config"]) == (version, version == 2)


def test_a_memory_that_breaks_the_rules_is_run_plainly_or_refused(kg, pairs):
    model = lively(tiny_config("lmc", memory="smeared"), kg)
    sweep_equals_lens_hooks(model, pairs, "resid", "hook_resid_post")
    assert not shortcuts_of(view_of(model)).shares_tokens
    mixed = li.run(model, ["e0 r3", "e1 r2 r7"]).answer_logits
    close(mixed[:1], last_logits(model, "e0 r3"))
    with pytest.raises(NotImplementedError, match="does not act as the same change"):
        li.edit_row(model, kg.facts[0], to="e7")
    with pytest.raises(ValueError, match="lets a token affect another"):
        li.train(RECIPE, config={"memory": "smeared"}, progress=False)


class Injecting(li.Transformer):
    def forward(self, input, **options):
        tokens = self.to_tokens(input)
        layout = self.arrange(tokens, tokens != self.kg.vocab.pad)
        resid = embedded = self.add_embeddings(tokens, layout)
        for layer, block in enumerate(self.blocks):
            resid = block(resid + embedded if layer % 3 == 0 else resid, layout)
        return self.unembed(self.ln_final(resid))


def test_a_subclass_is_run_by_its_own_forward(lmc, kg, pairs, tmp_path):
    model, queries = Injecting(lmc.config, kg, weights=lmc.copy_weights()), kg.split("ood")
    close(li.run(model, queries).answer_logits, last_logits(model, queries))
    differ(last_logits(model, queries), last_logits(lmc, queries))
    sweep_equals_lens_hooks(model, pairs, "mlp", "hook_mlp_out")
    edit = li.edit_row(model, kg.facts[0], to="e7", strength=5.0)
    baked = li.bake(model, edit)
    assert type(baked) is Injecting
    close(last_logits(baked, queries), li.run(model, queries, edit).answer_logits)
    for call in (lambda: li.save(model, tmp_path), lambda: model.with_steps(5)):
        with pytest.raises(ValueError, match="Injecting has a `forward` of its own"):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("swapped", ["a module", "other settings", "untied"])
def test_a_model_that_was_changed_by_hand_runs_and_is_not_saved(lmc, pairs, tmp_path, swapped):
    if swapped == "a module":
        lmc.blocks[5].memory = nn.Linear(16, 16).double()
    elif swapped == "other settings":
        other = Experts(tiny_config("lmc", bias=True, top_k=1))
        other.load_state_dict(lmc.blocks[5].memory.state_dict(keep_vars=True), assign=True)
        lmc.blocks[5].memory = other
    else:
        lmc.blocks[4].mlp.values.weight = nn.Parameter(lmc.blocks[4].mlp.values.weight * 2)
    close(li.run(lmc, pairs.donor).answer_logits, last_logits(lmc, pairs.donor))
    for group, site in (("mlp", "mlp"), ("experts", "memory")):
        ablated = li.run(lmc, pairs.donor, li.ablate(site)).answer_logits
        close(li.run(lmc, pairs.donor, li.lesion(group)).answer_logits, ablated)
    with pytest.raises(ValueError, match="cannot be saved"):
        li.save(lmc, tmp_path)


def test_a_name_keeps_its_meaning():
    with pytest.raises(ValueError, match="already names Table"):
        li.register("table", own_parts.Smeared)
    with pytest.raises(TypeError, match="subclass of Memory or Loop"):
        li.register("linear", nn.Linear)
    with pytest.raises(ValueError, match="The loop 'table' is not registered"):
        li.build(li.Config(loop="table", d_vocab=9))
    with pytest.raises(ValueError, match="takes the name"):
        li.Config(memory=own_parts.Table)
