"""The same answers on a GPU as on the CPU."""

import pytest
import torch

import lmc_interp as li
from tests.helpers import CELLS, close

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def study(model):
    pairs, (facts, tails) = model.kg.bridge_pairs(16), li.sample_edits(model.kg, 8)
    queries, site = pairs.recipient, li.Site("head", layer=4, head=1)
    cache = model.run_with_cache(pairs.donor)[1]
    interventions = [
        *(li.patch(site, source) for source in (pairs.donor, cache, li.mean(queries), li.noise(1))),
        li.patch("pattern", pairs.donor),
        li.lesion("mlp", fraction=0.1),
        li.edit_row(model, facts[0], tails[0]),
        li.edit_whitened(model, facts[0], tails[0]),
        li.edit_jointly(model, facts, tails),
        *([li.suppress(3), li.force(3)] if model.config.n_experts else []),
    ]
    report = li.propagation(model, li.edit_row(model, facts, tails))
    return [
        *(li.run(model, queries, each).answer_logits.cpu() for each in interventions),
        *(grid.data for grid in (li.interchange(model, pairs), li.causal_trace(model, queries))),
        li.logit_lens(model, queries).data,
        [report.direct.hits, report.strong.hits],
    ]


@pytest.mark.parametrize("cell", CELLS)
def test_the_primitives_agree_with_the_cpu(shipped, cell):
    for on_gpu, on_cpu in zip(
        study(li.load(cell, device="cuda")), study(shipped(cell)), strict=True
    ):
        close(on_gpu, on_cpu, atol=1e-2)


def test_training_learns_and_resumes(tmp_path):
    options = {"steps": 400, "eval_every": 200, "device": "cuda", "progress": False}
    li.train("lmc", tmp_path, callback=lambda *_: True, **options)
    assert li.train("lmc", tmp_path, **options).history.curve["atomic"].iloc[-1] > 0.3
