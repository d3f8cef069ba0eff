import json
import pathlib
import pickle

import pytest
import torch

import lmc_interp as li
from lmc_interp.data.vocabulary import Vocabulary
from tests.helpers import close, lively, tiny_config, weights_hash


def reloaded(folder):
    return li.load(folder, dtype=torch.float64)


def test_a_model_comes_back_whole(model, tmp_path):
    li.save(model, tmp_path / "new" / "folder")
    loaded = reloaded(tmp_path / "new" / "folder")
    assert (loaded.config, loaded.kg, loaded.history) == (model.config, model.kg, model.history)
    assert weights_hash(loaded) == weights_hash(model)
    assert not loaded.training


def test_each_weight_is_stored_once_and_in_the_type_asked_for(lmc, tmp_path):
    li.save(lmc, tmp_path, dtype=torch.float16)
    size = next(tmp_path.glob("weights-*")).stat().st_size
    assert 0 < size - 2 * sum(p.numel() for p in lmc.parameters()) < 6000
    assert li.load(tmp_path).W_E.equal(lmc.W_E.half().float())


def test_names_stay_text(kg, tmp_path):
    names = ["007", "NA", "null", "São Tomé", "New York", "<b>x</b>", *kg.vocab.entities[6:]]
    renamed = li.KnowledgeGraph(
        Vocabulary(names, kg.vocab.relations), kg.triples, kg.is_ood, kg.chains
    )
    model = lively(tiny_config("loop"), renamed)
    li.save(model, tmp_path)
    assert reloaded(tmp_path).kg.vocab.entities == tuple(names)
    close(reloaded(tmp_path)([("New York", "r1")]), model(torch.tensor([4, 25])))


def test_a_model_without_a_graph(tmp_path):
    model = li.build(tiny_config("dense", d_vocab=11))
    li.save(model, tmp_path)
    assert li.load(tmp_path)(torch.arange(4)).equal(model(torch.arange(4)))


def test_saving_keeps_other_files_and_other_checkpoints(lmc, loop, tmp_path):
    others = {"notes.txt": "mine", "weights-final.safetensors": "mine too", "config.json": "{}"}
    for name, content in others.items():
        (tmp_path / name).write_text(content)
    li.save(lmc, tmp_path)
    li.save(lmc, tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        li.save(loop, tmp_path)
    assert reloaded(tmp_path).config == lmc.config
    li.save(loop, tmp_path, overwrite=True)
    assert reloaded(tmp_path).config == loop.config
    assert {name: (tmp_path / name).read_text() for name in others} == others
    assert len(list(tmp_path.glob("[!.]*"))) == len(others) + 3


def test_a_foreign_manifest_is_never_replaced(lmc, tmp_path):
    (tmp_path / "checkpoint.json").write_text('{"epoch": 3}')
    with pytest.raises(ValueError, match="not written by lmc_interp"):
        li.save(lmc, tmp_path, overwrite=True)
    assert (tmp_path / "checkpoint.json").read_text() == '{"epoch": 3}'


@pytest.mark.parametrize("files_written", range(3))
def test_an_interrupted_save_leaves_the_last_checkpoint(
    lmc, loop, tmp_path, monkeypatch, files_written
):
    li.save(lmc, tmp_path)
    replace, written = pathlib.Path.replace, []

    def interrupted(partial, target):
        if len(written) == files_written:
            raise KeyboardInterrupt
        written.append(replace(partial, target))

    monkeypatch.setattr(pathlib.Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        li.save(loop, tmp_path, overwrite=True)
    assert weights_hash(reloaded(tmp_path)) == weights_hash(lmc)


@pytest.mark.parametrize("pattern", ["weights-*", "graph-*", "checkpoint.json"])
def test_a_truncated_file_is_named(lmc, tmp_path, pattern):
    li.save(lmc, tmp_path)
    [file] = tmp_path.glob(pattern)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{file.name} is truncated or damaged"):
        li.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "format 3.*Upgrade lmc_interp"),
        ({"files": {"weights": "../elsewhere.safetensors"}}, "does not list its tensor files"),
        ({"history": {}}, "is damaged"),
        ({"config": {"d_model": 16}}, "is damaged.*n_heads"),
    ],
)
def test_a_newer_or_altered_manifest_is_refused(lmc, tmp_path, change, message):
    li.save(lmc, tmp_path)
    file = tmp_path / "checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        li.load(tmp_path)


def test_a_manifest_saved_by_a_windows_editor_still_loads(lmc, tmp_path):
    li.save(lmc, tmp_path)
    file = tmp_path / "checkpoint.json"
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert weights_hash(reloaded(tmp_path)) == weights_hash(lmc)


def test_a_pickle_is_never_loaded(lmc, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    li.save(lmc, tmp_path)
    next(tmp_path.glob("weights-*")).write_bytes(pickle.dumps(Touch()))
    with pytest.raises(ValueError, match="damaged"):
        li.load(tmp_path)
    assert not (tmp_path / "unpickled").exists()


def test_weights_that_overflow_are_refused(lmc, tmp_path):
    lmc.W_E.data[0, 0] = 1e6
    with pytest.raises(ValueError, match=r"embed\.weight has values too large"):
        li.save(lmc, tmp_path, dtype=torch.float16)


def test_what_is_not_a_model_says_so(lmc, tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="Did you mean 'dense-mem'"):
        li.load("dense_mem")
    with pytest.raises(FileNotFoundError, match=r"no checkpoint\.json"):
        li.load(tmp_path)
    with pytest.raises(ValueError, match="seed of 'lmc': 99"):
        li.load("lmc", seed=99)
    monkeypatch.chdir(tmp_path)
    li.save(lmc, "lmc")
    with pytest.raises(ValueError, match="both a shipped model and a folder"):
        li.load("lmc")
    assert li.load("./lmc").config == lmc.config != li.load("lmc", seed=0).config
