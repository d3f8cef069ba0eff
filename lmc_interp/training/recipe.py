"""Everything that decides a training run's result."""

import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from lmc_interp.errors import unknown
from lmc_interp.zoo.catalogue import recipe_files

MOST_QUERIES = 1_000_000
_STALE_AFTER = {
    "file": ("entities", "relations", "degree"),
    "files": ("dataset",),
    "dataset": ("files",),
}


class Text(BaseModel):
    """A corpus for language modelling: a dataset's name, or text files with a document per line."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    dataset: str | None = None
    files: tuple[str, ...] = ()
    tokenizer: str = "openai-community/gpt2"
    batch: int = Field(16, ge=1)
    validation_fraction: float = Field(0.0005, gt=0, lt=1)


class Recipe(BaseModel):
    """A training run. The defaults are the paper's Table 7; see docs/training.md for each field."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str
    config: dict[str, Any] = {}
    graph: dict[str, Any] = {}
    text: Text | None = None
    seed: int = Field(0, ge=0)
    steps: int = Field(ge=1)
    stop_at_ood: float | None = Field(None, ge=0, lt=1)

    optimizer: Literal["adamw", "muon"] = "adamw"
    lr: float = Field(1e-4, gt=0)
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = Field(0.1, ge=0)
    clip: float = Field(1.0, gt=0)
    warmup_steps: int = Field(2000, ge=0)
    decay_fraction: float = Field(0.0, ge=0, le=1)
    balance: float = Field(0.0, ge=0)
    step_loss: float = Field(0.0, ge=0)

    groups: int = Field(64, ge=1)
    compositions: int = Field(8, ge=1)
    extra_facts: int = Field(1, ge=1)

    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    stored_as: Literal["float32", "float16"] = "float32"
    eval_every: int = Field(500, ge=1)
    snapshot_every: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _fits_a_batch(self) -> Recipe:
        if (count := self.groups * (1 + self.compositions + self.extra_facts)) > MOST_QUERIES:
            raise ValueError(f"A batch of {count:,} queries is past the limit of {MOST_QUERIES:,}")
        return self

    def lr_at(self, step: int) -> float:
        """The learning rate of a step, counted from 0: warm-up, constant, then linear decay."""
        warm = (step + 1) / max(self.warmup_steps, 1)
        cool = (self.steps - step) / max(self.decay_fraction * self.steps, 1)
        return self.lr * min(warm, 1, cool)


def read_recipe(source: str | Path | Recipe, **changes: Any) -> Recipe:
    """A recipe from a shipped name or a TOML file, with any fields changed.

    Changes to `config`, `graph` and `text` are merged into what the recipe has there.
    """
    fields = source.model_dump() if isinstance(source, Recipe) else _read_toml(source, ())
    fields = _changed(fields, changes)
    for name in fields.keys() - Recipe.model_fields.keys():
        raise unknown("recipe field", name, Recipe.model_fields)
    try:
        return Recipe(**fields)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, e['loc'])) or 'groups'}: {e['msg']}" for e in error.errors()]
        raise ValueError(f"The recipe is not valid. {'; '.join(faults)}.") from None


def _changed(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    changed = fields | changes
    for name, value in changes.items():
        if isinstance(value, dict) and isinstance(fields.get(name), dict):
            # Data from elsewhere replaces the settings that only the old source had.
            stale = _STALE_AFTER.keys() & value.keys()
            dropped = {key for source in stale for key in _STALE_AFTER[source]}
            changed[name] = {k: v for k, v in fields[name].items() if k not in dropped} | value
    return changed


def _read_toml(source: str | Path, derived: tuple[Path, ...]) -> dict[str, Any]:
    shipped, beside = recipe_files(), derived[-1].parent if derived else Path()
    file = beside / Path(source).expanduser()
    file = shipped.get(source, file) if isinstance(source, str) else file
    if file.is_dir() or (file.is_file() and file.suffix in (".tsv", ".csv", ".jsonl", ".parquet")):
        raise ValueError(f"{file} is no recipe. For a graph: lmc-interp train lmc --graph {file}")
    if not file.is_file():
        raise unknown("recipe (or file)", str(source), shipped)
    if file.resolve() in derived:
        raise ValueError(f"{file} is its own base.")
    try:
        fields = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{file} is not a TOML file in UTF-8: {error}") from None
    _anchor_files(fields, file.parent)
    if "base" not in fields:
        return fields
    return _changed(_read_toml(str(fields.pop("base")), (*derived, file.resolve())), fields)


def _anchor_files(fields: dict[str, Any], folder: Path) -> None:
    """A recipe's data lies beside it, as its base does, or else in the working folder."""

    def found(name: Any) -> Any:
        return str(folder / name) if isinstance(name, str) and (folder / name).exists() else name

    graph, text = fields.get("graph"), fields.get("text")
    if isinstance(graph, dict) and "file" in graph:
        graph["file"] = found(graph["file"])
    if isinstance(text, dict) and isinstance(text.get("files"), list):
        text["files"] = [found(name) for name in text["files"]]
