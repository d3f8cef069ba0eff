import subprocess
import sys

import pytest
import torch

import lmc_interp as li
from lmc_interp.cli import main
from lmc_interp.training.batches import Batches, Packing, unpacked
from lmc_interp.training.muon import StackedMuon
from lmc_interp.training.objective import Objective
from lmc_interp.training.recipe import read_recipe
from tests.helpers import RECIPE, close, is_hooked, last_logits, weights_hash

TOML = """
model = "loop"
steps = 4
groups = 4
config = { d_model = 8, n_heads = 2, layers_per_step = 1 }
graph = { entities = 24, relations = 10, degree = 6, phi = 3, min_ood_queries = 12 }
"""


def train(out=None, **options):
    return li.train(RECIPE, out, progress=False, **options)


def test_packed_batches_give_the_logits_of_unpacked_ones(model, kg):
    batch = Batches(kg, Packing(groups=5, compositions=3, extra_facts=2), 0, "cpu")[7]
    queries = unpacked(batch, kg)
    assert queries.lengths.bincount().tolist() == [0, 0, 15, 15]
    assert queries.answers.equal(batch.answers)
    close(Objective(model, RECIPE).logits(batch)[-1], last_logits(model, queries))


def test_batches_hold_every_fact_and_training_composition_and_nothing_else(kg):
    batches = Batches(kg, Packing(groups=64, compositions=3, extra_facts=2), 0, "cpu")
    seen = {text for step in range(30) for text in unpacked(batches[step], kg).text}
    assert seen == set((kg.split("atomic") + kg.split("train")).text)


