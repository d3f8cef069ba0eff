"""Runs `calls` on the simulated device: `python -m tests.devices.simulate RULES SUBJECT...`.

RULES is cuda, mps or split. The device takes over torch's accelerator, hence a process of its own.
"""

import sys
from functools import partial

import torch

from lmc_interp.engine import running
from tests.devices import fake_device
from tests.devices.calls import disagreements, split, whole

running.LEAST_RESUMED_WORK = 0  # Tiny models are too little work to be resumed otherwise.
rules, *subjects = sys.argv[1:]
torch.set_num_threads(1)
fake_device.FLOAT64 = rules != "mps"
failures = [
    f"{subject}, {call}: {trace}"
    for subject in subjects
    for call, trace in disagreements(
        subject, partial(split if rules == "split" else whole, "fake")
    ).items()
]
sys.exit("\n".join(failures) or 0)
