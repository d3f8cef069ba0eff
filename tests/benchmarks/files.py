"""Reading and splitting a large graph."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import lmc_interp as li
from tests.benchmarks.timing import with_peak


def reading(size):
    count = 1_000_000 if size.is_trained else 3_000_000
    ids = np.random.default_rng(0).integers([count // 20, 500, count // 20], size=(count, 3))
    table = (
        pd.DataFrame(ids, columns=["head", "relation", "tail"]).astype(str).radd(["e ", "r ", "e "])
    )
    writers = {
        "tsv": partial(table.to_csv, sep="\t", index=False, header=False),
        "jsonl": partial(table.to_json, orient="records", lines=True),
        "parquet": table.to_parquet,
    }
    with TemporaryDirectory() as folder:
        for suffix, write in writers.items():
            write(file := Path(folder, f"triples.{suffix}"))
            kg, seconds, peak = with_peak(partial(li.KnowledgeGraph.from_file, file))
            sizes = {"facts": len(kg.triples), "chains": sum(map(len, kg.chains.values()))}
            yield {"format": suffix, **sizes, "seconds": seconds, "peak MB": round(peak)}
