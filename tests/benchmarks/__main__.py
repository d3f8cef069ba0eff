"""Times lmc_interp beside its peers: `python -m tests.benchmarks`. See docs/benchmarks.md."""

import argparse
import platform
from importlib.metadata import version

import pandas as pd
import torch

from tests.benchmarks import (
    every_kind,
    files,
    functions,
    language,
    plain_ways,
    scaling,
    studies,
    training,
)
from tests.benchmarks.sizes import SIZES

SUITES = {
    "patching": studies.patching,
    "editing": studies.editing,
    "accuracy": studies.accuracy,
    "forward": studies.forward,
    "training": training.training,
    "scaling": scaling.scaling,
    "files": files.reading,
    "explorer": functions.explorer,
    "functions": functions.functions,
}
# These have one size.
OF_OTHER_MODELS = {
    "gpt2": language.gpt2,
    "smol": language.smol,
    "mixture": language.mixture,
    "lens": language.lens,
    "paths": language.paths,
    "traces": language.traces,
    "every-kind": every_kind.every_kind,
    "plain-ways": plain_ways.plain_ways,
}
SUITES |= OF_OTHER_MODELS

parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
parser.add_argument("--size", choices=SIZES, nargs="+", default=list(SIZES))
parser.add_argument("--only", choices=SUITES, nargs="+", default=list(SUITES))
parser.add_argument("--repeats", type=int, help="timed rounds after the first (small 5, paper 0)")
parser.add_argument("--device", default="cpu")
options = parser.parse_args()

libraries = ("torch", "transformer-lens", "nnsight", "pyvene", "transformers")
print(f"{platform.machine()}, {options.device}, {torch.get_num_threads()} threads, float32")
print(", ".join(f"{name} {version(name)}" for name in libraries))
for name in options.size:
    size = SIZES[name](options.device, options.repeats)
    for suite in options.only:
        applies = size.is_trained or suite not in OF_OTHER_MODELS
        table = pd.DataFrame(SUITES[suite](size) if applies else [])
        if table.empty:
            continue
        print(
            f"\n{suite}, {name} size",
            table.to_string(index=False, na_rep="", float_format="{:.3g}".format),
            sep="\n",
            flush=True,
        )
