"""Start-up, and time and memory at ten times the work."""

import statistics
import subprocess
import sys
from functools import partial

import lmc_interp as li
from tests.benchmarks.timing import timed, with_peak

START_UP = """
import time, transformer_lens
start = time.perf_counter()
import lmc_interp
lmc_interp.load("lmc")
print(time.perf_counter() - start)
"""


def scaling(size):
    model, unit = size.model, 2000 if size.is_trained else 100
    if size.is_trained:
        runs = [
            subprocess.check_output([sys.executable, "-c", START_UP]) for _ in range(size.repeats)
        ]
        yield {
            "work": "import and load, after transformer_lens",
            "seconds": statistics.median(map(float, runs)),
        }

    def sweep(n_queries, over):
        queries = model.kg.split("train")[:n_queries]
        silence = li.ablate(li.Site("neuron", layer=6, pos=-1))
        return partial(li.sweep, model, queries, silence, over={"neuron": range(over)})

    for n_queries, n_cells in ((unit, 8), (10 * unit, 8), (unit // 5, 25), (unit // 5, 250)):
        work = sweep(n_queries, n_cells)
        peak = round(with_peak(work)[2])
        seconds = statistics.median(timed(work)[1] for _ in range(3))
        yield {
            "work": f"{n_queries:,} queries x {n_cells} cells",
            "seconds": seconds,
            "peak MB": peak,
        }
