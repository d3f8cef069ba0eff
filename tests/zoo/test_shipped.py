from dataclasses import replace

import pytest
import torch

import lmc_interp as li
from lmc_interp.training.recipe import read_recipe
from lmc_interp.zoo.catalogue import recipe_files, zoo_folder
from lmc_interp.zoo.runs import find_runs
from tests.helpers import CELLS


@pytest.mark.parametrize("cell", CELLS)
def test_a_shipped_model_is_what_its_recipe_and_curve_say(shipped, cell):
    model, recipe = shipped(cell), read_recipe(cell, precision="bfloat16")
    assert li.Recipe(**model.history.recipe) == recipe
    assert model.config == li.get_config(cell)
    assert model.kg == li.generate_graph(**recipe.graph)
    assert (model.W_E.dtype, model.training) == (torch.float32, False)
    for split in ("atomic", "id", "ood"):
        measured = li.accuracy(model, model.kg.split(split))
        assert measured.value == pytest.approx(model.history.curve[split].iloc[-1], abs=0.01)
        assert split == "ood" or measured.value >= 0.99


def test_the_cells_differ_only_in_loop_and_memory(shipped):
    assert len({replace(shipped(cell).config, looped=False, n_experts=0) for cell in CELLS}) == 1
    assert all(read_recipe(cell, model="lmc") == read_recipe("lmc") for cell in CELLS)
    kg, config = shipped("lmc").kg, shipped("lmc").config
    assert len(kg.vocab.relations) > max(config.n_experts, len(kg.facts) // kg.vocab.n_entities)


def test_every_run_is_a_finished_run_of_its_recipe():
    for run in find_runs():
        precision = "float32" if run.name == "lmc-no-balance" else "bfloat16"
        recipe, history = read_recipe(run.name, seed=run.seed, precision=precision), run.history
        assert li.Recipe(**history.recipe) == recipe
        assert history.step == (
            history.onset if recipe.stop_at_ood and history.onset else recipe.steps
        )


def test_the_listed_accuracies_are_those_of_the_stored_weights():
    for (name, seed), row in li.models().query("weights").iterrows():
        model = li.load(name, seed)
        measured = li.accuracy(model, model.kg.split("ood"))
        assert (measured.value, measured.total) == pytest.approx(
            (row["ood"], row["n_ood"]), abs=0.01
        )


def test_the_snapshots_are_of_the_shipped_run(shipped):
    steps = li.models().loc[("lmc", 0), "snapshots"]
    assert steps[0] < shipped("lmc").history.onset < steps[-1]
    early = li.load("lmc", step=steps[-1]).history.evaluations
    assert early == shipped("lmc").history.evaluations[: len(early)]


def test_the_zoo_is_under_48_megabytes():
    assert sum(file.stat().st_size for file in zoo_folder().rglob("*")) < 48e6


def sized(name):
    recipe = read_recipe(name)
    vocabulary = (
        {} if recipe.text else {"d_vocab": recipe.graph["entities"] + recipe.graph["relations"] + 2}
    )
    with torch.device("meta"):
        return li.build(li.get_config(recipe.model, **recipe.config, **vocabulary))


TABLE_18 = {
    "dense-owt": (124.4, 124.4),
    "loop-owt": (60.6, 60.6),
    "lmc-owt": (124.6, 70.5),
    "lmc-r5-owt": (124.6, 70.5),
    "lmc-zero-init-owt": (124.6, 70.5),
    "lmc-h3072-owt": (122.1, 70.1),
    "lmc-large-mem-owt": (367.6, 155.1),
    "lmc-dense-store-owt": (122.1, 122.1),
    "deep-loop-owt": (124.4, 124.4),
}


def test_table_18s_parameter_counts():
    assert set(TABLE_18) == {name for name in recipe_files() if name.endswith("-owt")}
    for name, millions in TABLE_18.items():
        model = sized(name)
        assert (
            round(model.n_parameters / 1e6, 1),
            round(model.n_active_parameters / 1e6, 1),
        ) == millions


@pytest.mark.parametrize(
    ("reference", "matched"),
    [
        ("lmc", ["loop-iso-onset", "dense-mem-iso-onset", "lmc-coarse"]),
        ("lmc-paper", ["loop-iso-paper", "dense-mem-iso-paper", "lmc-13-paper"]),
    ],
)
def test_matched_models_are_within_five_percent(reference, matched):
    for name in matched:
        assert sized(name).n_parameters == pytest.approx(sized(reference).n_parameters, rel=0.05)


def test_a_zero_init_memory_starts_silent(kg):
    for zero in (True, False):
        model = li.build(li.get_config("lmc", zero_init_memory=zero), kg)
        assert bool(li.run(model, "e0 r1", record="memory")["memory"].any()) != zero
