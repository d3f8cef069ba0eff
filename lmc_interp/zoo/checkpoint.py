"""Models to folders and back. docs/checkpoints.md describes the format."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmc_interp.architectures.config import PART_FIELDS, Config
from lmc_interp.architectures.history import History
from lmc_interp.architectures.transformer import Transformer
from lmc_interp.atomic import one_writer
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.vocabulary import Vocabulary
from lmc_interp.devices import chosen_device
from lmc_interp.errors import unknown
from lmc_interp.zoo import store
from lmc_interp.zoo.catalogue import model_folders, recipe_files

_OPTIONAL_KEYS = ("is_changed", "corpus")


def load_checkpoint(
    source: str | Path,
    seed: int | None = None,
    *,
    step: int | None = None,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Transformer:
    """`load`, for this library's own models."""
    folder, target = _folder_of(source, seed), chosen_device(device)
    if step is not None:
        if step not in (taken := snapshot_steps(folder)):
            raise unknown(f"snapshot of {source}:", step, taken or ["none were taken"])
        folder = snapshot_folder(folder, step)
    manifest = store.read_manifest(folder)
    try:
        # Every field by name: a default in place of a lost one would load another model.
        config = Config(**{n: manifest["config"][n] for n in _config_fields(manifest["version"])})
        history = history_from(manifest["history"])
        kg = _graph_from(folder, manifest) if "graph" in manifest["files"] else None
        stored = store.read_part(folder, manifest, "weights")
    except (KeyError, TypeError) as error:
        raise ValueError(f"{folder / store.MANIFEST} is damaged: {error!r}") from None
    if config.least_parameters > sum(weight.numel() for weight in stored.values()):
        raise ValueError(f"{folder / store.MANIFEST} is damaged: its config outgrows its weights.")
    with torch.inference_mode(False):
        weights = {
            name: _as(weight, dtype).to(target, copy=True) for name, weight in stored.items()
        }
        return Transformer(config, kg, weights=weights, history=history)


def write_model(
    model: Transformer,
    folder: Path,
    *,
    dtype: torch.dtype | None,
    overwrite: bool,
    optimizer: store.Tensors | None = None,
) -> None:
    """`save`, with the optimizer's state if a training run is to go on from here."""
    model.require_rebuildable("saved")
    version = 2 if model.config.has_own_parts else 1
    config = {name: getattr(model.config, name) for name in _config_fields(version)}
    fields: dict[str, Any] = {
        "version": version,
        "config": config,
        "history": history_fields(model.history),
    }
    own = model.stored_weights()
    weights = {name: _as(weight, dtype) for name, weight in own.items()}
    for name, weight in own.items():
        if dtype is not None and not weights[name].isfinite().equal(weight.isfinite()):
            raise ValueError(f"{name} has values too large for {dtype}. Save a wider type.")
    parts: dict[str, store.Tensors] = {"weights": weights}
    if (kg := model.kg) is not None:
        fields["graph"] = {"entities": kg.vocab.entities, "relations": kg.vocab.relations}
        parts["graph"] = _graph_tensors(kg)
    if optimizer is not None:
        parts["optimizer"] = optimizer
    store.write(folder, fields, parts, overwrite=overwrite)


def save_checkpoint(
    model: Transformer, folder: Path, *, dtype: torch.dtype | None, overwrite: bool
) -> None:
    """`write_model`, after which the folder keeps only the snapshots of this model's own run."""
    write_model(model, folder, dtype=dtype, overwrite=overwrite)
    with one_writer(folder):
        for step in snapshot_steps(folder) if overwrite else ():
            if not _led_to(model.history, snapshot_folder(folder, step)):
                store.remove(snapshot_folder(folder, step))


def _led_to(history: History, snapshot: Path) -> bool:
    """Whether a snapshot is from this history's training. As text, NaN equals NaN."""
    try:
        theirs = store.read_manifest(snapshot)["history"]["evaluations"]
    except ValueError, KeyError:
        return False
    shared = min(len(theirs), len(history.evaluations))
    return shared > 0 and json.dumps(theirs[:shared]) == json.dumps(history.evaluations[:shared])


def _config_fields(version: int) -> list[str]:
    return [name for name in Config.__dataclass_fields__ if version > 1 or name not in PART_FIELDS]


def _as(weight: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A part's buffer may hold whole numbers, which stay so."""
    return weight.to(dtype=dtype) if weight.is_floating_point() else weight


def snapshot_folder(run: Path, step: int) -> Path:
    """Where a run keeps the snapshot of one step."""
    return run / "snapshots" / str(step)


def snapshot_steps(run: Path) -> list[int]:
    """The steps of which a run has snapshots."""
    return sorted(int(file.parent.name) for file in run.glob(f"snapshots/*/{store.MANIFEST}"))


def _folder_of(source: str | Path, seed: int | None) -> Path:
    shipped, folder = model_folders(), Path(source).expanduser()
    if not isinstance(source, str) or source not in shipped:
        if isinstance(source, str) and not folder.is_dir() and source in recipe_files():
            raise FileNotFoundError(
                f"{source!r} ships without weights: `lmc-interp train {source}`."
            )
        if not folder.is_dir():
            hub = "A Hugging Face model goes by its full name, such as 'openai-community/gpt2'."
            raise FileNotFoundError(f"{unknown('model (or folder)', str(source), shipped)} {hub}")
        if seed is not None:
            raise ValueError(f"{folder} holds one model; `seed` chooses among shipped ones.")
        return folder
    if seed is None and (folder / store.MANIFEST).is_file():
        raise ValueError(
            f"{source!r} is both a shipped model and a folder here. Write './{source}' for the "
            "folder, or pass seed=0 for the shipped model."
        )
    if (seed or 0) not in shipped[source]:
        raise unknown(f"seed of {source!r}:", seed, shipped[source])
    return shipped[source][seed or 0]


def _graph_tensors(kg: KnowledgeGraph) -> dict[str, Tensor]:
    narrow = (torch.uint8, torch.int16, torch.int32)
    dtype = next(dtype for dtype in narrow if len(kg.vocab) <= torch.iinfo(dtype).max)
    tables = {"triples": kg.triples, **kg.chains}
    return {"is_ood": kg.is_ood} | {name: table.to(dtype) for name, table in tables.items()}


def _graph_from(folder: Path, manifest: dict[str, Any]) -> KnowledgeGraph:
    tables = store.read_part(folder, manifest, "graph")
    chains = {name: tables[name].long() for name in tables.keys() - {"triples", "is_ood"}}
    vocab = Vocabulary(manifest["graph"]["entities"], manifest["graph"]["relations"])
    return KnowledgeGraph(vocab, tables["triples"].long(), tables["is_ood"], chains)


def history_fields(history: History) -> dict[str, Any]:
    """A history for a manifest, without the optional keys that it has no use for."""
    fields = asdict(history)
    return {key: value for key, value in fields.items() if value or key not in _OPTIONAL_KEYS}


def history_from(fields: dict[str, Any]) -> History:
    """The history in a manifest."""
    edits = tuple(map(tuple, fields["edits"]))
    return History(
        fields["recipe"],
        fields["step"],
        tuple(fields["evaluations"]),
        edits,
        is_changed=fields.get("is_changed", bool(edits)),
        corpus=fields.get("corpus"),
    )
