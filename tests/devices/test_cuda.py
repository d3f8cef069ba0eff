"""The same answers on a CUDA card as on the CPU."""

import warnings
from functools import partial

import pytest
import torch

import lmc_interp as li
from lmc_interp.training.batches import Batches, Packing
from lmc_interp.training.objective import Objective
from tests.devices.calls import SUBJECTS, disagreements, split, whole
from tests.helpers import CELLS, close

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("subject", SUBJECTS)
def test_every_call_agrees_with_the_cpu(subject, always_resuming):
    assert disagreements(subject, partial(whole, "cuda")) == {}


@pytest.mark.parametrize("subject", ["llama", "mixtral"])
def test_so_it_does_on_a_split_model(subject, always_resuming):
    assert disagreements(subject, partial(split, "cuda")) == {}


@pytest.mark.parametrize("cell", CELLS)
def test_a_shipped_model_gives_the_same_study(shipped, cell):
    def study(model):
        pairs, (facts, tails) = model.kg.bridge_pairs(16), li.sample_edits(model.kg, 8)
        with warnings.catch_warnings(action="ignore"):
            report = li.propagation(model, li.edit_row(model, facts, tails))
        return li.interchange(model, pairs).data, [report.direct.hits, report.strong.hits]

    on_card = li.load(cell, device="auto")
    assert on_card.device.type == "cuda"
    for found, expected in zip(study(on_card), study(shipped(cell)), strict=True):
        close(found, expected)


def test_the_fused_experts_gradients_are_those_of_the_cpu():
    """With so many experts, some get no token."""
    kg, recipe = li.generate_graph(), li.Recipe(model="lmc", steps=1, precision="float32")
    gradients = {}
    for device, precision in (("cpu", "float32"), ("cuda", "bfloat16")):
        model = li.build(li.get_config("lmc", n_experts=256), kg).to(device)
        objective = Objective(model, recipe.model_copy(update={"precision": precision}))
        objective(Batches(kg, Packing(groups=16), 0, model.device)[0]).backward()
        gradients[device] = {name: p.grad.cpu() for name, p in model.named_parameters()}
    for name, expected in gradients["cpu"].items():
        # Rounding sends a few tokens to other experts.
        assert (gradients["cuda"][name] - expected).norm() < 0.3 * expected.norm(), name


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_training_learns_and_resumes(tmp_path, precision):
    options = {"steps": 400, "eval_every": 200, "device": "cuda", "progress": False}
    li.train("lmc", tmp_path, callback=lambda *_: True, precision=precision, **options)
    model = li.train("lmc", tmp_path, precision=precision, **options)
    assert model.history.curve["atomic"].iloc[-1] > 0.3
