"""A folder of training runs, some of which may have kept a record in place of their weights."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from lmc_interp.architectures.history import History
from lmc_interp.zoo import store
from lmc_interp.zoo.catalogue import zoo_folder
from lmc_interp.zoo.checkpoint import history_from, snapshot_steps

RECORD = "record.json"
RECORD_FORMAT = ("lmc_interp record", 1)


@dataclass(frozen=True, order=True)
class Run:
    """The folder NAME/seed-SEED."""

    name: str
    seed: int
    folder: Path

    @property
    def has_weights(self) -> bool:
        """Whether it is a checkpoint, and not just a record."""
        return (self.folder / store.MANIFEST).is_file()

    @cached_property
    def contents(self) -> dict[str, Any]:
        """Its manifest or its record."""
        if self.has_weights:
            return store.read_manifest(self.folder)
        try:
            record = json.loads((self.folder / RECORD).read_bytes())
        except ValueError as error:
            raise ValueError(f"{self.folder / RECORD} is truncated or damaged: {error}") from None
        if (
            not isinstance(record, dict)
            or (record.get("format"), record.get("version")) != RECORD_FORMAT
        ):
            raise ValueError(f"{self.folder / RECORD} is not a record that this version reads.")
        return record

    @property
    def history(self) -> History:
        """Its recipe and curve."""
        return history_from(self.contents["history"])


def find_runs(folder: str | Path | None = None) -> list[Run]:
    """The runs in a folder, by default the shipped ones."""
    root = zoo_folder() if folder is None else Path(folder).expanduser()
    files = (file for name in (store.MANIFEST, RECORD) for file in root.glob(f"*/seed-*/{name}"))
    found = {(file.parent, file.parent.name.removeprefix("seed-")) for file in files}
    runs = sorted(Run(run.parent.name, int(seed), run) for run, seed in found if seed.isdigit())
    if not runs:
        raise FileNotFoundError(f"{root} holds no runs. They lie in folders like lmc/seed-0.")
    return runs


def models(folder: str | Path | None = None) -> pd.DataFrame:
    """List the shipped runs, or those in a folder.

    "weights" says whether `load` can open one, and "snapshots" which steps it takes.

    Returns:
        A row for each run, with its last accuracies and their counts.
    """
    rows = []
    for run in find_runs(folder):
        history = run.history
        last = history.last_evaluation
        rows.append(
            {"name": run.name, "seed": run.seed, "weights": run.has_weights, "steps": history.step}
            | {name: rate.value for name, rate in history.accuracy.items()}
            | {name: value for name, value in last.items() if name.startswith(("n_", "perplexity"))}
            | {"snapshots": snapshot_steps(run.folder)}
        )
    table = pd.DataFrame(rows).set_index(["name", "seed"])
    counts = [name for name in table if name.startswith("n_")]
    ordered = [*table.columns.drop([*counts, "snapshots"]), *counts, "snapshots"]
    return table.astype(dict.fromkeys(counts, "Int64"))[ordered]
