"""The same answers on a simulated device as on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lmc_interp as li
from tests.helpers import RECIPE


# Apple's rules are CUDA's without float64, so they stand for both.
@pytest.mark.parametrize(
    ("rules", "subjects"), [("mps", ["lmc", "mixtral", "looped"]), ("split", ["llama"])]
)
def test_every_call_agrees_with_the_cpu(rules, subjects):
    command = [sys.executable, "-m", "tests.devices.simulate", rules, *subjects]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without one")
def test_a_missing_device_is_named_and_auto_takes_the_cpu():
    assert li.load("loop", device="auto").device.type == "cpu"
    for device, message in (("cuda", "no CUDA"), ("mps", "no MPS"), ("gpu", "is no device")):
        with pytest.raises(ValueError, match=message):
            li.load("loop", device=device)
        with pytest.raises(ValueError, match=message):
            li.train(RECIPE, device=device)
