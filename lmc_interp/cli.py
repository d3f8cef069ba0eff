"""The `lmc-interp` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from lmc_interp.data.graph import SPLITS
from lmc_interp.engine.rates import Rate
from lmc_interp.training.loop import train
from lmc_interp.training.recipe import read_recipe


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line."""
    options = _parser().parse_args(arguments)
    try:
        _train(options)
    except (ValueError, OSError, FloatingPointError) as error:
        sys.exit(f"lmc-interp: {error}")
    except KeyboardInterrupt:
        print("Stopped. The same command resumes from the last checkpoint.", file=sys.stderr)
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lmc-interp")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("train", help="train a model, or resume its training")
    command.add_argument("recipe", help="a TOML file, or a shipped recipe such as lmc")
    command.add_argument("--out", type=Path, help="the run's folder (runs/RECIPE/seed-SEED)")
    command.add_argument("--seed", type=int, help="in place of the recipe's")
    command.add_argument("--steps", type=int, help="in place of the recipe's")
    command.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    command.add_argument("--compile", action="store_true", help="use torch.compile")
    return parser


def _train(options: argparse.Namespace) -> None:
    given = {name: getattr(options, name) for name in ("seed", "steps")}
    recipe = read_recipe(options.recipe, **{k: v for k, v in given.items() if v is not None})
    out = options.out or Path("runs", Path(options.recipe).stem, f"seed-{recipe.seed}")
    history = train(recipe, out, device=options.device, compile=options.compile).history
    last = history.evaluations[-1]
    for split in SPLITS:
        total = int(last[f"n_{split}"])
        print(f"{split:>6}: {Rate(round(last[split] * total), total)}")
    print(f" onset: {'not reached' if history.onset is None else f'step {history.onset:,}'}")
    print(f"Saved in {out}")
