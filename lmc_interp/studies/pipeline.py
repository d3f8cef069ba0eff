"""Every study on every run of a folder, written as CSV files and one report."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.atomic import replace_file
from lmc_interp.studies import damage, depth, edit_sites, edits, learning, mechanism
from lmc_interp.studies.claims import CLAIMS
from lmc_interp.studies.judging import COLUMNS, judged
from lmc_interp.studies.report import SECTIONS, report_html
from lmc_interp.studies.summaries import over_seeds
from lmc_interp.studies.tidy import Row, table
from lmc_interp.training.grid import Executor
from lmc_interp.zoo.catalogue import zoo_folder
from lmc_interp.zoo.checkpoint import history_fields, load_checkpoint, snapshot_steps
from lmc_interp.zoo.runs import RECORD, RECORD_FORMAT, Run, find_runs

ONSET_SUFFIX = "-onset"
CELLS = ("dense-mem", "dense", "loop", "lmc")
SHARED_SET = ("dense", "loop", "lmc")
# The map is the slowest study, and these runs are there to answer other questions.
WITHOUT_A_MAP = ("lmc-coarse", "lmc-step-loss", "lmc-separate", "lmc-no-balance")
# They come from the training curve, whether or not the weights are there.
FROM_THE_CURVE = ("onset", "curve")
FROM_THE_MAP = ("edit_map", "equal_collateral")

Results = dict[str, list[Row]]


def reproduce(
    out: str | Path,
    runs: str | Path | None = None,
    *,
    executor: Executor | None = None,
    device: str = "cpu",
    recompute_maps: bool = False,
) -> dict[str, pd.DataFrame]:
    """Recompute the paper's tables and figures, and judge its claims.

    Args:
        out: Gets STUDY.csv for each study, claims.csv, means.csv and report.html.
        runs: A folder of NAME/seed-SEED, as `train_grid` writes it; by default the zoo. Claims
            are judged on the runs that have the shipped recipes' names.
        executor: Measures runs side by side, as in `train_grid`.
        device: Where to run the models.
        recompute_maps: Measure the zoo's edit maps again. They are not in the paper and take
            longer than all the rest, so they ship as recorded. Your own runs are always measured.

    Returns:
        Each study's table, by its name.
    """
    folder, found = Path(out).expanduser(), find_runs(runs)
    _refuse_to_overwrite(folder)
    folder.mkdir(parents=True, exist_ok=True)
    maps = shipped_maps() if runs is None and not recompute_maps else {}
    work = [partial(measured, run, found, device, maps.get((run.name, run.seed))) for run in found]
    waiting = work if executor is None else [executor.submit(each).result for each in work]
    listed: Results = {}
    for run, result in zip(found, tqdm(waiting, unit="run"), strict=True):
        recorded = FROM_THE_CURVE + (FROM_THE_MAP if (run.name, run.seed) in maps else ())
        for study, rows in result().items():
            source = "recomputed" if run.has_weights and study not in recorded else "recorded"
            name = run.name.removesuffix(ONSET_SUFFIX) if study == "onset" else run.name
            keys = {"run": name, "seed": run.seed, "source": source}
            listed.setdefault(study, []).extend(keys | row for row in rows)
    tables = {study: table(rows) for study, rows in listed.items() if rows}
    tables = {"claims": judged(CLAIMS, tables), **tables, "means": over_seeds(tables)}
    for name, frame in tables.items():
        replace_file(folder / f"{name}.csv", _as_text(frame).to_csv(index=False).encode())
    for stale in {*SECTIONS, "curve", "skipped"} - tables.keys():
        (folder / f"{stale}.csv").unlink(missing_ok=True)
    replace_file(folder / "report.html", report_html(tables).encode())
    return tables


def record(run: str | Path, out: str | Path) -> None:
    """Measure the run in a folder NAME/seed-SEED, and keep the results without the weights.

    `reproduce` reads `out`, if it lies in a folder of runs, and marks its results as recorded.
    """
    folder, out = Path(run).expanduser().resolve(), Path(out).expanduser()
    found = find_runs(folder.parent.parent)
    matching = [each for each in found if each.folder == folder and each.has_weights]
    if not matching:
        raise FileNotFoundError(f"{folder} is not a checkpoint in a folder like lmc/seed-0.")
    results = measured(matching[0], found, "cpu")
    fields = dict(zip(("format", "version"), RECORD_FORMAT, strict=True))
    content = fields | {"history": history_fields(matching[0].history), "results": results}
    out.mkdir(parents=True, exist_ok=True)
    replace_file(out / RECORD, f"{json.dumps(content)}\n".encode())


def shipped_maps() -> dict[tuple[str, int], pd.DataFrame]:
    """The recorded `edit_map` of each shipped run, by name and seed."""
    maps = pd.read_csv(zoo_folder() / "edit_map.csv.gz")
    return dict(iter(maps.drop(columns="source").set_index(["run", "seed"]).groupby(level=[0, 1])))


def measured(
    run: Run, others: Sequence[Run], device: str, edit_map: pd.DataFrame | None = None
) -> Results:
    """The rows of every study that applies to a run. One that cannot be done says why."""
    if not run.has_weights:
        return run.contents["results"]
    model = load_checkpoint(run.folder, device=device)
    results = {} if edit_map is None else {"edit_map": edit_map}
    skipped = []
    for name, study in _studies(model, run, others, results):
        try:
            results[name] = study()
        except ValueError as error:  # Such as a graph with too few pairs, or no confident fact.
            skipped.append({"study": name, "measure": str(error)})
    rows = {name: frame.to_dict("records") for name, frame in results.items()}
    return {
        name: [{key: value for key, value in row.items() if not pd.isna(value)} for row in listed]
        for name, listed in (rows | {"skipped": skipped}).items()
    }


def _studies(
    model: Transformer, run: Run, others: Sequence[Run], done: dict[str, pd.DataFrame]
) -> Iterator[tuple[str, Callable[[], pd.DataFrame]]]:
    def of(*studies: Any) -> Iterator[tuple[str, Callable[[], pd.DataFrame]]]:
        return ((study.__name__, partial(study, model)) for study in studies)

    if model.kg is None:
        return
    yield from of(learning.curve)
    has_a_stand_in = any(other.name == run.name + ONSET_SUFFIX for other in others)
    if model.history.recipe and not model.history.recipe["decay_fraction"] and not has_a_stand_in:
        yield from of(learning.onset)
    if run.name.endswith(ONSET_SUFFIX):
        return
    yield from of(learning.training, learning.latents, damage.lesions)
    yield from of(mechanism.interchange, mechanism.bridge)
    sharing = _sharing(model, run, others)
    yield "propagation", partial(edits.propagation, model, sharing)
    yield "propagation_largest", partial(edits.propagation, model, sharing, "largest")
    yield from of(depth.timing)
    if model.config.n_experts > 1:
        yield from of(mechanism.routing, mechanism.knockout, mechanism.reuse)
        yield from of(edits.precision, edits.leakage)
    elif not model.config.n_experts and not model.config.looped:
        yield from of(damage.deletion)
    if model.graph.hops > 2:
        yield from of(edits.hops)
        if not model.config.has_memory:  # The paper names a memory's edit site.
            yield "hops_largest", partial(edits.hops, model, "largest")
    elif run.name not in WITHOUT_A_MAP and "edit_map" not in done:
        yield from of(edit_sites.edit_map)
    if "edit_map" in done:
        yield "equal_collateral", lambda: edit_sites.equal_collateral(done["edit_map"])
    if snapshot_steps(run.folder):
        yield "editability", lambda: edits.editability(run.folder, device=str(model.device))


def _sharing(model: Transformer, run: Run, others: Sequence[Run]) -> list[Transformer]:
    """The Dense, Loop and LMC with the run's seed and graph, and with its variant if they exist."""
    alike = {other.name: other for other in others if other.seed == run.seed and other.has_weights}
    variant = next((run.name.removeprefix(c) for c in CELLS if run.name.startswith(c)), "")
    found = (alike.get(cell + variant, alike.get(cell)) for cell in SHARED_SET)
    loaded = [
        load_checkpoint(other.folder, device=model.device)
        for other in found
        if other and other != run
    ]
    return [other for other in loaded if other.kg == model.kg]


def _refuse_to_overwrite(folder: Path) -> None:
    """An earlier reproduction may be replaced, but not somebody's own tables or page."""
    claims = folder / "claims.csv"
    is_ours = claims.is_file() and claims.read_bytes().startswith(",".join(COLUMNS).encode())
    if not is_ours and ((folder / "report.html").exists() or any(folder.glob("*.csv"))):
        raise FileExistsError(
            f"{folder} holds other CSV files or another report. Choose a new one."
        )


def _as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """A run's name must not become a formula in a spreadsheet."""
    if "run" not in frame:
        return frame
    return frame.assign(run=frame["run"].str.replace(r"^(?=[=+@-])", "'", regex=True))
