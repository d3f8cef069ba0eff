"""The public calls and the tutorials' idioms, on each kind of model, as numbers to compare."""

import atexit
import tempfile
import traceback
import warnings
from copy import deepcopy
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import xarray as xr
from accelerate.hooks import attach_align_device_hook_on_blocks
from transformers import AlbertConfig, AlbertForMaskedLM

import lmc_interp as li
from lmc_interp import ALL, SUBJECT, Fact, Site
from tests.families import tiny_bridge, tiny_model, tiny_tokenizer
from tests.helpers import RECIPE, lively, tiny_config, tiny_graph
from tests.landmarks import CHAINS, TEXTS, TOKENIZER, landmark_model

FACTS = [Fact("w10 w11", "w5 {} w6", "w20"), Fact("w14", "w5 w7 w8 {} w6", "w21 w22")]
DONORS, TAILS = ["w5 w30 w31 w6", "w5 w7 w8 w32 w6"], ["w41", "w42 w43"]
CORPUS = [" ".join(f"w{4 + (7 * i + j * j) % 60}" for j in range(20)) for i in range(20)]
# `reproduce` and `record` only load models onto a device, and call the other studies.
NOT_OF_ONE_MODEL = ("across", "editability", "equal_collateral", "record", "reproduce")
LAYERS = {"layer": [0, 2]}
CACHE = tempfile.TemporaryDirectory()
atexit.register(CACHE.cleanup)


def interventions(model, queries, donors, gap):
    """What any model with heads and MLPs can do."""
    site, head = Site("resid", layer=1, pos=-1), Site("head", layer=1, head=1)
    swap = li.patch(site, donors)

    def logits(*acting):
        return li.run(model, queries, *acting).answer_logits

    def recorded(where):
        return li.run(model, donors, record=where)[where]

    def swept(intervention, metric=gap, **over):
        return li.sweep(model, queries, intervention, over=over or LAYERS, metric=metric)

    def in_a_block():
        with li.applied(model, swap):
            return logits()

    def in_many_passes():
        with li.memory_budget(0.01):
            return swept(swap), logits(swap)

    def own_metric(result):
        return result.answer_logits[:, 5]

    def rightly():
        result = li.run(model, queries, swap)
        return result.predictions == torch.tensor(5), li.Rate.of(result.correct), result.names

    metrics = {"right": li.correct(), "p": li.probability(), "log p": li.log_probability()}
    return {
        "run": logits,
        "a result's answers": rightly,
        "record": lambda: [recorded(where) for where in ("resid", "pattern", head)],
        "score": lambda: li.score(model, queries, swap, metric=metrics),
        "accuracy": lambda: li.accuracy(model, queries),
        "applied": in_a_block,
        "patch a recording": lambda: logits(li.patch(site, recorded(site))),
        "patch from the host": lambda: logits(li.patch(site, recorded(site).cpu())),
        "patch a number": lambda: logits(li.patch(head, 0.5)),
        "patch a mean": lambda: swept(li.patch(site, li.mean(donors))),
        "patch noise": lambda: swept(li.patch(site, li.noise(1))),
        "patch a pattern": lambda: swept(li.patch("pattern", donors)),
        "patch and hold": lambda: logits(li.patch(site, donors, hold=recorded(site)[0])),
        "patch a read": lambda: swept(li.patch(site, li.read(site.at(layer=2), queries))),
        "patch a path": lambda: swept(
            li.patch_path("head", "logits", donors), head=[0, 1], layer=[1]
        ),
        "add": lambda: swept(li.add(site, recorded(site)[0]), scale=[-1, 2]),
        "other metrics": lambda: swept(
            swap,
            {"top": li.prediction(), "as before": li.flips_to(queries), "not": li.changes_from()},
        ),
        "rates": lambda: li.rates(swept(swap, li.flips_to(queries))),
        "site_table": lambda: li.site_table(model).astype(str),
        "a head for each query": lambda: logits(
            li.ablate(head.at(head=li.per_query([n % 2 for n in range(len(queries))])))
        ),
        "a small budget": in_many_passes,
        "ablate": lambda: logits(li.ablate(head)),
        "intervene": lambda: logits(li.intervene(site, lambda x: 2 * x)),
        "lesion": lambda: logits(li.lesion("attention", fraction=0.3)),
        "bake a lesion": lambda: (
            li.run(li.bake(model, li.lesion("attention", fraction=0.3)), queries).answer_logits
        ),
        "sweep positions": lambda: swept(li.patch("resid", donors), layer=ALL, pos=ALL),
        "sweep heads": lambda: swept(li.patch("head", donors), layer=[0, 2], head=ALL),
        "sweep by a metric of one's own": lambda: swept(swap, own_metric),
        "attribute": lambda: li.attribute(
            model, queries, li.patch("head", donors), over=LAYERS | {"head": ALL}, metric=gap
        ),
        "gradients": lambda: li.gradients(model, queries, site, metric=gap),
        "logit_lens": lambda: li.logit_lens(model, queries),
        "causal_trace": lambda: li.causal_trace(model, queries),
    }


