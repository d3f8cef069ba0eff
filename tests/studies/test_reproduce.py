import re

import numpy as np
import pandas as pd
import pytest

import lmc_interp as li
from lmc_interp import Site, studies
from lmc_interp.cli import main
from lmc_interp.studies.claims import CLAIMS
from tests.helpers import RECIPE

SMALL = {"n_steps": 3, "d_model": 32}
ODD_NAME = "=<b>x"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A user's own folder: a briefly trained LMC, a 3-hop one, and the record of an onset run."""
    folder, elsewhere = tmp_path_factory.mktemp("runs"), tmp_path_factory.mktemp("elsewhere")
    graph = {"entities": 40, "degree": 8, "phi": 4}
    options = {"graph": graph, "steps": 400, "eval_every": 200, "groups": 32, "progress": False}
    li.train(
        RECIPE, folder / "lmc/seed-0", config=SMALL, optimizer="muon", snapshot_every=200, **options
    )
    options |= {"steps": 4, "decay_fraction": 0}
    li.train(RECIPE, folder / ODD_NAME / "seed-2", **options | {"graph": graph | {"hops": 3}})
    li.train(RECIPE, elsewhere / "lmc-onset/seed-0", **options)
    studies.record(elsewhere / "lmc-onset/seed-0", folder / "lmc-onset/seed-0")
    return folder


@pytest.fixture(scope="module")
def out(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("out")
    main(["reproduce", str(folder), "--runs", str(runs), "--workers", "1"])
    return folder


@pytest.mark.thorough
def test_every_claims_figure_names_rows_that_a_study_gives(out):
    readings = (reading for claim in CLAIMS for reading in claim.readings.values())
    for figure in (figure for reading in readings for figure in reading.rule.figures):
        if figure.study == "deletion":
            table = studies.deletion(li.build("dense", li.generate_graph(**RECIPE.graph)))
        else:
            table = pd.read_csv(
                out / f"{figure.study.replace('hops_largest', 'hops')}.csv", dtype={"rows": str}
            )
        chosen = table["measure"] == figure.measure
        for key, value in figure.keys.items():
            chosen &= table[key] == value
        assert chosen.any(), vars(figure)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*did not reach direct success")
def test_the_tables_hold_what_the_primitives_give(runs, out):
    model = li.load(runs / "lmc/seed-0")
    lesions = pd.read_csv(out / "lesions.csv").set_index(["run", "lesion", "measure"]).sort_index()
    expected = li.accuracy(model, model.kg.split("atomic"), li.memory_off())
    row = lesions.loc["lmc", "memory off", "atomic"]
    assert (row["hits"], row["total"], row["source"]) == (
        expected.hits,
        expected.total,
        "recomputed",
    )

    edits = li.edit_row(
        model, *li.sample_edits(model.kg, 80), key_at=Site("mlp", layer=1), overshoot=1
    )
    report = li.propagation(model, edits.at(scale=4))
    cell = "operator == 'row' and component == 'mlp' and layer == 1 and scale == 4"
    pooled = (
        pd.read_csv(out / "edit_map.csv").query(cell).groupby("measure")[["hits", "total"]].sum()
    )
    assert pooled.loc["strong, gated"].tolist() == [report.strong.hits, report.strong.total]
    assert pooled.loc["direct"].tolist() == [report.direct.hits, report.direct.total]


@pytest.mark.thorough
def test_a_record_is_marked_and_too_few_seeds_decide_nothing(runs, out):
    onsets = pd.read_csv(out / "onset.csv").query("run == 'lmc'")
    assert set(onsets["source"]) == {"recorded"}
    assert not li.models(runs).loc[("lmc-onset", 0), "weights"]
    assert set(pd.read_csv(out / "claims.csv")["verdict"]) == {"undecided"}


@pytest.mark.thorough
def test_the_report_stands_alone_and_keeps_names_as_text(out):
    page = (out / "report.html").read_text(encoding="utf-8")
    assert page.count("Plotly.newPlot(") >= 8
    assert not re.search(r"<(script|link)[^>]* (src|href)=", page)
    assert "=&lt;b&gt;x" in page
    assert ODD_NAME not in page
    assert set(pd.read_csv(out / "hops.csv")["run"]) == {f"'{ODD_NAME}"}


@pytest.mark.thorough
def test_other_files_are_not_overwritten(runs, tmp_path):
    (tmp_path / "lesions.csv").write_text("mine")
    with pytest.raises(FileExistsError, match="holds other CSV files"):
        studies.reproduce(tmp_path, runs)
    with pytest.raises(FileNotFoundError, match="holds no runs"):
        studies.reproduce(tmp_path / "new", tmp_path)
    assert (tmp_path / "lesions.csv").read_text() == "mine"


def test_a_setting_is_chosen_on_one_half_and_judged_on_the_other():
    cells = {0: [(0.9, 0.1), (0.9, 0.0)], 1: [(0.6, 0.0), (0.2, 0.3)], 2: [(0.5, 0.0), (1.0, 0.0)]}
    table = pd.DataFrame(
        {"operator": "row", "component": "mlp", "layer": layer, "scale": 1, "half": half}
        | {"measure": measure, "value": value}
        for layer, halves in cells.items()
        for half, values in enumerate(halves)
        for measure, value in zip(("strong", "collateral"), values, strict=True)
    )
    chosen = studies.equal_collateral(table).query("budget == 0.02")
    assert (set(chosen["layer"]), chosen["value"].tolist()) == ({1}, [0.2, 0.3])


def test_an_onset_in_the_decay_does_not_count(shipped):
    values = {cell: studies.onset(shipped(cell))["value"].tolist() for cell in ("lmc", "loop")}
    assert shipped("loop").history.onset > 7000
    assert values == {"lmc": [shipped("lmc").history.onset, 1, 7000], "loop": [np.inf, 0, 7000]}
