"""The `lmc-interp` command."""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import torch

from lmc_interp.descriptions.views import view_of
from lmc_interp.descriptions.wrapped import Wrapped
from lmc_interp.editing.case_files import read_cases
from lmc_interp.editing.joint import MethodName, edit_jointly
from lmc_interp.editing.propagation import propagation
from lmc_interp.errors import require_count
from lmc_interp.interventions.baking import bake
from lmc_interp.localization.keys import key_site
from lmc_interp.training.grid import train_grid
from lmc_interp.zoo.checkpoint import load_checkpoint
from lmc_interp.zoo.saving import load, save
lazy from lmc_interp.studies import reproduce
lazy from lmc_interp.studies.edits import edit_report

_USERS_ERRORS = (ValueError, OSError, FloatingPointError, NotImplementedError)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line."""
    options = _parser().parse_args(arguments)
    try:
        with _workers(options.workers) as executor:
            options.run(options, executor)
    except ExceptionGroup as group:
        causes = [" ".join([str(error), *error.__notes__]) for error in group.exceptions]
        sys.exit("\n".join([f"lmc-interp: {group.message}.", *causes]))
    except _USERS_ERRORS as error:
        sys.exit(f"lmc-interp: {error}")
    except KeyboardInterrupt:
        resumes = (
            " Training resumes from its last checkpoint." if options.command == "train" else ""
        )
        print(f"Stopped.{resumes}", file=sys.stderr)
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lmc-interp")
    commands = parser.add_subparsers(dest="command", required=True)

    train = commands.add_parser("train", help="train models, or resume their training")
    train.set_defaults(run=_train)
    train.add_argument("recipes", nargs="+", help="TOML files, or shipped recipes such as lmc")
    train.add_argument("--out", type=Path, default="runs", help="gets RECIPE/seed-SEED (runs)")
    train.add_argument("--seeds", type=int, nargs="+", help="in place of the recipe's")
    train.add_argument("--steps", type=int, help="in place of the recipe's")
    train.add_argument("--graph", help="a file of triples, or a folder of Wang et al.'s")
    train.add_argument("--text", nargs="+", help="text files, for a language-modelling recipe")
    train.add_argument("--compile", action="store_true", help="use torch.compile")
    train.add_argument("--edit-study", action="store_true", help="then edit 200 facts in each")
    train.add_argument("--workers", type=int, default=1, help="runs side by side (1)")

    reproduce = commands.add_parser("reproduce", help="recompute the paper's tables and figures")
    reproduce.set_defaults(run=_reproduce)
    reproduce.add_argument("out", type=Path, help="gets the CSV files and report.html")
    reproduce.add_argument("--runs", type=Path, help="a folder of RECIPE/seed-SEED (the zoo)")
    reproduce.add_argument(
        "--recompute-maps", action="store_true", help="the zoo's edit maps too, which is slow"
    )
    cores = min(torch.get_num_threads(), 8)
    reproduce.add_argument("--workers", type=int, default=cores, help=f"processes ({cores})")

    edit = commands.add_parser("edit", help="edit a language model's facts, and measure the result")
    edit.set_defaults(run=_edit, workers=1)
    edit.add_argument("model", help="a Hugging Face folder or hub name")
    edit.add_argument(
        "cases", type=Path, help="CounterFact, zsRE, MQuAKE, or your CSV or JSON Lines"
    )
    edit.add_argument("--out", type=Path, required=True, help="gets model/, edit/ and report/")
    edit.add_argument("--method", choices=get_args(MethodName), default="default")
    edit.add_argument("--first", type=int, help="edit only so many cases")
    edit.add_argument("--layers", type=int, nargs="+", help="the layers to write to")
    edit.add_argument("--corpus", help="a file or a dataset (text that the model writes)")
    edit.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    edit.add_argument("--overwrite", action="store_true", help="replace earlier results in OUT")

    for command in (train, reproduce, edit):
        command.add_argument("--device", default="cpu", help="cpu (the default), cuda, mps or auto")
    return parser


@contextmanager
def _workers(count: int) -> Iterator[Executor | None]:
    require_count("--workers", count)
    if count == 1:
        yield None
        return
    threads = max(1, torch.get_num_threads() // count)
    spawn = multiprocessing.get_context("spawn")  # A fork would share CUDA and OpenMP's threads.
    with ProcessPoolExecutor(count, spawn, torch.set_num_threads, (threads,)) as executor:
        yield executor


def _train(options: argparse.Namespace, executor: Executor | None) -> None:
    given: dict[str, Any] = {
        "steps": options.steps,
        "graph": options.graph and {"file": options.graph},
        "text": options.text and {"files": options.text},
    }
    folders = train_grid(
        options.recipes,
        options.out,
        seeds=options.seeds,
        executor=executor,
        device=options.device,
        compile=options.compile,
        **{name: value for name, value in given.items() if value is not None},
    )
    for folder in folders if int(os.environ.get("RANK", 0)) == 0 else ():
        model = load_checkpoint(folder, device=options.device)
        last, onset = model.history.evaluations[-1], model.history.onset
        print(f"Saved in {folder}")
        if model.kg is None:
            print(f"perplexity: {last['perplexity']:.2f} on {last['n_perplexity']:,} tokens")
            continue
        for split, rate in model.history.accuracy.items():
            print(f"{split:>7}: {rate}")
        print(f"  onset: {'not reached' if onset is None else f'step {onset:,}'}")
        if options.edit_study:
            report = edit_report(model)
            report.summary.to_csv(folder / "edit-study.csv", index_label="measure")
            print(report)


def _edit(options: argparse.Namespace, _: Executor | None) -> None:
    folders = {name: options.out.expanduser() / name for name in ("edit", "model", "report")}
    if not options.overwrite and any(folder.exists() for folder in folders.values()):
        raise FileExistsError(f"{options.out} has results. Choose another --out, or --overwrite.")
    if options.first is not None:
        require_count("--first", options.first)
    cases = read_cases(options.cases)[: options.first]
    model = load(options.model, device=options.device, dtype=getattr(torch, options.dtype))
    if not isinstance(model, Wrapped):
        raise ValueError(f"{options.model} is no Hugging Face model, which this command needs.")
    options.out.expanduser().mkdir(parents=True, exist_ok=True)
    site, _component = key_site(view_of(model), None)
    edit = edit_jointly(
        model,
        cases.facts,
        cases.tails,
        method=options.method,
        key_at=site.at(layer=options.layers),
        corpus=options.corpus,
    )
    save(edit, folders["edit"], overwrite=options.overwrite)
    save(bake(model, edit), folders["model"], overwrite=options.overwrite)
    report = propagation(model, edit, probes=cases)
    save(report, folders["report"], overwrite=options.overwrite)
    report.summary.to_csv(folders["report"] / "summary.csv", index_label="measure")
    print(report, f"Saved in {options.out}", sep="\n")


def _reproduce(options: argparse.Namespace, executor: Executor | None) -> None:
    tables = reproduce(
        options.out,
        options.runs,
        executor=executor,
        device=options.device,
        recompute_maps=options.recompute_maps,
    )
    counts = tables["claims"]["verdict"].value_counts()
    print(", ".join(f"{verdict}: {count}" for verdict, count in counts.items()))
    print(f"Wrote {options.out / 'report.html'}")
