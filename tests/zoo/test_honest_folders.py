"""A folder holds one run, and a model says of itself only what is true."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import lmc_interp as li
from tests.helpers import RECIPE, tiny_graph, weights_hash


def trained(folder, **changes):
    return li.train(RECIPE, folder, progress=False, **changes)


@pytest.mark.parametrize(
    "change", [lambda m: li.bake(m, li.lesion("experts")), lambda m: m.with_steps(2)]
)
def test_a_changed_model_claims_no_accuracy(shipped, tmp_path, change):
    model = shipped("lmc")
    li.save(model, tmp_path / "same" / "seed-0")
    li.save(change(model), tmp_path / "changed" / "seed-0")
    changed = li.load(tmp_path / "changed" / "seed-0")
    assert changed.history.accuracy == {}
    assert changed.history.curve.equals(model.history.curve)
    assert "accuracy" in model._repr_html_()
    assert "accuracy" not in changed._repr_html_()
    assert li.models(tmp_path)["atomic"].isna().tolist() == [True, False]
    assert model.with_steps(4).history.accuracy == model.history.accuracy


@pytest.mark.thorough
def test_a_folder_has_one_writer(tmp_path):
    other = "import sys, lmc_interp as li; li.save(li.load('loop'), sys.argv[1], overwrite=True)"
    refusals = []

    def meanwhile(model, _):
        with ThreadPoolExecutor() as pool:
            refusals.append(pool.submit(trained, tmp_path, kg=tiny_graph(1)).exception())
            refusals.append(pool.submit(li.save, model, tmp_path, overwrite=True).exception())
        ran = subprocess.run(
            [sys.executable, "-c", other, tmp_path], capture_output=True, text=True
        )
        refusals.append(ran.stderr)
        return True

    model = trained(tmp_path, callback=meanwhile)
    assert ["Another run is writing" in str(refusal) for refusal in refusals] == [True] * 3
    assert weights_hash(li.load(tmp_path)) == weights_hash(model)
    assert trained(tmp_path).history.step == RECIPE.steps


def test_overwriting_replaces_a_run_whole(tmp_path, lmc):
    model = trained(tmp_path, snapshot_every=4)
    (tmp_path / "snapshots" / "8" / "notes.txt").write_text("Mine.")
    li.save(li.bake(model, li.lesion("mlp")), tmp_path, overwrite=True)
    assert li.load(tmp_path, step=4).history.step == 4

    (tmp_path / "checkpoint.json").write_text('{"format": "lmc_')
    (tmp_path / f"optimizer-{'0' * 16}.safetensors").write_text("Left by a killed save.")
    with pytest.raises(ValueError, match="damaged"):
        li.save(lmc, tmp_path)
    li.save(lmc, tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="none were taken"):
        li.load(tmp_path, step=4)
    left = [file.name.split("-")[0] for file in tmp_path.rglob("[!.]*") if file.is_file()]
    assert sorted(left) == ["checkpoint.json", "graph", "notes.txt", "weights"]


def test_a_recipes_graph_is_found_beside_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "exp").mkdir()
    (tmp_path / "exp" / "r.toml").write_text('base = "quick"\ngraph.file = "facts.tsv"')
    for folder, name in (("", "here"), ("exp", "beside")):
        (tmp_path / folder / "facts.tsv").write_text(f"a\tr\t{name}\n{name}\tr\ta\n")
        assert name in li.train("exp/r.toml", steps=1, progress=False).kg.vocab.entities


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [("n_steps", 10**6, "limit"), ("d_model", 10**9, "limit"), ("d_model", 2**15, "outgrows")],
)
def test_a_huge_config_is_refused_before_it_is_built(lmc, tmp_path, field, value, message):
    li.save(lmc, tmp_path)
    manifest = json.loads((tmp_path / "checkpoint.json").read_text())
    manifest["config"][field] = value
    (tmp_path / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=message):
        li.load(tmp_path)


def test_a_huge_batch_is_refused():
    with pytest.raises(ValueError, match="past the limit"):
        trained(None, groups=10**9)
