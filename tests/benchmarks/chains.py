"""Whether 2-hop answers follow an edit: `python -m tests.benchmarks.chains FOLDER --model NAME`.

The folder has the relations of Hernandez et al. (arXiv 2308.09124). A chain goes from a landmark
to its country's capital. Seeds 0 and 1 chose the editor's defaults.
"""

import argparse
import json
from pathlib import Path

import lmc_interp as li
from lmc_interp import Chain, Fact

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--seeds", type=int, nargs="+", default=[2])
options = parser.parse_args()


def relation(name):
    samples = json.loads((options.folder / f"{name}.json").read_text(encoding="utf-8"))["samples"]
    return {sample["subject"]: sample["object"] for sample in samples}


def main():
    model, capitals = li.load(options.model), relation("country_capital_city")
    chains = [
        Chain(
            Fact(landmark, "{} is in the country of", country),
            Fact(country, "The capital of {} is", capitals[country]),
            mention="the country of {}",
        )
        for landmark, country in relation("landmark_in_country").items()
        if country in capitals
    ]
    n_layers = model.model.config.num_hidden_layers
    for seed in options.seeds:
        found = li.studies.chain_map(
            model, chains, [None, n_layers // 2, 5 * n_layers // 6], seed=seed
        )
        print(f"{len(chains)} chains, seed {seed}", found.to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
