"""Localization and editing on every kind of other people's model, beside the plain way.

Most of these are loops over forward passes. The plain way is then taken to be just those passes,
with nothing for its hooks or its arithmetic, which can only flatter it.
"""

import copy
import random
import tempfile
import warnings
from functools import partial
from itertools import islice, product
from string import ascii_lowercase

import torch
from transformers import AlbertConfig, AlbertForMaskedLM, AutoConfig, AutoModelForCausalLM

import lmc_interp as li
from lmc_interp import ALL, Chain, Fact, Site
from lmc_interp.descriptions.views import view_of
from lmc_interp.editing.background import Background
from lmc_interp.editing.corpus import Cache
from lmc_interp.editing.rome import PREFIX_TOKENS
from lmc_interp.editing.spreading import MEMIT_PREFIX_TOKENS
from lmc_interp.editing.wordings import sampled_prefixes
from tests.benchmarks.timing import compare
from tests.byte_tokenizer import byte_tokenizer
from tests.families import bridge_around
from tests.plain_editors import PlainEditor

WORDS = ["".join(letters) for letters in islice(product(ascii_lowercase, repeat=3), 8000)]
DEPTH, HEADS, WIDTH, MANY = 8, 4, 256, 16
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": HEADS}


def kinds(device):
    """Each with its plain module. They are random, and small enough to edit in seconds."""
    torch.manual_seed(0)
    tokenizer = byte_tokenizer(" " + " ".join(WORDS))
    sizes = SIZES | {"vocab_size": len(tokenizer), "initializer_range": 0.05}

    def causal(family, **own):
        config = AutoConfig.for_model(family, num_key_value_heads=HEADS, **sizes, **own)
        return AutoModelForCausalLM.from_config(config).float().eval().to(device)

    llama, mixtral = (
        causal("llama", intermediate_size=768),
        causal("mixtral", intermediate_size=384),
    )
    bridge = bridge_around(causal("llama", intermediate_size=768), tokenizer)
    albert = AlbertForMaskedLM(AlbertConfig(intermediate_size=1024, **sizes)).eval().to(device)
    looped = li.looped(albert, "albert.encoder.albert_layer_groups.0", tokenizer=tokenizer)
    return {
        "Llama": (li.wrap(llama, tokenizer), llama, partial(llama, logits_to_keep=1)),
        "bridge": (bridge, bridge, bridge),
        "experts": (li.wrap(mixtral, tokenizer), mixtral, partial(mixtral, logits_to_keep=1)),
        "looped": (
            looped,
            albert,
            lambda tokens: albert.predictions(albert.albert(tokens)[0][:, -1]),
        ),
    }


def chains_of(rng, count):
    def chain():
        head, bridge, tail = rng.sample(WORDS[100:], 3)
        first = Fact(head, " aaa aab {} aac aad aae", bridge)
        return Chain(first, Fact(bridge, " aaf {} aag", tail), mention="aah {} aai")

    return [chain() for _ in range(count)]


