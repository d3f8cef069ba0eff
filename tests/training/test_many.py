"""Several processes on one run, and several runs on an executor."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import submitit

import lmc_interp as li
from tests.helpers import close, differ, weights_hash

TOML = """
model = "lmc"
steps = 6
lr = 0.01
warmup_steps = 1
balance = 1.0
groups = 8
precision = "float32"
config = { d_model = 8, n_heads = 2, layers_per_step = 1, n_experts = 4, d_expert = 8 }
graph = { entities = 24, relations = 10, degree = 6, phi = 3, min_ood_queries = 12 }
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "tiny.toml").write_text(TOML)
    return tmp_path / "tiny.toml"


@pytest.mark.thorough
def test_two_processes_train_what_one_does(recipe, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # `accelerate launch` needs MPI for processes on the CPU; on GPUs it starts this launcher.
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*launch, "-m", "lmc_interp", "train", recipe, "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Saved in") == 1
    two, one = li.load(tmp_path / "tiny/seed-0"), li.train(recipe, progress=False)
    half = li.train(recipe, groups=4, progress=False)
    for shared, alone in zip(two.parameters(), one.parameters(), strict=True):
        close(shared, alone, atol=1e-4)
    differ(half.W_E, one.W_E, by=1e-2)
    close(two.history.curve["loss"].item(), one.history.curve["loss"].item(), atol=1e-4)


@pytest.mark.thorough
def test_submitit_runs_a_grid(recipe, tmp_path):
    executor = submitit.AutoExecutor(tmp_path / "logs", cluster="local")
    executor.update_parameters(timeout_min=4)
    [folder] = li.train_grid([recipe], tmp_path, seeds=[3], executor=executor, progress=False)
    assert folder == tmp_path / "tiny/seed-3"
    close(li.load(folder).W_E, li.train(recipe, seed=3, progress=False).W_E, atol=1e-4)


def test_a_failed_run_does_not_stop_the_others(recipe, tmp_path):
    other = li.train(recipe, tmp_path / "tiny/seed-0", lr=0.5, progress=False)
    with ThreadPoolExecutor(1) as executor, pytest.raises(ExceptionGroup, match="1 of 2 runs"):
        li.train_grid([recipe], tmp_path, seeds=[0, 1], executor=executor, progress=False)
    assert li.models(tmp_path)["steps"].tolist() == [6, 6]
    assert weights_hash(li.load(tmp_path / "tiny/seed-0")) == weights_hash(other)