def editors(model, facts, tails, queries, probes=None, key_at=None, **text):
    brief = {} if text else {"refine": 1, "preserve": model.kg.split("atomic")}

    def logits(edit):
        return li.run(model, queries, edit).answer_logits

    @cache
    def jointly(method="default"):
        return li.edit_jointly(
            model,
            facts,
            tails,
            method=method,
            key_at=key_at,
            **text | (brief if method == "default" else {}),
        )

    def saved():
        with tempfile.TemporaryDirectory() as folder:
            li.save(jointly(), folder)
            return logits(li.load(folder))

    def through_a_copy():
        baked = li.bake(model, jointly("memit"))
        return logits(li.difference(model, baked, facts, to=tails))

    def report():
        sample = {"text": CORPUS, "new_tokens": 2} if text else {}
        return li.propagation(model, jointly(), probes=probes, **sample).summary[["hits", "total"]]

    one = {"key_at": key_at} | text
    return {
        "locate": lambda: repr(li.locate(model, facts[0])).split("weight")[0],
        "edit_row": lambda: logits(li.edit_row(model, facts, tails, strength=2)[0]),
        "edit_row's search": lambda: li.edit_row(model, facts, tails).table["succeeded"],
        "edit_whitened": lambda: logits(
            li.edit_whitened(model, facts, tails, strength=2, preserve=text.get("corpus"))[0]
        ),
        "edit_rome": lambda: logits(li.edit_rome(model, facts[0], tails[0], **one)),
        **{m: lambda m=m: logits(jointly(m)) for m in ("default", "memit", "finetune")},
        "edit again": lambda: logits(
            li.edit_jointly(model, facts[0], tails[1], after=jointly(), **one | brief)
        ),
        "forget": lambda: logits(li.forget(model, facts[0], **one)),
        "save an edit": saved,
        "difference": through_a_copy,
        "propagation": report,
    }


def experts(model, queries):
    def logits(intervention):
        return li.run(model, queries, intervention).answer_logits

    return {
        "routing": lambda: li.routing(model, queries),
        "suppress": lambda: [logits(li.suppress(1, reroute=reroute)) for reroute in (True, False)],
        "force": lambda: logits(li.force(3)),
        "expert_knockout": lambda: li.expert_knockout(model, queries),
        "lesion experts": lambda: logits(li.lesion("experts", count=2, unit="expert")),
        "plot.path": lambda: len(li.plot.path(model, queries[0]).data),
    }


