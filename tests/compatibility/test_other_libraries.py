"""nnsight, pyvene and transformers, unmodified, on our models."""

import nnsight
import pytest
import pyvene
import torch

import lmc_interp as li
from lmc_interp import Site, patch
from tests.families import tiny_model
from tests.helpers import close, differ, is_hooked, last_logits


@pytest.mark.parametrize("step", range(4))
def test_an_nnsight_trace_reads_and_writes_each_steps_sites(lmc, pairs, step):
    layer, tokens = 3 * step + 2, pairs.recipient.tokens
    _, cache = lmc.run_with_cache(tokens)
    silence = [
        li.ablate(Site("mlp", layer=layer)),
        li.ablate(Site("memory_in", step=min(step, 2), pos=1)),
    ]
    expected = li.run(lmc, tokens, *silence).answer_logits
    traced = nnsight.NNsight(lmc)
    block, memory = traced.blocks[layer], traced.blocks[min(layer, 8)].memory
    with traced.trace(tokens):
        pattern = block.attn.hook_pattern.output.save()
        mlp = block.mlp.output.save()
    with traced.trace(tokens):
        read = memory.output.save()
    close(pattern, cache["pattern", layer])
    close(mlp, cache["mlp_out", layer])
    close(read, cache[f"steps.{min(step, 2)}.memory.hook_out"])
    with traced.trace(tokens):
        if step == 3:
            memory.hook_in.output[:, 1] = 0
        block.mlp.output[:] = 0
        if step < 3:
            memory.hook_in.output[:, 1] = 0
        logits = traced.output.save()
    close(logits[:, -1], expected)


def test_an_interchange_in_nnsight_equals_ours(model, pairs):
    ours = li.run(model, pairs.recipient, patch(Site("resid", step=1, pos=-1), pairs.donor))
    traced = nnsight.NNsight(model)
    with traced.trace(pairs.donor.tokens):
        donated = traced.blocks[5].output[:, -1].save()
    with traced.trace(pairs.recipient.tokens):
        traced.blocks[5].output[:, -1] = donated
        logits = traced.output.save()
    close(logits[:, -1], ours.answer_logits)
    differ(ours.answer_logits, last_logits(model, pairs.recipient))


def test_nnsight_turns_the_shortcuts_off_only_during_a_trace(lmc):
    traced, during = nnsight.NNsight(lmc), []
    with traced.trace("e0 r1"):
        traced.blocks[0].output.save()
        during.append(is_hooked(lmc))
    assert (during, is_hooked(lmc)) == ([True], False)


def test_applied_acts_within_an_nnsight_trace(lmc, pairs):
    changes = (patch(Site("head", layer=4, head=0), pairs.donor), li.lesion("router"))
    expected = li.run(lmc, pairs.recipient, *changes).answer_logits
    traced = nnsight.NNsight(lmc)
    with li.applied(lmc, *changes):  # noqa: SIM117 - nnsight reads the source of its own block.
        with traced.trace(pairs.recipient.tokens):
            logits = traced.output.save()
    close(logits[:, -1], expected)


@pytest.mark.parametrize(
    ("component", "site"),
    [
        ("blocks[5].output", Site("resid", step=1, pos=2)),
        ("blocks[5].memory.hook_in.output", Site("memory_in", step=1, pos=2)),
        ("blocks[3].mlp.output", Site("mlp", layer=3, pos=2)),
    ],
)
def test_an_interchange_in_pyvene_equals_ours(lmc, pairs, component, site):
    ours = li.run(lmc, pairs.recipient, patch(site, pairs.donor)).answer_logits
    representation = {"component": component, "intervention": pyvene.VanillaIntervention()}
    _, logits = pyvene.IntervenableModel(representation, model=lmc)(
        {"input": pairs.recipient.tokens}, [{"input": pairs.donor.tokens}], {"sources->base": 2}
    )
    close(logits[:, -1], ours)
    differ(ours, last_logits(lmc, pairs.recipient))


def test_gpt2s_weights_give_hugging_faces_logits():
    gpt2, tokens = tiny_model("gpt2"), torch.tensor([[5, 9, 12, 7, 30]])
    model = li.from_gpt2(gpt2)
    with torch.no_grad():
        expected = gpt2(tokens).logits
        close(model(tokens), expected, atol=1e-4)
    close(li.run(model, tokens).answer_logits, expected[:, -1], atol=1e-4)
    assert model.n_parameters == gpt2.num_parameters()
