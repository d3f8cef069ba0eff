"""`save` and `load`, for every kind of thing that has a folder."""

from pathlib import Path
from typing import Any

import torch

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.editing.edit import Edit, Edits
from lmc_interp.editing.report import Report
from lmc_interp.zoo import store
from lmc_interp.zoo.catalogue import model_folders
from lmc_interp.zoo.checkpoint import load_checkpoint, save_checkpoint
from lmc_interp.zoo.edits import EDIT, REPORT, load_edit, load_report, save_edit, save_report
from lmc_interp.zoo.pretrained import CONFIG, is_pretrained, load_pretrained, save_pretrained

# The file by which each kind of folder is known.
_MANIFESTS = (store.MANIFEST, CONFIG, EDIT.manifest, REPORT.manifest)


def load(
    source: str | Path,
    seed: int | None = None,
    *,
    step: int | None = None,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Any:
    """Open a trained model, an edit or a report. No pickle is read, and no code is run.

    Args:
        source: A name from `models()`, such as "lmc"; a folder from `save` or `train`; or a
            Hugging Face causal model's folder or hub name, such as "openai-community/gpt2".
        seed: Which run of a shipped model; 0 by default.
        step: The snapshot of a training run that was taken after this many steps.
        device: Where to put a model's weights, such as "cuda" or "mps"; "auto" takes the
            accelerator if there is one.
        dtype: What to convert them to.

    Returns:
        A `Transformer` with its graph; for a Hugging Face model, what `wrap` gives; or the edit or
        the report that was saved.
    """
    folder, is_shipped = (
        Path(source).expanduser(),
        isinstance(source, str) and source in model_folders(),
    )
    for kind, read in ((EDIT, load_edit), (REPORT, load_report)):
        if not is_shipped and _manifest_in(folder) == kind.manifest:
            try:
                return read(folder)
            except (KeyError, TypeError) as error:
                raise ValueError(f"{folder / kind.manifest} is damaged: {error!r}") from None
    if not is_pretrained(source):
        return load_checkpoint(source, seed, step=step, device=device, dtype=dtype)
    if seed is not None or step is not None:
        raise ValueError(f"{source} is a Hugging Face model, which has no `seed` and no `step`.")
    return load_pretrained(source, device, dtype)


def save(
    model: Any, folder: str | Path, *, dtype: torch.dtype | None = None, overwrite: bool = False
) -> None:
    """Write a model, an edit or a report to a folder.

    Args:
        model: One of ours is saved with its config, graph and history. A Hugging Face model is
            saved with its tokenizer, as transformers opens it. Hooks, and what `applied` adds,
            are not saved: `bake` an edit or a lesion to keep it.
        folder: Made if need be. Other files in it are left alone.
        dtype: What to store the weights of one of our models as; by default, what they are.
        overwrite: Replace a different one in that folder, which is otherwise an error. The
            snapshots of another run go with it.
    """
    if isinstance(model, str | Path):
        raise TypeError("Expected a model, an edit or a report, and then a folder.")
    path = Path(folder).expanduser()
    if isinstance(model, Transformer):
        _require_no_other_kind(path, store.MANIFEST, (EDIT.manifest, REPORT.manifest))
        save_checkpoint(model, path, dtype=dtype, overwrite=overwrite)
    elif dtype is not None:
        raise ValueError("`dtype` is for this library's own models. Convert others before saving.")
    elif isinstance(model, Edit | Edits):
        _require_no_other_kind(path, EDIT.manifest)
        save_edit(model, path, overwrite)
    elif isinstance(model, Report):
        _require_no_other_kind(path, REPORT.manifest)
        save_report(model, path, overwrite)
    else:
        _require_no_other_kind(path, CONFIG)
        save_pretrained(model, path, overwrite)


def _manifest_in(folder: Path) -> str | None:
    return next((name for name in _MANIFESTS if (folder / name).is_file()), None)


def _require_no_other_kind(folder: Path, own: str, others: tuple[str, ...] = _MANIFESTS) -> None:
    """`load` could open only one of two."""
    if (found := _manifest_in(folder)) in others and found != own:
        raise FileExistsError(
            f"{folder} holds something else, with a {found}. Choose a new folder."
        )
