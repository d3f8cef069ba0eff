"""Where the shipped recipes and models lie."""

from importlib.resources import files
from pathlib import Path

from lmc_interp.zoo.store import MANIFEST


def zoo_folder() -> Path:
    """The folder of the shipped recipes and runs."""
    return Path(str(files("lmc_interp_zoo")))


def recipe_files() -> dict[str, Path]:
    """Each shipped recipe by name."""
    return {file.stem: file for file in sorted(zoo_folder().rglob("*.toml"))}


def model_folders() -> dict[str, dict[int, Path]]:
    """Each shipped model's checkpoint, by name and seed."""
    folders: dict[str, dict[int, Path]] = {}
    for manifest in sorted(zoo_folder().glob(f"*/seed-*/{MANIFEST}")):
        folder = manifest.parent
        folders.setdefault(folder.parent.name, {})[int(folder.name.removeprefix("seed-"))] = folder
    return folders