def loops(model, count, rng):
    """For each function: our call, and the passes on the same facts that the plain way needs."""
    chains, others = chains_of(rng, count), chains_of(rng, count)
    facts, donors = ([chain.first for chain in each] for each in (chains, others))
    tails, width = [donor.tail for donor in donors], li.queries(model, facts).tokens.shape[1]
    pairs = li.Pairs(li.queries(model, chains), li.queries(model, others))
    site, gap = Site("resid", layer=DEPTH // 2, pos=-1), li.logit_diff(tails)
    has_experts = view_of(model).description.n_experts > 0
    at = Site("memory" if has_experts else "mlp", layer=DEPTH // 2)
    edits = li.edit_row(model, facts, tails, key_at=at, strength=5)
    score = partial(li.score, model, facts, metric=gap)
    heads = {"layer": [1, 5], "head": ALL}
    found = {
        "accuracy": (partial(li.accuracy, model, facts), 1),
        "ablate": (partial(score, li.ablate(Site("head", layer=2, head=1))), 1),
        "intervene": (partial(score, li.intervene(site, torch.neg)), 1),
        "noise": (partial(score, li.patch(site, li.noise(1))), 1),
        "mean": (lambda: score(li.patch(site, li.mean(donors))), 2),
        "read": (lambda: score(li.patch(site, li.read(site.at(layer=6), facts))), 2),
        "patch_path": (
            partial(
                li.sweep,
                model,
                facts,
                li.patch_path("head", "logits", donors),
                over=heads,
                metric=gap,
            ),
            2 + 2 * HEADS,
        ),
        "causal_trace": (partial(li.causal_trace, model, facts), 2 + DEPTH * width),
        "hop_steps": (partial(li.hop_steps, model, chains), 1),
        "interchange": (partial(li.interchange, model, pairs), 2 + 2 * DEPTH),
        "bridge_substitution": (partial(li.bridge_substitution, model, pairs), 2 + DEPTH),
        "locate": (partial(li.locate, model, facts), 1),
        "edit_row": (partial(li.edit_row, model, facts, tails, key_at=at, strength=5), 2),
        "edit_whitened": (
            partial(li.edit_whitened, model, facts, tails, key_at=at, strength=5, preserve=donors),
            3,
        ),
        "a run under an edit": (partial(score, edits[0]), 1),
        "propagation": (
            partial(
                li.propagation,
                model,
                edits,
                unrelated=donors,
                only_direct=False,
                only_correct=False,
                new_tokens=0,
                text_tokens=0,
            ),
            3 + count,
        ),
    }
    if has_experts:
        found |= {
            "routing": (partial(li.routing, model, facts), 1),
            "suppress": (partial(score, li.suppress(1)), 1),
            "force": (partial(score, li.force(1)), 1),
            "expert_knockout": (partial(li.expert_knockout, model, facts), 6),
            "reuse": (partial(li.reuse, model, chains), 2),
            "co_residents": (partial(li.co_residents, model, facts[0], among=donors), 1),
        }
    return facts, edits[0], found


def fitted(model, network, facts, tails, corpus, cache):
    """ROME and MEMIT on the Llama, beside their plain implementations. Statistics are at hand."""
    view, layers = view_of(model), [0, 1, 2]
    found = Background(corpus, cache=Cache(cache)).covariances(view, "mlp", layers)
    covariances = {n: own[0].double() + 0.01 * torch.eye(own.shape[1]) for n, own in found.items()}

    def plain(prefix_tokens):
        twin = copy.deepcopy(network)

        def layer_of(number):
            block = twin.model.layers[number]
            return block, block.mlp.down_proj, block.mlp.down_proj.weight.data.T

        return PlainEditor(
            twin, model.tokenizer, layer_of, sampled_prefixes(view, prefix_tokens), covariances
        )

    def plain_rome():
        editor = plain(PREFIX_TOKENS)
        for fact, tail in zip(facts, tails, strict=True):
            editor.rome(fact, tail, layer=2)

    return {
        "edit_rome": plain_rome,
        "edit_jointly, MEMIT": lambda: plain(MEMIT_PREFIX_TOKENS).memit(facts, tails, layers, 768),
        "edit_jointly": lambda: plain(MEMIT_PREFIX_TOKENS).memit(facts, tails, layers, 768),
    }


def every_kind(size):
    """The plain way's time over ours, on one fact and on many."""
    rng, table = random.Random(1), {}
    corpus = [" " + " ".join(rng.sample(WORDS, 40)) for _ in range(20)]
    models = kinds(size.model.device)
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as cache:
        for (name, (model, network, forward)), count in product(models.items(), (1, MANY)):
            facts, edit, found = loops(model, count, rng)
            tokens = li.queries(model, facts).tokens.to(size.model.device)
            one_pass = partial(torch.no_grad()(forward), tokens)
            work = {call: (ours, one_pass, passes) for call, (ours, passes) in found.items()}
            work["bake"] = partial(li.bake, model, edit), partial(copy.deepcopy, network), 1
            few, text = facts[:4], {"corpus": corpus, "cache": cache}
            tails = WORDS[50 : 50 + len(few)]
            editors = {
                "edit_rome": partial(li.edit_rome, model, few, tails, **text),
                "edit_jointly, MEMIT": partial(
                    li.edit_jointly, model, few, tails, method="memit", **text
                ),
                "edit_jointly": partial(li.edit_jointly, model, few, tails, **text),
            }
            plain = fitted(model, network, few, tails, corpus, cache) if name == "Llama" else {}
            figures = {
                call: passes * compare(call, {"ours": ours, "plain": theirs}, 3)[1]["ratio"]
                for call, (ours, theirs, passes) in work.items()
            }
            for call, ours in editors.items():
                rows = compare(call, {"ours": ours} | ({"plain": plain[call]} if plain else {}), 0)
                figures[f"{call}: seconds"] = rows[0]["seconds"]
                figures |= {call: rows[1]["ratio"]} if plain else {}
            for call, figure in figures.items():
                table.setdefault(call, {"call": call})[f"{name} {count}"] = figure
    return table.values()