def on_a_graph(cell, place):
    model = place(
        lively(tiny_config(cell, bias=True, layers_per_step=1, n_steps=3), tiny_graph()).float()
    )
    pairs, (facts, tails) = model.kg.bridge_pairs(4), li.sample_edits(model.kg, 3)
    queries, donors = pairs.recipient, pairs.donor

    def from_a_cache():
        swap = li.patch(Site("head", layer=1, head=1), model.run_with_cache(donors)[1])
        return li.run(model, queries, swap).answer_logits

    def saved():
        with tempfile.TemporaryDirectory() as folder:
            li.save(model, folder)
            return li.load(folder, device=model.device)(queries)

    def trained():
        options = {"precision": "float32", "optimizer": "muon", "progress": False, "steps": 4}
        return li.train(RECIPE, device=model.device, **options).history.curve["loss"]

    def trained_in_a_grid():
        with tempfile.TemporaryDirectory() as folder:
            options = {"steps": 2, "precision": "float32", "progress": False, "groups": 4}
            [run] = li.train_grid(["quick"], folder, device=model.device, **options)
            return li.load(run).history.curve["loss"]

    calls = interventions(model, queries, donors, li.logit_diff(donors))
    calls |= editors(model, facts, tails, queries) | {
        "forward": lambda: model(queries),
        "to_bridge": lambda: li.to_bridge(model)(model.to_tokens(queries)),
        "explore": lambda: li.explore(model).reports["model"].summary[["hits", "total"]],
        "patch from a cache": from_a_cache,
        "save and load": saved,
        "hop_steps": lambda: li.hop_steps(model, queries),
        "interchange": lambda: li.interchange(model, pairs),
        "bridge_substitution": lambda: li.bridge_substitution(model, pairs),
        "answer_directions": lambda: li.answer_directions(model, pairs),
        "confident_facts": lambda: len(li.confident_facts(model, 5).facts),
        "propagation of rows": lambda: li.propagation(
            model, li.edit_row(model, facts, tails), only_direct=False
        ).summary[["hits", "total"]],
        "plot.edit_graph": lambda: len(
            li.plot.edit_graph(model, li.edit_row(model, facts[0], tails[0], strength=2)).data
        ),
    }
    if model.config.n_experts:
        calls |= experts(model, model.kg.split("atomic")[:4]) | {
            "reuse": lambda: li.reuse(model, queries),
            "co_residents": lambda: li.co_residents(model, facts[0]),
            "memory_off": lambda: li.run(model, queries, li.memory_off()).answer_logits,
            "train": trained,
            "train_grid": trained_in_a_grid,
        }
    return calls


def on_text(family, place):
    if family == "bridge":
        model = place(tiny_bridge("llama"))
    else:
        model = li.wrap(place(tiny_model(family)), tiny_tokenizer())
    queries, steer = li.queries(model, FACTS), li.add(Site("resid", layer=1), 0.5)
    probes = li.TextProbes(paraphrases=["w9 {} w6"], neighbours=["w5 w50 w6"])
    key_at = Site("memory" if family == "mixtral" else "mlp", layer=1, pos=-1)
    calls = interventions(model, queries, li.queries(model, DONORS), li.logit_diff(TAILS))
    calls |= editors(
        model, FACTS, TAILS, queries, [probes] * 2, key_at, corpus=CORPUS, cache=CACHE.name
    ) | {
        "a span": lambda: li.score(
            model,
            FACTS,
            li.ablate(Site("resid", layer=0, pos=SUBJECT[-1])),
            metric=li.probability(),
        ),
        "a span by its words": lambda: (
            li.run(
                model, DONORS, li.ablate(Site("resid", layer=0, pos=li.span("w6")))
            ).answer_logits
        ),
        "generate": lambda: li.generate(model, FACTS, steer, max_new_tokens=3),
        "sample": lambda: li.generate(model, FACTS, max_new_tokens=3, temperature=1, top_p=0.9),
    }
    if family == "gpt2":
        calls["from_gpt2"] = lambda: li.from_gpt2(model.model)(torch.tensor([[5, 6, 7]]))
    return calls | (experts(model, queries) if family == "mixtral" else {})


def on_a_loop(place):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = AlbertConfig(vocab_size=50, num_hidden_layers=4, initializer_range=0.3, **sizes)
    model = li.looped(place(AlbertForMaskedLM(config)), "albert.encoder.albert_layer_groups.0")
    tokens, donors = torch.tensor([[5, 6, 7]]), torch.tensor([[5, 9, 7]])
    swap, gap = li.patch(Site("resid", pos=1), donors), li.logit_diff(3, 4)
    return {
        "sweep": lambda: li.sweep(model, tokens, swap, over={"step": ALL}, metric=gap),
        "lesion": lambda: li.score(model, tokens, li.lesion("backbone", fraction=0.3), metric=gap),
        "logit_lens": lambda: li.logit_lens(model, tokens, metric=gap),
    }


