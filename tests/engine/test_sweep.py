import itertools
import math

import numpy as np
import pytest
import torch

import lmc_interp as li
from lmc_interp import ALL, Site, patch
from lmc_interp.architectures.layers import MLP
from tests.helpers import close, last_logits


@pytest.fixture
def mlp_tokens(monkeypatch):
    """How many tokens each MLP call is given. A hook would turn the shortcuts off."""
    counts, forward = [], MLP.forward
    monkeypatch.setattr(
        MLP, "forward", lambda m, x: counts.append(x[..., 0].numel()) or forward(m, x)
    )
    return counts


@pytest.mark.parametrize(
    ("site", "axes"),
    [
        (Site("resid", step=1, pos=-1), ("step", "pos")),
        (Site("resid", step=1), ("layer", "pos")),
        (Site("head"), ("layer", "head")),
        (Site("pattern", layer=3), ("head", "pos")),
        (Site("neuron", layer=2), ("neuron",)),
    ],
)
def test_a_sweep_equals_the_loop_over_cells(model, pairs, site, axes):
    swap = patch(site, pairs.donor)
    metric = li.logit_diff(pairs.donor)
    grid = li.sweep(model, pairs.recipient, swap, over=dict.fromkeys(axes, ALL), metric=metric)
    assert grid.dims == (*axes, "query")
    assert grid["query"].to_numpy().tolist() == pairs.recipient.text
    for values in itertools.product(*(grid[axis].to_numpy() for axis in axes)):
        cell = dict(zip(axes, values, strict=True))
        with li.applied(model, swap.at(**cell)):
            logits = last_logits(model, pairs.recipient)
        expected = logits[range(6), pairs.donor.answers] - logits[range(6), pairs.recipient.answers]
        close(grid.sel(cell).to_numpy(), expected)
    assert grid.std(axes).min() > 1e-4


def test_all_means_where_the_site_exists(lmc, pairs):
    grid = li.sweep(lmc, pairs.recipient, li.suppress(0), over={"step": ALL, "expert": ALL})
    assert grid.sizes == {"step": 3, "expert": 5, "query": 6}
    grid = li.sweep(lmc, pairs.recipient, li.memory_off(), over={"layer": ALL})
    assert grid["layer"].to_numpy().tolist() == [2, 5, 8]


def test_a_function_of_the_axes_sweeps_anything(lmc, pairs):
    def make(group, off):
        return [li.lesion(group), li.memory_off() if off else None]

    over = {"group": ["mlp", "router"], "off": {"memory on": False, "memory off": True}}
    grid = li.sweep(lmc, pairs.recipient, make, over=over, metric=li.probability("e3"))
    result = li.run(lmc, pairs.recipient, li.lesion("mlp"), li.memory_off())
    close(grid.sel(group="mlp", off="memory off").to_numpy(), result.answer_logits.softmax(1)[:, 3])


def test_own_metrics_see_all_queries_and_recordings(lmc, pairs):
    site = Site("resid", step=3, pos=-1)
    metrics = {
        "own": lambda result: result.answer_logits[range(6), pairs.donor.answers],
        "norm": lambda result: result[site].norm(dim=1),
        "built in": li.changes_from(li.run(lmc, pairs.recipient)),
    }
    with li.memory_budget(0.02):
        grid = li.sweep(
            lmc, pairs.recipient, li.ablate("mlp"), over={"layer": ALL}, metric=metrics, record=site
        )
    result = li.run(lmc, pairs.recipient, li.ablate(Site("mlp", layer=7)), record=site)
    changed = result.predictions != li.run(lmc, pairs.recipient).predictions
    expected = [metrics["own"](result), metrics["norm"](result), changed.double()]
    close(grid.sel(layer=7).to_numpy(), torch.stack(expected))


def test_passes_do_not_grow_with_the_work(lmc, kg, mlp_tokens):
    def largest_pass(queries, neurons):
        mlp_tokens.clear()
        with li.memory_budget(1):
            li.sweep(lmc, queries, li.ablate(Site("neuron", layer=9)), over={"neuron": neurons})
        return max(mlp_tokens)

    budget_in_tokens = 2**20 // (8 * lmc.config.d_mlp * 2)
    assert largest_pass(kg.split("train")[:60], range(8)) < budget_in_tokens
    assert largest_pass(kg.split("train"), [0]) < budget_in_tokens
    assert largest_pass(kg.split("train")[:60], ALL) < budget_in_tokens


def test_a_long_sweep_shows_progress(lmc, pairs, monkeypatch, capsys):
    from lmc_interp.engine import planner

    monkeypatch.setattr(planner, "PROGRESS_DELAY_SECONDS", 0)
    li.sweep(lmc, pairs.recipient, li.ablate("mlp"), over={"layer": ALL})
    assert "/72" in capsys.readouterr().err


