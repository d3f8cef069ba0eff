"""Hugging Face models, by hub name or folder."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
lazy from transformers import AutoModelForCausalLM

from lmc_interp.atomic import one_writer
from lmc_interp.descriptions.models import wrap
from lmc_interp.descriptions.views import is_instance, remember_edits, view_of
from lmc_interp.descriptions.wrapped import Wrapped
from lmc_interp.devices import chosen_device
from lmc_interp.zoo.store import MANIFEST

CONFIG = "config.json"
# The edits that are baked into the weights, beside transformers' own files.
_EDITS = "lmc_interp_edits.json"


def is_pretrained(source: str | Path) -> bool:
    """Whether it is a Hugging Face folder, or reads as "owner/name" and as no path here."""
    path = Path(source).expanduser()
    if path.is_dir():
        return (path / CONFIG).is_file() and not (path / MANIFEST).is_file()
    if not isinstance(source, str) or source.count("/") != 1:
        return False
    return not source.startswith((".", "/", "~")) and not source.endswith("/")


def load_pretrained(source: str | Path, device: str | torch.device, dtype: torch.dtype) -> Wrapped:
    """The model with its tokenizer, from safetensors and from transformers' own classes alone."""
    target = chosen_device(device)
    name = str(Path(source).expanduser()) if Path(source).expanduser().is_dir() else str(source)
    try:
        with torch.inference_mode(False):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                name,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
    except OSError as error:
        raise FileNotFoundError(
            f"{source} is no checkpoint here, and did not load as a Hugging Face model: {error}"
        ) from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # Transformers would draw them at random.
        raise ValueError(
            f"{source} lacks {len(missing):,} weights of a causal language model, such as "
            f"{missing[0]}."
        )
    if (log := Path(name) / _EDITS).is_file():
        remember_edits(model, tuple(map(tuple, json.loads(log.read_bytes())["edits"])))
    with torch.inference_mode(False):
        return wrap(model.to(target))


def save_pretrained(model: Any, folder: Path, overwrite: bool) -> None:
    """With its tokenizer. Nothing in the folder changes until all files have been written."""
    view = view_of(model)
    inner: Any = view.root
    if not is_instance(inner, "transformers", "PreTrainedModel"):
        raise TypeError(
            "Of other libraries' models, only Hugging Face's are saved. Bake an edit into one of "
            "those, or save the edit itself."
        )
    with one_writer(folder), TemporaryDirectory(dir=folder, prefix=".partial-") as partial:
        if (folder / CONFIG).exists() and not overwrite:
            raise FileExistsError(
                f"{folder} holds a model. Choose a new folder, or pass overwrite=True."
            )
        inner.save_pretrained(partial)
        if (tokenizer := view.task.vocabulary.tokenizer) is not None:
            tokenizer.save_pretrained(partial)
        (Path(partial) / _EDITS).write_text(json.dumps({"version": 1, "edits": view.baked_edits}))
        # Without its config the folder is no model, so it is never taken for a mix of two.
        (folder / CONFIG).unlink(missing_ok=True)
        for stale in [*folder.glob("model.safetensors*"), *folder.glob("model-*-of-*.safetensors")]:
            stale.unlink()
        for file in sorted(Path(partial).iterdir(), key=lambda file: file.name == CONFIG):
            file.replace(folder / file.name)
