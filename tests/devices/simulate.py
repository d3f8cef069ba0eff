"""Runs `calls` and `waits` on the simulated device, and prints what it found as JSON.

    python -m tests.devices.simulate mps:lmc cuda:gpt2 split:llama mps:quickstart.py

The device takes over torch's accelerator, hence a process of its own.
"""

import json
import sys
import warnings
from functools import partial

import torch

from lmc_interp.devices import finest_dtype
from lmc_interp.engine import running
from tests.devices import fake_device
from tests.devices.calls import SUBJECTS, disagreements, split, whole
from tests.devices.tutorials import disagreements_in_tutorial
from tests.devices.waits import counted_waits

running.LEAST_RESUMED_WORK = 0  # Tiny models are too little work to be resumed otherwise.
torch.set_num_threads(1)
warnings.simplefilter("ignore")
found = {"waits": counted_waits()}
for case in sys.argv[1:]:
    rules, subject = case.split(":")
    fake_device.FLOAT64 = rules != "mps"
    finest_dtype.cache_clear()
    if subject in SUBJECTS:
        found[case] = disagreements(subject, partial(split if rules == "split" else whole, "fake"))
    else:
        found[case] = disagreements_in_tutorial(subject, "fake")
print(json.dumps(found))
