"""Everything that decides a training run's result."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lmc_interp.errors import unknown
from lmc_interp.zoo.catalogue import recipe_files


class Recipe(BaseModel):
    """A training run. The defaults are the paper's Table 7; see docs/training.md for each field."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str
    config: dict[str, Any] = {}
    graph: dict[str, int | float] = {}
    seed: int = Field(0, ge=0)
    steps: int = Field(ge=1)

    optimizer: Literal["adamw", "muon"] = "adamw"
    lr: float = Field(1e-4, gt=0)
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = Field(0.1, ge=0)
    clip: float = Field(1.0, gt=0)
    warmup_steps: int = Field(2000, ge=0)
    decay_fraction: float = Field(0.0, ge=0, le=1)
    balance: float = Field(0.0, ge=0)

    groups: int = Field(64, ge=1)
    compositions: int = Field(8, ge=1)
    extra_facts: int = Field(1, ge=1)

    precision: Literal["bfloat16", "float32"] = "bfloat16"
    stored_as: Literal["float32", "float16"] = "float32"
    eval_every: int = Field(500, ge=1)
    snapshot_every: int | None = Field(None, ge=1)

    def lr_at(self, step: int) -> float:
        """The learning rate of a step, counted from 0: warm-up, constant, then linear decay."""
        warm = (step + 1) / max(self.warmup_steps, 1)
        cool = (self.steps - step) / max(self.decay_fraction * self.steps, 1)
        return self.lr * min(warm, 1, cool)


def read_recipe(source: str | Path | Recipe, **changes: Any) -> Recipe:
    """A recipe from a shipped name or a TOML file, with any fields changed.

    Changes to `config` and `graph` are merged into what the recipe has there.
    """
    fields = source.model_dump() if isinstance(source, Recipe) else _read_toml(source)
    for name, value in changes.items():
        merge = isinstance(value, dict) and isinstance(fields.get(name), dict)
        fields[name] = fields[name] | value if merge else value
    for name in fields.keys() - Recipe.model_fields.keys():
        raise unknown("recipe field", name, Recipe.model_fields)
    try:
        return Recipe(**fields)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
        raise ValueError(f"The recipe is not valid. {'; '.join(faults)}.") from None


def _read_toml(source: str | Path) -> dict[str, Any]:
    shipped = recipe_files()
    file = shipped.get(source, Path(source)) if isinstance(source, str) else source
    if not file.is_file():
        raise unknown("recipe (or file)", str(source), shipped)
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{file} is not a TOML file in UTF-8: {error}") from None
