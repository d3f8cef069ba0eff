"""A folder of tensor files and one JSON manifest, which is replaced all at once or not at all.

Tensor files are named by their content and the manifest, which names them, is written last. So
whenever a save is cut short, the manifest in the folder describes a whole checkpoint.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from lmc_interp.atomic import replace_file

MANIFEST = "checkpoint.json"
FORMAT = "lmc_interp"
# Version 2 names a user's parts. Releases that know only version 1 would ignore those.
VERSIONS = (1, 2)

_TENSOR_FILE = re.compile(r"(weights|graph|optimizer)-[0-9a-f]{16}\.safetensors")

Tensors = Mapping[str, Tensor]


def write(
    folder: Path, fields: Mapping[str, Any], parts: Mapping[str, Tensors], *, overwrite: bool
) -> None:
    """Save a checkpoint. Files in the folder that are not part of one are never touched."""
    contents = {
        part: safetensors.torch.save(
            {name: t.detach().cpu().contiguous() for name, t in tensors.items()}
        )
        for part, tensors in parts.items()
    }
    files = {part: _file_name(part, content) for part, content in contents.items()}
    text = json.dumps({"format": FORMAT, **fields, "files": files}, indent=1)
    replaced = read_manifest(folder) if (folder / MANIFEST).exists() else None
    if replaced not in (None, json.loads(text)) and not overwrite:
        raise FileExistsError(
            f"{folder} holds another checkpoint. Choose a new folder, or pass overwrite=True."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for part, content in contents.items():
        replace_file(folder / files[part], content)
    replace_file(folder / MANIFEST, f"{text}\n".encode())
    for name in set(replaced["files"].values() if replaced else ()) - set(files.values()):
        (folder / name).unlink(missing_ok=True)


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest of a checkpoint in a format that this version reads."""
    file = folder / MANIFEST
    if not file.is_file():
        raise FileNotFoundError(f"{folder} is not a checkpoint: it has no {MANIFEST}.")
    try:
        manifest = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is truncated or damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{file} was not written by lmc_interp.")
    if manifest.get("version") not in VERSIONS:
        raise ValueError(
            f"{folder} has checkpoint format {manifest.get('version')!r}, and this lmc_interp "
            f"reads formats up to {VERSIONS[-1]}. Upgrade lmc_interp."
        )
    files = manifest.get("files")
    if not isinstance(files, dict) or not all(
        _TENSOR_FILE.fullmatch(str(f)) for f in files.values()
    ):
        raise ValueError(f"{file} is damaged: it does not list its tensor files.")
    return manifest


def read_part(folder: Path, manifest: Mapping[str, Any], part: str) -> dict[str, Tensor]:
    """The tensors of one file, which must be exactly what was saved."""
    file = folder / manifest["files"][part]
    if not file.is_file():
        raise FileNotFoundError(f"The checkpoint in {folder} lacks its file {file.name}.")
    content = file.read_bytes()
    if _file_name(part, content) != file.name:
        raise ValueError(f"{file} is truncated or damaged: its hash is not the one in its name.")
    return safetensors.torch.load(content)


def _file_name(part: str, content: bytes) -> str:
    return f"{part}-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
