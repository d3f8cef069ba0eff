"""Every public function, on one item and on many."""

import statistics
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from statistics import median

import lmc_interp as li
from lmc_interp import ALL, Site
from tests.benchmarks.timing import timed


def calls(model, n, folder):
    kg, pairs = model.kg, model.kg.bridge_pairs(n, seed=7)
    queries, (facts, tails) = pairs.recipient, li.sample_edits(kg, n, seed=7)
    site, layers = Site("resid", step=1, pos=-1), {"layer": ALL}
    edits, swap = li.edit_row(model, facts, tails), li.patch(site, pairs.donor)
    grid, report = (
        li.sweep(model, queries, swap, over=layers),
        li.propagation(model, edits, unrelated=5, co_resident=False),
    )
    cache = model.run_with_cache(pairs.donor, names_filter="steps.1.hook_out")[1]
    li.save(model, folder, overwrite=True)

    def in_a_block():
        with li.applied(model, swap):
            model(queries)

    def swept(intervention):
        return lambda: li.sweep(model, queries, intervention, over=layers)

    return {
        "bridge_pairs": lambda: kg.bridge_pairs(n),
        "sample_edits": lambda: li.sample_edits(kg, n),
        "model(...)": lambda: model(queries),
        "run_with_cache": lambda: model.run_with_cache(queries),
        "run": lambda: li.run(model, queries),
        "run, patch": lambda: li.run(model, queries, swap),
        "run, patch from a cache": lambda: li.run(model, queries, li.patch(site, cache)),
        "run, edit": lambda: li.run(model, queries, edits[0]),
        "run, force": lambda: li.run(model, queries, li.force(3)),
        "run, lesion": lambda: li.run(model, queries, li.lesion("experts", fraction=0.5)),
        "run, intervene": lambda: li.run(model, queries, li.intervene(site, lambda x: 2 * x)),
        "applied": in_a_block,
        "sweep 12 layers, donors": swept(swap),
        "sweep 12 layers, mean": swept(li.patch(site, li.mean(queries))),
        "sweep 12 layers, noise": swept(li.patch(site, li.noise(0.1))),
        "sweep 12 layers, pattern": swept(li.patch("pattern", pairs.donor)),
        "rates": lambda: li.rates(grid),
        "locate": lambda: li.locate(model, facts),
        "routing": lambda: li.routing(model, queries),
        "reuse": lambda: li.reuse(model, queries),
        "logit_lens": lambda: li.logit_lens(model, queries),
        "hop_steps": lambda: li.hop_steps(model, queries),
        "causal_trace": lambda: li.causal_trace(model, queries),
        "expert_knockout": lambda: li.expert_knockout(model, queries),
        "interchange": lambda: li.interchange(model, pairs),
        "bridge_substitution": lambda: li.bridge_substitution(model, pairs),
        "edit_row": lambda: li.edit_row(model, facts, tails),
        "edit_whitened": lambda: li.edit_whitened(model, facts, tails),
        "edit_jointly": lambda: li.edit_jointly(model, facts, tails),
        "propagation": lambda: li.propagation(model, edits),
        "report.summary": lambda: replace(report).summary,
        "plot.heatmap": lambda: li.plot.heatmap(grid),
        "plot.propagation": lambda: li.plot.propagation({"lmc": report}),
        "confident_facts (all facts)": lambda: li.confident_facts(model, n),
        "co_residents (all facts)": lambda: li.co_residents(model, facts[0]),
        "generate_graph (the paper's)": lambda: li.generate_graph(2000, 200, 20),
        "build": lambda: li.build(model.config, kg),
        "bake": lambda: li.bake(model, edits[0]),
        "to_bridge": lambda: li.to_bridge(model),
        "save": lambda: li.save(model, folder),
        "load": lambda: li.load(folder),
    }


def functions(size):
    table = {}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for n in (1, 1000) if size.is_trained else (20,):
            for name, call in calls(size.model, n, folder).items():
                times = [timed(call)[1] for _ in range(3 if size.is_trained else 1)]
                table.setdefault(name, {"call": name})[f"ms, n={n}"] = round(
                    1000 * statistics.median(times)
                )
    return table.values()


def explorer(size):
    """The time from a control's change to the finished view, with all four models on show."""
    if not size.is_trained:
        return
    widget = li.explore()
    changes = {
        "head": widget.head.options[1:21],
        "to": widget.to.options[1:21],
        "site": [site for _, site in widget.site.options[::-1]],
        "scale": [quarter / 4 for quarter in range(9, 29)],
    }
    for name, values in changes.items():
        times = [timed(partial(setattr, getattr(widget, name), "value", v))[1] for v in values]
        yield {
            "control": name,
            "changes": len(times),
            "median": median(times),
            "slowest": max(times),
        }
