from dataclasses import replace

import pytest
import torch

import lmc_interp as li
from lmc_interp.training.recipe import read_recipe
from tests.helpers import CELLS


@pytest.mark.parametrize("cell", CELLS)
def test_a_shipped_model_is_what_its_recipe_and_curve_say(shipped, cell):
    model, recipe = shipped(cell), read_recipe(cell)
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
