"""Studies of language models, beside TransformerLens, nnsight and pyvene."""

from functools import partial

import torch
from transformer_lens.model_bridge import TransformerBridge

import lmc_interp as li
from lmc_interp import ALL, SUBJECT, Fact, Site
from tests.benchmarks import language_peers as peers
from tests.benchmarks.networks import SMOL, small_mixture
from tests.benchmarks.timing import agree, compare
from tests.families import bridge_around
from tests.helpers import GPT2

PROMPT = "<|endoftext|>After {} and {} went to the store, {} gave a bottle of milk to"
NAMES = [("John", "Mary"), ("Mary", "John"), ("Tom", "James"), ("James", "Tom")]
FACTS = [
    Fact("The Space Needle", "{} is located in the city of", "Seattle"),
    Fact("Lionel Messi", "{} plays the sport of", "soccer"),
    Fact("Danielle Darrieux", "The mother tongue of {} is", "French"),
    Fact("Windows Media Player", "{} is developed by", "Microsoft"),
    Fact("The Taj Mahal", "{} is in the country of", "India"),
]
SAMPLES = 10


def indirect_objects(model):
    """Prompts, donors that have the other name twice, and the two names' tokens."""
    tokens, donors = (
        li.queries(model, [PROMPT.format(*pair, pair[i]) for pair in NAMES]).tokens for i in (0, 1)
    )
    names = torch.tensor([model.tokenizer(f" {a} {b}").input_ids for a, b in NAMES])
    return peers.Prompts(*(each.to(model.model.device) for each in (tokens, donors, names)))


def swept(model, prompts, intervention, **over):
    metric = li.logit_diff(*prompts.names.T)
    return li.sweep(model, prompts.tokens, intervention, over=over, metric=metric).data


def grids(model, bridge, prompts, layers, sides):
    for axis, site in (("pos", "resid_pre"), ("head", "head")):
        over, swap = {"layer": layers, axis: ALL}, li.patch(site, prompts.donors)
        found = {
            "lmc_interp": partial(swept, model, prompts, swap, **over),
            "lmc_interp, bridge": partial(swept, bridge, prompts, swap, **over),
            "TransformerLens": partial(peers.lens_grid, bridge, prompts, axis, layers),
            "nnsight": peers.nnsight_grid(model.model, prompts, axis, layers),
            "pyvene": peers.pyvene_grid(model.model, prompts, axis, layers),
        }
        chosen = {
            name: side for name, side in found.items() if name == "lmc_interp" or name in sides
        }
        yield from compare(f"layer x {axis}", chosen, 0, agree(2e-3))


def gpt2(size):
    model = li.load(GPT2, device=size.model.device)
    bridge = TransformerBridge.boot_transformers(GPT2, device=size.model.device)
    sides = ("lmc_interp, bridge", "TransformerLens", "nnsight", "pyvene")
    return grids(model, bridge, indirect_objects(model), range(12), sides)


def smol(size):
    """Every fourth layer, since a peer needs seven minutes for them all."""
    model = li.load(SMOL, device=size.model.device, dtype=torch.float32)
    return grids(model, None, indirect_objects(model), range(0, 32, 4), ["nnsight"])


def mixture(size):
    prompts = indirect_objects(li.load(GPT2, device=size.model.device))
    model, other = (small_mixture().to(size.model.device) for _ in range(2))
    bridge = bridge_around(other)
    sides = ("TransformerLens", "nnsight", "pyvene")
    return grids(li.wrap(model, None), bridge, prompts, range(8), sides)


def lens(size):
    model = li.load(GPT2, device=size.model.device)
    bridge = TransformerBridge.boot_transformers(GPT2, device=size.model.device)
    bridge.enable_compatibility_mode()  # Its lens needs the last norm folded.
    prompts = indirect_objects(model)
    metric = li.logit_diff(*prompts.names.T)
    sides = {
        "lmc_interp": lambda: li.logit_lens(model, prompts.tokens, metric=metric).data,
        "TransformerLens": partial(peers.lens_lens, bridge, prompts),
        "nnsight": peers.nnsight_lens(model.model, prompts, whole=True),
        "nnsight, two columns": peers.nnsight_lens(model.model, prompts, whole=False),
    }
    return compare("logit lens", sides, size.repeats, agree(2e-3))


def paths(size):
    model = li.load(GPT2, device=size.model.device)
    prompts = indirect_objects(model)
    path = li.patch_path("head", "logits", prompts.donors)
    sides = {
        "lmc_interp": partial(swept, model, prompts, path, layer=ALL, head=ALL),
        "nnsight": peers.nnsight_paths(model.model, prompts),
    }
    return compare("every head to the logits", sides, 0, agree(2e-3))


def traces(size):
    model = li.load(GPT2, device=size.model.device)
    # The peer is handed the same noise: three standard deviations of the embeddings.
    std = 3 * model.model.transformer.wte.weight.std().item()
    noisy = li.patch(Site("embed", pos=SUBJECT), li.noise(std))
    embedded = [
        torch.cat(
            [li.run(model, fact, noisy.at(seed=s), record="embed")["embed"] for s in range(SAMPLES)]
        )
        for fact in FACTS
    ]

    def ours():
        grid = li.causal_trace(model, FACTS, samples=SAMPLES, aligned=False)
        own = (grid.isel(query=n).dropna("pos").data for n in range(len(FACTS)))
        return torch.cat([torch.tensor(each).flatten() for each in own]).log()

    def theirs():
        grids = (peers.rome_trace(model, *each) for each in zip(FACTS, embedded, strict=True))
        return torch.cat([each.flatten() for each in grids]).log()

    work = f"{len(FACTS)} facts x {SAMPLES} samples"
    return compare(work, {"lmc_interp": ours, "a batched pass per cell": theirs}, 0, agree(2e-3))
