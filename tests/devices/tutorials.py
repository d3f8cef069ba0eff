"""The tutorials as they stand, on the CPU and with every model on another device."""

import re
import runpy
import tempfile
import traceback
import warnings
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
import xarray as xr

import lmc_interp as li
from tests.byte_tokenizer import byte_tokenizer
from tests.devices.calls import assert_same
from tests.families import bridge_around, tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"
TUTORIALS = sorted(file.name for file in EXAMPLES.glob("*.py"))
RESULTS = (torch.Tensor, xr.DataArray, pd.DataFrame, li.Result, li.Report, li.Rate)
# The simulated device is slow, so the tutorials' work is cut down alike on both sides.
MOST_FACTS, TRAINING = (
    10,
    {"steps": 4, "eval_every": 2, "snapshot_every": 2, "precision": "float32"},
)


def results_of(name, device):
    """The results that a tutorial has left in its variables."""
    script = EXAMPLES / name
    train, load, wrap = li.train, li.load, li.wrap
    sample_edits, edit_map = li.sample_edits, li.studies.edit_map
    tokenizer = byte_tokenizer(re.sub(r"\W+", " ", script.read_text(encoding="utf-8")))

    def tiny_gpt2():
        return tiny_model("gpt2", "eager", vocab_size=len(tokenizer), max_position_embeddings=256)

    def boot_there(*_, **__):
        return bridge_around(tiny_gpt2(), tokenizer).to(device)

    def load_there(name, *given, **options):
        if name == "openai-community/gpt2":
            return wrap(tiny_gpt2().to(device), tokenizer)
        return load(name, *given, device=device, **options)

    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        mock.patch.multiple(
            li,
            load=load_there,
            wrap=lambda model, tokenizer: wrap(model.to(device), tokenizer),
            train=lambda *given, **options: train(*given, device=device, **options | TRAINING),
            sample_edits=lambda kg, n, **options: sample_edits(kg, min(n, MOST_FACTS), **options),
        ),
        mock.patch.object(li.studies, "edit_map", lambda model, **_: edit_map(model, 2, [1])),
        mock.patch(
            "transformer_lens.model_bridge.TransformerBridge.boot_transformers",
            boot_there,
        ),
        mock.patch("lmc_interp.editing.corpus.cached_assets_path", return_value=Path(folder)),
        mock.patch("plotly.io.show"),
        warnings.catch_warnings(action="ignore"),
    ):
        variables = runpy.run_path(str(script))
    return {key: value for key, value in variables.items() if _is_result(value)}


def _is_result(value):
    if isinstance(value, dict):
        return bool(value) and all(map(_is_result, value.values()))
    return isinstance(value, RESULTS)


def disagreements_in_tutorial(name, device):
    """What went wrong, if anything did."""
    try:
        expected = results_of(name, "cpu")
        assert expected, "It leaves no result to compare."
        assert_same(results_of(name, device), expected)
    except Exception:
        return {name: traceback.format_exc()}
    return {}
