import pandas as pd
import pytest

import lmc_interp as li
from lmc_interp import Site, studies
from lmc_interp.cli import main
from lmc_interp.studies import edit_sites, pipeline


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*did not reach direct success")
def test_a_cell_of_every_recorded_map_is_what_the_weights_give():
    maps = pipeline.shipped_maps()
    assert {(cell, seed) for cell in pipeline.CELLS for seed in range(5)} < maps.keys()
    for number, ((name, seed), table) in enumerate(maps.items()):
        model, layer, scale = li.load(name, seed), number % 6, (1, 2, 4)[number // 6 % 3]
        site = Site("mlp", layer=layer)
        edits = li.edit_row(model, *li.sample_edits(model.kg, 80), key_at=site, overshoot=1)
        strong = li.propagation(model, edits.at(scale=scale), unrelated=0).strong
        cell = f"operator == 'row' and component == 'mlp' and layer == {layer} and scale == {scale}"
        recorded = table.query(f"{cell} and measure == 'strong, gated'")[["hits", "total"]].sum()
        # Another processor may round one edit to the next strength.
        assert recorded.tolist() == pytest.approx([strong.hits, strong.total], abs=8), (name, seed)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "source", "scales"),
    [([], "recorded", {1, 2, 4}), (["--recompute-maps"], "recomputed", {3})],
)
def test_the_zoos_maps_are_marked_or_recomputed(flags, source, scales, tmp_path, monkeypatch):
    def edit_map(model):
        return studies.edit_map(model, n_facts=8, scales=[3])

    one_run = [run for run in pipeline.find_runs() if (run.name, run.seed) == ("loop", 0)]
    monkeypatch.setattr(pipeline, "find_runs", lambda _: one_run)
    monkeypatch.setattr(edit_sites, "edit_map", edit_map)
    main(["reproduce", str(tmp_path), "--workers", "1", *flags])

    tables = {file.stem: pd.read_csv(file) for file in tmp_path.glob("*.csv")}
    assert set(tables["edit_map"]["scale"]) == scales
    assert {*tables["edit_map"]["source"], *tables["equal_collateral"]["source"]} == {source}
    assert set(tables["propagation"]["source"]) == {"recomputed"}
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert ("edit_map.csv. † Recorded" in page) == (source == "recorded")
