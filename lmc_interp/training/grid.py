"""Many training runs, on whatever executes functions."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from lmc_interp.training.loop import train
from lmc_interp.training.recipe import Recipe, read_recipe


class Executor(Protocol):
    """Such as those of `concurrent.futures` and submitit: `submit` gives a job with `result()`."""

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...


def train_grid(
    recipes: Iterable[str | Path],
    out: str | Path,
    *,
    seeds: Iterable[int] | None = None,
    executor: Executor | None = None,
    **options: Any,
) -> list[Path]:
    """Train every recipe with every seed, each into `out/RECIPE/seed-SEED`.

    A second call resumes the runs that are unfinished. With an executor, a run that fails does
    not stop the others, and its error is raised when all have ended.

    Args:
        recipes: Shipped recipes' names, or TOML files.
        out: The folder of runs, as `reproduce` reads it.
        seeds: By default each recipe's own.
        executor: Runs them side by side; by default they run here, one after another.
        options: For `train`, recipe fields included.

    Returns:
        Those folders.
    """
    changes = {name: options.pop(name) for name in Recipe.model_fields.keys() & options.keys()}
    seeded = [{}] if seeds is None else [{"seed": seed} for seed in seeds]
    runs: dict[Path, Recipe] = {}
    for source in [recipes] if isinstance(recipes, str | Path) else recipes:
        for seed in seeded:
            recipe = read_recipe(source, **changes | seed)
            folder = Path(out, Path(source).stem, f"seed-{recipe.seed}").expanduser().absolute()
            if runs.setdefault(folder, recipe) != recipe:
                raise ValueError(f"Two recipes would both train into {folder}. Rename one.")
    if executor is None:
        return [_train_into(folder, recipe, options) for folder, recipe in runs.items()]
    jobs = [executor.submit(_train_into, *run, options) for run in runs.items()]
    failures = []
    for folder, job in zip(runs, jobs, strict=True):
        try:
            job.result()
        except Exception as error:
            error.add_note(f"In the run {folder}.")
            failures.append(error)
    if failures:
        raise ExceptionGroup(f"{len(failures)} of {len(runs)} runs failed", failures)
    return list(runs)


def _train_into(folder: Path, recipe: Recipe, options: dict[str, Any]) -> Path:
    train(recipe, folder, **options)
    return folder
