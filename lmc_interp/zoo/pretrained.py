"""Hugging Face models, by hub name or folder."""

from pathlib import Path
from typing import Any

import torch

from lmc_interp.descriptions.models import wrap
from lmc_interp.descriptions.wrapped import Wrapped
from lmc_interp.zoo.store import MANIFEST


def is_pretrained(source: str | Path) -> bool:
    """Whether it is a Hugging Face folder, or reads as "owner/name" and as no path here."""
    path = Path(source).expanduser()
    if path.is_dir():
        return (path / "config.json").is_file() and not (path / MANIFEST).is_file()
    if not isinstance(source, str) or source.count("/") != 1:
        return False
    return not source.startswith((".", "/", "~")) and not source.endswith("/")


def load_pretrained(source: str | Path, device: str | torch.device, dtype: torch.dtype) -> Wrapped:
    """The model with its tokenizer, from safetensors and from transformers' own classes alone."""
    from transformers import AutoModelForCausalLM  # Slow to import.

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
    with torch.inference_mode(False):
        return wrap(model.to(device))
