"""A folder of tensor files and one JSON manifest, which is replaced all at once or not at all.

Tensor files are named by their content and the manifest, which names them, is written last. So
whenever a save is cut short, the manifest in the folder describes a whole checkpoint.
"""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from lmc_interp.atomic import one_writer, replace_file

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Format:
    """One kind of folder: what it holds, its manifest's name, and the manifest's "format"."""

    noun: str
    manifest: str
    name: str
    versions: tuple[int, ...]
    parts: tuple[str, ...]


class Damaged(ValueError):
    """A manifest cannot be read."""


# Version 2 names a user's parts. Releases that know only version 1 would ignore those.
CHECKPOINT = Format(
    "checkpoint",
    "checkpoint.json",
    "lmc_interp",
    versions=(1, 2),
    parts=("weights", "graph", "optimizer"),
)
MANIFEST = CHECKPOINT.manifest

_PART_FILE = re.compile(r"[a-z]+-[0-9a-f]{16}\.(safetensors|parquet)")


def write(
    folder: Path,
    fields: Mapping[str, Any],
    parts: Mapping[str, Tensors | bytes],
    *,
    overwrite: bool,
    kind: Format = CHECKPOINT,
) -> None:
    """Save tensors, or a Parquet file's bytes. Other files in the folder are never touched."""
    contents = {part: _content(given) for part, given in parts.items()}
    files = {part: _file_name(part, content) for part, content in contents.items()}
    text = json.dumps({"format": kind.name, **fields, "files": files}, indent=1)
    with one_writer(folder):
        replaced = _manifest_to_replace(folder, kind, overwrite)
        if replaced is not None and json.dumps(replaced, indent=1) != text and not overwrite:
            raise FileExistsError(
                f"{folder} holds another {kind.noun}. Choose a new folder, or pass overwrite=True."
            )
        for part, content in contents.items():
            replace_file(folder / files[part], content)
        replace_file(folder / kind.manifest, f"{text}\n".encode())
        _remove_parts(folder, kind, but=files.values())


def remove(folder: Path, kind: Format = CHECKPOINT) -> None:
    """Delete what `write` put in a folder, and the folder too if nothing else is in it."""
    (folder / kind.manifest).unlink()
    _remove_parts(folder, kind)
    if not any(folder.iterdir()):
        folder.rmdir()


def _manifest_to_replace(folder: Path, kind: Format, overwrite: bool) -> dict[str, Any] | None:
    """A damaged one may be overwritten, but never another program's, or a newer release's."""
    try:
        return read_manifest(folder, kind) if (folder / kind.manifest).exists() else None
    except Damaged:
        if overwrite:
            return None
        raise


def _remove_parts(folder: Path, kind: Format, but: Collection[str] = ()) -> None:
    """Those of the manifest that was replaced, and any that a killed save has left."""
    for file in folder.iterdir():
        is_ours = _PART_FILE.fullmatch(file.name) and file.name.partition("-")[0] in kind.parts
        if is_ours and file.name not in but:
            file.unlink()


def read_manifest(folder: Path, kind: Format = CHECKPOINT) -> dict[str, Any]:
    """A folder's manifest, in a format that this version reads."""
    file = folder / kind.manifest
    if not file.is_file():
        raise FileNotFoundError(f"{folder} is not a {kind.noun}: it has no {kind.manifest}.")
    try:
        manifest = json.loads(file.read_bytes())
    except ValueError as error:
        raise Damaged(f"{file} is truncated or damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != kind.name:
        raise ValueError(f"{file} was not written by lmc_interp.")
    if manifest.get("version") not in kind.versions:
        raise ValueError(
            f"{folder} has {kind.noun} format {manifest.get('version')!r}, and this lmc_interp "
            f"reads formats up to {kind.versions[-1]}. Upgrade lmc_interp."
        )
    files = manifest.get("files")
    if not isinstance(files, dict) or not all(_PART_FILE.fullmatch(str(f)) for f in files.values()):
        raise Damaged(f"{file} is damaged: it does not list its tensor files.")
    return manifest


def read_part(folder: Path, manifest: Mapping[str, Any], part: str) -> dict[str, Tensor]:
    """The tensors of one file."""
    return safetensors.torch.load(read_file(folder, manifest, part))


def read_file(folder: Path, manifest: Mapping[str, Any], part: str) -> bytes:
    """One file, which must be exactly what was saved."""
    file = folder / manifest["files"][part]
    if not file.is_file():
        raise FileNotFoundError(f"What was saved in {folder} lacks its file {file.name}.")
    content = file.read_bytes()
    if _file_name(part, content) != file.name:
        raise ValueError(f"{file} is truncated or damaged: its hash is not the one in its name.")
    return content


def _content(part: Tensors | bytes) -> bytes:
    if isinstance(part, bytes):
        return part
    return safetensors.torch.save({name: t.detach().cpu().contiguous() for name, t in part.items()})


def _file_name(part: str, content: bytes) -> str:
    suffix = "parquet" if part == "rows" else "safetensors"
    return f"{part}-{hashlib.sha256(content).hexdigest()[:16]}.{suffix}"
