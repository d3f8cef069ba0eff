"""What GPT-2 and SmolLM2 are known to do, on their TransformerBridges."""

import pytest
import torch

import lmc_interp as li
from lmc_interp import Fact, Site, patch
from tests.helpers import GPT2, SMOL, close, differ

pytestmark = pytest.mark.download

CLEAN = "After John and Mary went to the store, Mary gave a bottle of milk to"
CORRUPT = "After John and Mary went to the store, John gave a bottle of milk to"


def test_the_reference_logit_differences(gpt2):
    swap = patch(Site("resid_pre", pos=10), [CLEAN, CORRUPT])
    grid = li.sweep(
        gpt2, [CORRUPT] * 2, swap, over={"layer": [0, 11]}, metric=li.logit_diff("John", " Mary")
    )
    close(grid.sel(layer=0).values, [4.276, -2.738], atol=2e-3)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_a_real_models_grid_equals_transformer_lens_hooks(boot, name):
    model, layers, positions = boot(name), [1, 9], [3, 10, 16]
    metric = li.logit_diff("John", "Mary")
    over = {"layer": layers, "pos": positions}
    grid = li.sweep(model, CORRUPT, patch("resid_pre", CLEAN), over=over, metric=metric)
    with torch.no_grad():
        _, cache = model.run_with_cache(CLEAN)
    john, mary = model.to_single_token(" John"), model.to_single_token(" Mary")
    for layer in layers:
        for pos in positions:

            def restore(resid, hook, layer=layer, pos=pos):
                resid[:, pos] = cache["resid_pre", layer][:, pos]

            with torch.no_grad(), model.hooks([(f"blocks.{layer}.hook_resid_pre", restore)]):
                logits = model(CORRUPT)[0, -1]
            close(grid.sel(layer=layer, pos=pos).item(), logits[john] - logits[mary], atol=2e-3)
    differ(grid.max().item(), grid.min().item(), by=1)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_a_real_models_fact_is_traced_lesioned_and_edited(boot, name):
    model, fact = boot(name), Fact("Tokyo", "The city of {} is the capital of", "Japan")
    assert li.run(model, fact.query).names == [" Japan"]
    assert li.run(model, fact.query, li.lesion("mlp")).names != [" Japan"]
    trace = li.causal_trace(model, "Visit Tokyo,", subject="Tokyo", metric=li.probability("Japan"))
    assert trace.max() > 2 * trace["corrupted"]
    pairs = li.Pairs(
        *(li.queries(model, q) for q in (fact.query, fact.query.replace("Tokyo", "Paris")))
    )
    last = Site("resid", layer=-1, pos=-1)
    assert li.run(model, pairs.recipient, patch(last, pairs.donor)).names == [" France"]
    holdans = patch(last, pairs.donor, hold=li.answer_directions(model, pairs))
    assert li.run(model, pairs.recipient, holdans).names != [" France"]
    assert li.run(model, fact.query, li.edit_row(model, fact, to="Spain")).names == [" Spain"]