def test_work_that_cannot_differ_is_done_once(lmc, kg, mlp_tokens):
    queries = ["e0 r3 r1", "e0 r3 r2", "e0 r3"]
    li.run(lmc, queries)
    assert mlp_tokens == [4] * 11 + [3]

    mlp_tokens.clear()
    li.sweep(
        lmc,
        queries[0],
        li.ablate(Site("resid", pos=-1)),
        over={"layer": [5, 8]},
        metric=li.prediction(),
    )
    assert mlp_tokens == [3] * 6 + [4] * 3 + [4, 4, 2]

    mlp_tokens.clear()
    li.sweep(
        lmc,
        queries[0],
        patch(Site("resid", step=0), queries[1]),
        over={"pos": [0, 1]},
        metric=li.prediction(),
    )
    assert mlp_tokens == [3] * 3 + [3] * 11 + [1]  # The donor, and the baseline alone.

    mlp_tokens.clear()
    fixed = (li.ablate(Site("embed", pos=0)), li.lesion("router"))
    li.sweep(
        lmc,
        queries[0],
        li.ablate(Site("resid", pos=-1)),
        *fixed,
        over={"layer": [5, 8]},
        metric=li.prediction(),
    )
    assert mlp_tokens == [3] * 6 + [4] * 3 + [4, 4, 2]

    ids = li.run(lmc, "e0 r3", record="expert_ids")["expert_ids"]
    unused = [expert for expert in range(5) if expert not in ids[:, 0]]
    mlp_tokens.clear()
    li.sweep(lmc, "e0 r3", li.suppress(0, step=0), over={"expert": unused}, metric=li.prediction())
    assert mlp_tokens == [2] * 11 + [1]


def test_a_shared_prefix_is_not_shared_where_the_last_position_differs(lmc):
    queries, early = ["e0 r3", "e0 r3 r7"], li.ablate(Site("mlp", layer=1, pos=-1))
    late, metric = li.ablate(Site("mlp", pos=[-1, -2])), li.logit_diff(0, 1)
    grid = li.sweep(lmc, queries, late, early, over={"layer": [4]}, metric=metric)
    with li.applied(lmc, early, late.at(layer=4)):
        logits = last_logits(lmc, queries)
    close(grid[0].to_numpy(), logits[:, 0] - logits[:, 1])


def test_no_query_is_skipped_that_a_fixed_intervention_routes_to_the_expert(lmc, pairs):
    grid = li.sweep(
        lmc,
        pairs.donor,
        li.suppress(0, step=0),
        li.patch(Site("router", step=0), torch.tensor([0.0, 0, 0, 9, 9])),
        over={"expert": [3, 4]},
        metric=li.logit_diff(0, 1),
    )
    for expert in (3, 4):
        with li.applied(lmc, li.force([3, 4], step=0), li.suppress(expert, step=0)):
            logits = last_logits(lmc, pairs.donor)
        close(grid.sel(expert=expert).to_numpy(), logits[:, 0] - logits[:, 1])


def test_a_metric_that_was_not_called_says_so(lmc, pairs):
    with pytest.raises(TypeError, match=r"probability\(\.\.\.\)"):
        li.sweep(lmc, pairs.donor, li.memory_off(), over={"step": [0]}, metric=li.probability)


def test_rates_keep_counts_and_exclusions(lmc, pairs):
    grid = li.sweep(lmc, pairs.recipient, li.memory_off(), over={"step": [0, 2]})
    grid[:] = [[1, 1, 0, np.nan, 1, 0], [np.nan] * 6]
    table = li.rates(grid)
    assert table.loc[0, ["rate", "hits", "total", "excluded"]].tolist() == [0.6, 3, 5, 1]
    assert table.loc[0, ["low", "high"]].tolist() == pytest.approx([0.2307, 0.8824], abs=1e-4)
    assert math.isnan(table.loc[2, "rate"])
    with pytest.raises(ValueError, match="yes-or-no"):
        li.rates(grid / 2)


def test_clustered_trials_give_wider_intervals():
    outcomes, clusters = np.repeat([1, 0, 1, 1, 0, 1], 50), np.repeat(range(6), 50)
    assert np.ptp(li.Rate.of(outcomes, clusters).interval) > 4 * np.ptp(
        li.Rate.of(outcomes).interval
    )
    assert li.Rate.of(np.ones(300), clusters).interval == li.Rate(6, 6).interval


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"over": {"setp": [0]}}, "Did you mean 'step'"),
        ({"over": {"step": []}}, "has no values"),
        ({"over": {"source": ALL}}, "ALL has no meaning"),
        ({"over": {"layer": range(10**5), "pos": range(10**5)}}, "Sweep in parts"),
        ({"over": {"layer": range(10**12)}}, "Sweep in parts"),
        (
            {"over": {"step": ALL}, "metric": lambda r: r.answer_logits.mean()},
            "one number per query",
        ),
        ({"over": {"step": ALL}, "metric": li.flips_to(["e1", "e2"])}, "2 answers for 6 queries"),
    ],
)
def test_bad_sweeps_name_their_cause(lmc, pairs, options, message):
    with pytest.raises(ValueError, match=message):
        li.sweep(lmc, pairs.recipient, li.ablate("resid"), **options)
