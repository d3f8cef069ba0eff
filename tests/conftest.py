import gc
from functools import cache

import pytest
import torch
from hypothesis import settings

import lmc_interp as li
from tests.helpers import CELLS, GPT2, lively, tiny_config, tiny_graph

torch.set_num_threads(1)  # The tests run in two processes.
settings.register_profile("quick", deadline=None, derandomize=True, database=None, max_examples=60)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=400)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # Or each collection would go through all that torch and transformers have loaded.


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    """What the editors keep by default goes to a folder of this test run."""
    folder = tmp_path_factory.getbasetemp() / "cache"
    monkeypatch.setattr("lmc_interp.editing.corpus.cached_assets_path", lambda _: folder)


@pytest.fixture
def always_resuming(monkeypatch):
    """Tiny models are too little work for a sweep to resume them by itself."""
    monkeypatch.setattr("lmc_interp.engine.running.LEAST_RESUMED_WORK", 0)
    monkeypatch.setattr("lmc_interp.engine.resumed_pass.ENOUGH_TOKENS", 8)


@pytest.fixture(scope="session")
def kg():
    return tiny_graph()


@pytest.fixture(params=CELLS)
def model(request, kg):
    """Each of the four cells, tiny and random."""
    return lively(tiny_config(request.param, bias=True), kg)


@pytest.fixture
def lmc(kg):
    return lively(tiny_config("lmc", bias=True), kg)


@pytest.fixture
def loop(kg):
    return lively(tiny_config("loop"), kg)


@pytest.fixture(scope="session")
def pairs(kg):
    return kg.bridge_pairs(6)


@pytest.fixture(scope="session")
def shipped():
    """Loads a shipped model once. Tests must leave it as it is."""
    return cache(li.load)


@pytest.fixture(params=CELLS)
def trained(request, shipped):
    return shipped(request.param)


@pytest.fixture(scope="session")
def boot():
    """Boots a TransformerBridge once. Tests must leave it as it is."""
    from transformer_lens.model_bridge import TransformerBridge

    return cache(lambda name: TransformerBridge.boot_transformers(name, device="cpu"))


@pytest.fixture
def gpt2(boot):
    return boot(GPT2)
