"""Whether GPT-2's 2-hop answers follow an edit: `python -m tests.benchmarks.chains FOLDER`.

The folder has the relations of Hernandez et al. (arXiv 2308.09124). A chain goes from a landmark
to its country's capital, and an answer is the likeliest of the candidates. Some of the similar
facts are given to `preserve`, and the others are scored. Seeds 0 and 1 chose the defaults.
"""

import argparse
import json
import random
import warnings
from itertools import product
from pathlib import Path

import torch

import lmc_interp as li
from lmc_interp import Chain, Fact, Site

IN_COUNTRY, CAPITAL, MENTION = (
    "{} is in the country of",
    "The capital of {} is",
    "the country of {}",
)
FIRST_HOPS_TOGETHER, SECOND_HOPS_TOGETHER, MOST_SCORED = 30, 4, 60

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--seed", type=int, default=2)
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()

warnings.filterwarnings("ignore", ".*did not reach direct success")
model, rng = li.load("openai-community/gpt2"), random.Random(options.seed)


def relation(name):
    samples = json.loads((options.folder / f"{name}.json").read_text(encoding="utf-8"))["samples"]
    return {sample["subject"]: sample["object"] for sample in samples}


capitals = relation("country_capital_city")
countries = {k: v for k, v in relation("landmark_in_country").items() if v in capitals}


def chain(landmark):
    country = countries[landmark]
    return Chain(
        Fact(landmark, IN_COUNTRY, country), Fact(country, CAPITAL, capitals[country]), MENTION
    )


def answers(queries, candidates, *edits):
    """Candidates are told apart by their first tokens."""
    candidates = sorted(set(candidates))
    tokens = torch.tensor([model.tokenizer.encode(f" {name}")[0] for name in candidates])
    prompts = [query.query if isinstance(query, Fact) else query.as_fact.query for query in queries]
    chosen = li.run(model, prompts, *edits).answer_logits[:, tokens].argmax(dim=1)
    return [candidates[number] for number in chosen]


def matches(queries, candidates, expected, *edits):
    return [a == b for a, b in zip(answers(queries, candidates, *edits), expected, strict=True)]


chains = [chain(landmark) for landmark in countries]
knows_first = matches([c.first for c in chains], capitals, [c.first.tail for c in chains])
knows_chain = matches(chains, capitals.values(), [c.second.tail for c in chains])
known = [c for c, *knows in zip(chains, knows_first, knows_chain, strict=True) if all(knows)]
print(f"GPT-2 knows {len(known)} of {len(chains)} chains, with their first hops.")
used = sorted({c.first.tail for c in known})


def first_hops(key_at):
    edited = rng.sample(known, FIRST_HOPS_TOGETHER)
    scored = rng.sample([c for c in known if c not in edited], MOST_SCORED)
    told = [c.first for c in chains if c not in edited + scored]
    tails = [rng.choice([name for name in used if name != c.first.tail]) for c in edited]
    edit = li.edit_jointly(model, [c.first for c in edited], tails, key_at=key_at, preserve=told)
    kept = matches([c.first for c in scored], capitals, [c.first.tail for c in scored], edit)
    return matches(edited, capitals.values(), [capitals[t] for t in tails], edit), kept


def second_hops(key_at):
    edited = rng.sample(used, SECOND_HOPS_TOGETHER)
    tails = {name: capitals[rng.choice([c for c in used if c not in edited])] for name in edited}
    others = [Fact(name, CAPITAL, capitals[name]) for name in capitals if name not in tails]
    rng.shuffle(others)
    told, scored = others[::2], others[1::2]
    scored += [c for c in known if c.second in scored]
    facts = [Fact(name, CAPITAL, capitals[name]) for name in tails]
    edit = li.edit_jointly(model, facts, list(tails.values()), key_at=key_at, preserve=told)
    through = [c for c in known if c.first.tail in tails]
    kept = matches(scored, capitals.values(), answers(scored, capitals.values()), edit)
    return matches(through, capitals.values(), [tails[c.first.tail] for c in through], edit), kept


def main():
    late = Site("mlp", layer=10, pos=-1)
    for study, key_at in product((first_hops, second_hops), (None, late)):
        rounds = [study(key_at) for _ in range(options.rounds)]
        follow = li.Rate.of([each for own, _ in rounds for each in own])
        moved = li.Rate.of([not each for _, own in rounds for each in own])
        print(study.__name__, key_at, "follow", follow, "moved", moved, flush=True)


if __name__ == "__main__":
    main()