@pytest.mark.parametrize("shape", [(12, 20), (20, 12)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_stacked_muon_equals_torchs_on_each_matrix(shape, dtype):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(3, *shape, generator=generator)
    stack, singles = start.clone().requires_grad_(), [m.clone().requires_grad_() for m in start]
    ours = StackedMuon([stack], lr=0.1, weight_decay=0.3, dtype=dtype)
    torchs = torch.optim.Muon(singles, lr=0.1, weight_decay=0.3, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        stack.grad = torch.randn(stack.shape, generator=generator)
        for single, grad in zip(singles, stack.grad, strict=True):
            single.grad = grad.clone()
        ours.step()
        torchs.step()
    assert (stack - torch.stack(singles)).norm() < 0.03 * (stack - start).norm()


def test_the_defaults_are_table_7():
    recipe = li.Recipe(model="lmc-paper", steps=10_000)
    assert (recipe.optimizer, recipe.betas, recipe.weight_decay, recipe.clip) == (
        "adamw",
        (0.9, 0.95),
        0.1,
        1,
    )
    assert [recipe.lr_at(step) for step in (999, 1999, 9999)] == [5e-5, 1e-4, 1e-4]
    assert recipe.groups * recipe.compositions == 512


@pytest.mark.parametrize(("is_native", "precision"), [(True, "bfloat16"), (False, "float32")])
def test_bfloat16_is_the_default_only_where_it_is_native(is_native, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    with torch.profiler.profile(record_shapes=True) as profile:
        model = train(optimizer="muon", steps=1)
    assert model.history.recipe["precision"] == precision
    types = {dtype for event in profile.events() for dtype in event.input_dtypes}
    assert ("c10::BFloat16" in types) == is_native


def test_a_run_keeps_its_precision_on_another_processor(tmp_path, monkeypatch):
    train(tmp_path, precision="bfloat16", callback=lambda model, row: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert weights_hash(train(tmp_path)) == weights_hash(train(precision="bfloat16"))


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_training_learns(optimizer):
    model = train(optimizer=optimizer, steps=150, eval_every=75, groups=32, config={"d_model": 32})
    curve = model.history.curve
    assert curve.index.tolist() == [75, 150]
    assert curve["train"].iloc[-1] > 0.25  # Chance is 1/24.
    assert curve["ood"].iloc[-1] == li.accuracy(model, model.kg.split("ood")).value
    assert not is_hooked(model)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_resumed_run_is_as_if_never_stopped(optimizer, tmp_path):
    whole = train(optimizer=optimizer)
    stopped = train(tmp_path, optimizer=optimizer, callback=lambda model, row: row["step"] == 8)
    assert stopped.history.step == 8
    seen = []
    resumed = train(tmp_path, optimizer=optimizer, callback=lambda _, row: seen.append(row["step"]))
    assert seen == [12]
    for model in (resumed, li.load(tmp_path), train(tmp_path, optimizer=optimizer)):
        assert weights_hash(model) == weights_hash(whole)
        assert model.history == whole.history
    assert not list(tmp_path.glob("optimizer-*"))


@pytest.mark.thorough
def test_a_run_killed_during_a_save_resumes(tmp_path):
    script = f"""
import os, signal, torch, lmc_interp as li
torch.set_num_threads({torch.get_num_threads()})
def die_in_the_next_save(model, row):
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGTERM)
li.train(li.Recipe(**{RECIPE.model_dump()}), {str(tmp_path)!r}, callback=die_in_the_next_save)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode
    assert list(tmp_path.glob(".*partial"))
    assert li.load(tmp_path).history.step == 4
    assert weights_hash(train(tmp_path)) == weights_hash(train())
    assert not list(tmp_path.glob(".*partial"))
    assert len(list(tmp_path.glob("[!.]*"))) == 3


def test_snapshots(tmp_path):
    hashes = {}
    train(
        tmp_path,
        snapshot_every=6,
        callback=lambda m, row: hashes.update({row["step"]: weights_hash(m)}),
    )
    assert weights_hash(li.load(tmp_path, step=6)) == hashes[6] != hashes[12]
    with pytest.raises(ValueError, match="Choose from: 6, 12"):
        li.load(tmp_path, step=5)


def test_half_precision_is_measured_as_stored(tmp_path):
    assert weights_hash(train(tmp_path, stored_as="float16")) == weights_hash(li.load(tmp_path))


def test_the_onset_is_the_first_evaluation_above_a_tenth():
    from lmc_interp.architectures.history import History

    rows = [
        {"step": step, "ood": ood} for step, ood in ((10, 0.1), (20, 0.11), (30, 0.05), (40, 0.9))
    ]
    assert History(evaluations=tuple(rows)).onset == 20
    assert History(evaluations=tuple(rows[:1])).onset is None


def test_another_run_in_the_folder_is_left_alone(tmp_path):
    first = train(tmp_path)
    with pytest.raises(FileExistsError, match="seed is 0 there and 1 here"):
        train(tmp_path, seed=1)
    assert weights_hash(li.load(tmp_path)) == weights_hash(first)


def test_a_diverged_run_keeps_its_last_good_checkpoint(tmp_path):
    with pytest.raises(FloatingPointError, match="step 8"):
        train(tmp_path, callback=lambda model, row: model.W_E.data.fill_(torch.nan))
    assert li.load(tmp_path).W_E.isfinite().all()


def test_the_command_trains_from_a_file_saved_on_windows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_text(TOML, encoding="utf-8-sig", newline="\r\n")
    main(["train", "mine.toml", "--seeds", "3"])
    assert "atomic: " in capsys.readouterr().out
    assert li.load("runs/mine/seed-3").history.recipe["seed"] == 3
    with pytest.raises(SystemExit, match="Unknown recipe"):
        main(["train", "missing.toml"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TOML + "learning_rate = 1", "Unknown recipe field 'learning_rate'"),
        (TOML + "lr = -1", "lr: Input should be greater than 0"),
        (TOML + "lr = 1,5", "line 7"),
        (TOML.replace("steps = 4", ""), "steps: Field required"),
        (TOML.replace("entities", "entitys"), "Did you mean 'entities'"),
        (TOML.replace("d_model", "dmodel"), "Did you mean 'd_model'"),
        (TOML.replace("d_model = 8", 'd_model = 8, looped = "no"'), "looped must be True or False"),
    ],
)
def test_bad_recipes_name_their_cause(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(ValueError, match=message):
        li.train(read_recipe(tmp_path / "bad.toml"))


def test_a_run_stops_once_it_has_crossed_and_stays_stopped(tmp_path):
    first = next(row["step"] for row in train().history.evaluations if row["ood"] > 0)
    assert first < RECIPE.steps
    for _ in range(2):
        assert train(tmp_path, stop_at_ood=0).history.step == first


def test_an_unfinished_run_at_a_constant_rate_can_be_given_more_steps(tmp_path):
    train(tmp_path, decay_fraction=0, callback=lambda model, row: row["step"] == 8)
    longer = train(tmp_path, decay_fraction=0, steps=16)
    assert weights_hash(longer) == weights_hash(train(decay_fraction=0, steps=16))


def test_the_step_loss_is_the_mean_over_earlier_steps_outputs(lmc, kg):
    batch = Batches(kg, Packing(groups=4), 0, "cpu")[0]
    plain = RECIPE.model_copy(update={"precision": "float32"})
    losses = [Objective(lmc, plain.model_copy(update={"step_loss": w}))(batch) for w in (0, 2)]
    site = li.Site("resid_pre_memory", pos=-1)
    latents = li.run(lmc, unpacked(batch, kg), record=site)[site]
    logits = lmc.unembed(lmc.ln_final(latents)).mT
    expected = torch.nn.functional.cross_entropy(logits, batch.answers[:, None].expand(-1, 3))
    close(losses[1] - losses[0], 2 * expected)


def test_a_recipe_derives_from_a_file_beside_it(tmp_path):
    (tmp_path / "a.toml").write_text('base = "lmc-coarse"\nlr = 0.5')
    (tmp_path / "b.toml").write_text('base = "a.toml"\nconfig = { top_k = 1 }')
    assert read_recipe(tmp_path / "b.toml") == read_recipe(
        "lmc-coarse", lr=0.5, config={"top_k": 1}
    )
    (tmp_path / "a.toml").write_text('base = "b.toml"')
    with pytest.raises(ValueError, match="is its own base"):
        read_recipe(tmp_path / "b.toml")