def the_studies(place):
    """Each on a briefly trained LMC, since many need facts that the model is sure of."""
    folder, model = _trained_run(), place(li.load(_trained_run()))
    device, studies = str(model.device), li.studies
    edit_map = cache(lambda: studies.edit_map(model, n_facts=4, scales=[1]))
    of_the_model = set(studies.__all__) - {*NOT_OF_ONE_MODEL, "edit_map", "chain_map"}
    return {name: partial(getattr(studies, name), model) for name in sorted(of_the_model)} | {
        "edit_map": edit_map,
        "chain_map": lambda: studies.chain_map(
            li.wrap(place(deepcopy(landmark_model())), TOKENIZER),
            CHAINS,
            [0],
            corpus=TEXTS,
            cache=CACHE.name,
        ),
        "equal_collateral": lambda: studies.equal_collateral(edit_map()),
        "editability": lambda: studies.editability(folder, device=device),
        "across": lambda: studies.across(studies.latents, {"one": model}),
    }


@cache
def _trained_run():
    graph, config = {"entities": 40, "degree": 8, "phi": 4}, {"n_steps": 3, "d_model": 32}
    options = {"steps": 400, "eval_every": 400, "snapshot_every": 400, "groups": 32}
    folder = Path(CACHE.name, "lmc/seed-0")
    li.train(
        RECIPE, folder, graph=graph, config=config, optimizer="muon", progress=False, **options
    )
    return folder


SUBJECTS = {
    **{cell: partial(on_a_graph, cell) for cell in ("loop", "lmc")},
    **{family: partial(on_text, family) for family in ("gpt2", "llama", "mixtral", "bridge")},
    "looped": on_a_loop,
    "studies": the_studies,
}


def whole(device, model):
    return model.to(device)


def split(device, model):
    """A Llama or a Mixtral with the hooks of a `device_map`. Its later half computes on the CPU."""
    first = ("model.embed_tokens", "model.rotary_emb", "model.layers.0")
    second = ("model.layers.1", "model.layers.2", "model.norm", "lm_head")
    attach_align_device_hook_on_blocks(model, dict.fromkeys(("", *first, *second), "cpu"))
    for name in first:  # Accelerate cannot itself move weights to the simulated device.
        for module in model.get_submodule(name).to(device).modules():
            if hasattr(module, "_hf_hook"):
                module._hf_hook.execution_device = device
    model._hf_hook.execution_device = device
    return model


def assert_same(found, expected):
    if isinstance(expected, dict):
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for own, other in zip(found, expected, strict=True):
            assert_same(own, other)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found.detach().cpu(), expected.detach(), atol=2e-3, rtol=2e-3)
    elif isinstance(expected, xr.DataArray):
        np.testing.assert_allclose(found, expected, atol=2e-3, rtol=2e-3)
    elif isinstance(expected, li.Report):
        assert_same(found.summary[["hits", "total"]], expected.summary[["hits", "total"]])
    elif isinstance(expected, li.Result):
        assert_same(found.answer_logits, expected.answer_logits)
    elif isinstance(expected, pd.DataFrame | pd.Series):
        pd.testing.assert_frame_equal(pd.DataFrame(found), pd.DataFrame(expected), atol=2e-3)
    else:
        assert found == expected, f"{found} is not {expected}"


def disagreements(subject, place):
    """What went wrong, by call, with a model that `place` has moved off the CPU."""
    failures = {}
    with warnings.catch_warnings(action="ignore"):
        expected, found = SUBJECTS[subject](lambda model: model), SUBJECTS[subject](place)
        for name, call in expected.items():
            try:
                assert_same(found[name](), call())
            except Exception:
                failures[name] = traceback.format_exc()
    return failures
