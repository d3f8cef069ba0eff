"""The same answers on a simulated device as on the CPU."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lmc_interp as li
from tests.devices.calls import SUBJECTS
from tests.devices.tutorials import TUTORIALS
from tests.helpers import RECIPE

# Apple's rules are CUDA's without float64, so what passes under them stands for both.
CASES = [
    *(f"mps:{subject}" for subject in (*SUBJECTS, *TUTORIALS)),
    "cuda:llama",
    *(f"split:{subject}" for subject in ("llama", "mixtral")),
]
WITHOUT_A_MODEL = {"generate_graph", "get_config", "models", "read_cases", "register", "build"}


def test_every_public_function_is_among_the_calls():
    source = Path(__file__).with_name("calls.py").read_text(encoding="utf-8")
    functions = {name for name in li.__all__ if name.islower()}
    assert {
        name for name in functions if not re.search(rf"li\.{name}\b", source)
    } == WITHOUT_A_MODEL


@pytest.fixture(scope="module")
def found():
    command = [sys.executable, "-m", "tests.devices.simulate", *CASES]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    return json.loads(ran.stdout.splitlines()[-1])


@pytest.mark.thorough
@pytest.mark.parametrize("case", CASES)
def test_every_call_agrees_with_the_cpu(found, case):
    assert found[case] == {}


@pytest.mark.thorough
def test_waits_do_not_grow_with_cells_or_experts(found):
    waits = dict(found["waits"])
    assert waits.pop("control") == [2, 12]
    assert {name: counts for name, counts in waits.items() if counts[0] != counts[1]} == {}
    assert (waits["training step"], waits["patch neurons"]) == ([0, 0], [1, 1])


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without one")
def test_a_missing_device_is_named_and_auto_takes_the_cpu():
    assert li.load("loop", device="auto").device.type == "cpu"
    for device, message in (("cuda", "no CUDA"), ("mps", "no MPS"), ("gpu", "is no device")):
        with pytest.raises(ValueError, match=message):
            li.load("loop", device=device)
        with pytest.raises(ValueError, match=message):
            li.train(RECIPE, device=device)
