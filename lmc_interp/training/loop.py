"""The training loop."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.history import History
from lmc_interp.architectures.registry import get_config
from lmc_interp.architectures.transformer import Transformer
from lmc_interp.atomic import one_writer
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.training.graph_data import GraphData, graph_of
from lmc_interp.training.objective import Objective
from lmc_interp.training.optimizers import Optimizers
from lmc_interp.training.precision import fastest_precision
from lmc_interp.training.recipe import Recipe, read_recipe
from lmc_interp.training.team import Team
from lmc_interp.training.text_data import TextData
from lmc_interp.zoo import store
from lmc_interp.zoo.checkpoint import load_checkpoint, snapshot_folder, write_model

Callback = Callable[[Transformer, Mapping[str, float]], bool | None]


def train(
    recipe: str | Path | Recipe,
    out: str | Path | None = None,
    *,
    kg: KnowledgeGraph | None = None,
    device: str | torch.device = "cpu",
    compile: bool = False,
    callback: Callback | None = None,
    progress: bool = True,
    **changes: Any,
) -> Transformer:
    """Train a model on a graph or on text.

    Under `accelerate launch`, the processes share each batch.

    Args:
        recipe: A shipped recipe's name, a TOML file or a `Recipe`.
        out: A folder that gets a checkpoint at every evaluation. If it holds one of this recipe,
            training goes on from there as if it had never stopped.
        kg: A graph to use in place of the one that the recipe generates.
        device: Such as "cpu", "cuda" or "mps"; "auto" takes the accelerator if there is one.
        compile: Use `torch.compile`, which needs a C++ compiler on the CPU.
        callback: Called with the model and the curve's new row after each evaluation. If it
            returns True, training stops there, and can be resumed.
        progress: Show a progress bar.
        changes: Recipe fields to change, such as `steps=2000` or `config={"d_model": 64}`.

    Returns:
        The trained `Transformer`. Its `history` has the curve and the grokking onset.
    """
    recipe = read_recipe(recipe, **changes)
    config = get_config(recipe.model, **recipe.config)
    team = Team(device)
    data: GraphData | TextData
    if recipe.text is not None:
        if kg is not None or recipe.graph or recipe.stop_at_ood is not None:
            raise ValueError("A recipe with `text` takes neither a graph nor stop_at_ood.")
        data = TextData(recipe, config, team)
    else:
        if kg is not None:  # Or the recipe would describe another graph.
            recipe = recipe.model_copy(update={"graph": {}})
        kg = kg or graph_of(recipe)
        data = GraphData(recipe, kg, team)
    folder = None if out is None else Path(out).expanduser()
    if recipe.precision == "auto":
        recipe = recipe.model_copy(update={"precision": _precision(folder, team.device)})
    alone = one_writer(folder) if folder is not None and team.is_leader else nullcontext()
    with alone, torch.inference_mode(False), torch.enable_grad(), _denormals_flushed():
        model, optimizers = _start(recipe, config, kg, data.corpus, folder, team.device)
        if config.has_own_parts:
            data.check_parts(model)
        objective = team.joined(Objective(model, recipe, compile=compile, averaged=team.mean))
        start = model.history.step
        steps = range(start + 1, 1 + (start if _has_crossed(model, recipe) else recipe.steps))
        hidden = not (progress and team.is_leader)
        with tqdm(steps, initial=start, total=recipe.steps, disable=hidden) as bar:
            for step in bar:
                loss = objective(data.batch(step))
                loss.backward()
                optimizers.step(step - 1)
                snapshot = recipe.snapshot_every and step % recipe.snapshot_every == 0
                if step % recipe.eval_every and step < recipe.steps and not snapshot:
                    continue
                row = _evaluate(model, recipe, data, step, team.mean(loss.detach()).item())
                bar.set_postfix({name: f"{row[name]:.3f}" for name in ("loss", *data.measures)})
                if folder is not None and team.is_leader:
                    _save(model, optimizers, folder, snapshot=bool(snapshot))
                stopped = callback is not None and callback(model, dict(row)) is True
                if team.any(stopped or _has_crossed(model, recipe)):
                    break
    team.wait()
    return model


def _precision(folder: Path | None, device: torch.device) -> str:
    """What "auto" means: a run that is resumed keeps its precision, on whatever machine."""
    if folder is not None and (folder / store.MANIFEST).exists():
        earlier = store.read_manifest(folder).get("history", {}).get("recipe") or {}
        return earlier.get("precision", fastest_precision(device))
    return fastest_precision(device)


def _has_crossed(model: Transformer, recipe: Recipe) -> bool:
    goal, evaluations = recipe.stop_at_ood, model.history.evaluations
    return goal is not None and bool(evaluations) and evaluations[-1]["ood"] > goal


def _start(
    recipe: Recipe,
    config: Config,
    kg: KnowledgeGraph | None,
    corpus: str | None,
    folder: Path | None,
    device: torch.device,
) -> tuple[Transformer, Optimizers]:
    """A new model and optimizers, or those of the checkpoint in the folder."""
    fields = recipe.model_dump(mode="json")
    if folder is None or not (folder / store.MANIFEST).exists():
        history = History(fields, corpus=corpus)
        model = Transformer(config, kg, seed=recipe.seed, history=history).to(device)
        return model, Optimizers(model, recipe)

    model, manifest = load_checkpoint(folder, device=device), store.read_manifest(folder)
    saved = Recipe(**model.history.recipe).model_dump(mode="json") if model.history.recipe else {}
    # The graph itself is compared, so its file may move. A constant rate may run for longer.
    free = {"graph"} | ({"steps"} if _can_be_extended(model, recipe, manifest) else set())
    differences = [
        f"{name} is {saved.get(name)!r} there and {value!r} here"
        for name, value in fields.items()
        if saved.get(name) != value and name not in free
    ]
    if model.history.corpus not in (None, corpus):  # Release 0.1.0 kept no hash.
        differences.append("its text was different")
    if differences or model.kg != kg or model.config != config or model.history.is_changed:
        cause = "; ".join(differences[:3]) or "its graph or config differs, or it was changed since"
        raise FileExistsError(f"{folder} holds another run: {cause}. Choose a new folder.")
    model.history = replace(model.history, recipe=fields)
    optimizers = Optimizers(model, recipe)
    if model.history.step < recipe.steps:
        if "optimizer" not in manifest["files"]:
            raise FileExistsError(f"{folder} holds no optimizer state, so its run cannot go on.")
        optimizers.restore(store.read_part(folder, manifest, "optimizer"))
    return model, optimizers


def _can_be_extended(model: Transformer, recipe: Recipe, manifest: Mapping[str, Any]) -> bool:
    resumable = "optimizer" in manifest["files"] and model.history.step < recipe.steps
    return resumable and not recipe.decay_fraction


def _evaluate(
    model: Transformer, recipe: Recipe, data: GraphData | TextData, step: int, loss: float
) -> dict[str, float]:
    """Add a row to the curve. The last one is of the weights as stored, on all the data."""
    if not torch.tensor(loss).isfinite():
        raise FloatingPointError(f"The loss is {loss} at step {step}. Lower the learning rate.")
    last = step == recipe.steps
    if last:
        for parameter in model.parameters():
            parameter.data.copy_(parameter.data.to(getattr(torch, recipe.stored_as)))
    row = {"step": step, "lr": recipe.lr_at(step - 1), "loss": loss, **data.evaluate(model, last)}
    evaluations = (*model.history.evaluations, row)
    model.history = replace(model.history, step=step, evaluations=evaluations)
    return row


def _save(model: Transformer, optimizers: Optimizers, folder: Path, *, snapshot: bool) -> None:
    recipe, step = optimizers.recipe, model.history.step
    stored_as = getattr(torch, recipe.stored_as)
    if snapshot:  # First, since a run that resumes after this step will not come back to it.
        write_model(model, snapshot_folder(folder, step), dtype=stored_as, overwrite=True)
    if step == recipe.steps:
        write_model(model, folder, dtype=stored_as, overwrite=True)
    else:
        write_model(model, folder, dtype=None, overwrite=True, optimizer=optimizers.state())


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Gradients of facts that are already learnt underflow, which slows many CPUs down."""
    were_flushed = (torch.tensor(1e-30) * 1e-10).item() == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(were_flushed)
