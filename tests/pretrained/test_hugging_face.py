"""What GPT-2 and SmolLM2 are known to do, loaded by name."""

import pytest
import torch

import lmc_interp as li
from lmc_interp import ALL, Fact, Site
from lmc_interp.descriptions.views import view_of
from lmc_interp.engine.shortcuts import shortcuts_of
from tests.helpers import GPT2, SMOL, close

pytestmark = pytest.mark.download


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_a_real_model_by_name(name):
    model, fact = li.load(name), Fact("Tokyo", "The city of {} is the capital of", "Japan")
    assert view_of(model).description.refused == {}
    assert shortcuts_of(view_of(model)).resumes
    tokens = model.tokenizer(fact.query, return_tensors="pt").input_ids
    result = li.run(model, fact.query)
    close(result.answer_logits, model.model(tokens).logits[:, -1].detach(), atol=1e-3)
    assert result.names == [{GPT2: " the", SMOL: " Japan"}[name]]  # GPT-2 gets no BOS here.
    trace = li.causal_trace(model, "Visit Tokyo,", subject="Tokyo", metric=li.probability("Japan"))
    assert trace.max() > 2 * trace["corrupted"]
    assert li.run(model, fact.query, li.edit_row(model, fact, to="Spain")).names == [" Spain"]


def test_a_real_models_rounding_fails_no_check():
    view = view_of(li.load(SMOL, dtype=torch.bfloat16))
    description = view.description
    assert (description.refused, description.padding, description.mixes_rows) == ({}, "left", False)
    assert shortcuts_of(view).resumes


def test_paths_to_the_logits_find_gpt2s_name_movers():
    """On the prompts of TransformerLens's activation patching demo."""
    model, prompts, donors, right, wrong = li.load(GPT2), [], [], [], []
    for template, *names in (
        ("When John and Mary went to the shops, {} gave the bag to", "Mary", "John"),
        ("When Tom and James went to the park, {} gave the ball to", "Tom", "James"),
        ("When Dan and Sid went to the shops, {} gave an apple to", "Dan", "Sid"),
        ("After Martin and Amy went to the park, {} gave a drink to", "Martin", "Amy"),
    ):
        prompts += ["<|endoftext|>" + template.format(name) for name in reversed(names)]
        donors += ["<|endoftext|>" + template.format(name) for name in names]
        right, wrong = right + names, wrong + names[::-1]
    gap = li.logit_diff(right, wrong)
    close(
        [li.score(model, side, metric=gap).mean() for side in (prompts, donors)],
        [3.5519, -3.5519],
        1e-3,
    )
    path = li.patch_path(Site("head", pos=-1), "logits", donors)
    grid = li.sweep(model, prompts, path, over={"layer": [9, 10, 11], "head": ALL}, metric=gap)
    ranked = grid.mean("query").to_series().sort_values().index.tolist()
    assert (ranked[:3], ranked[-2:]) == ([(9, 9), (9, 6), (10, 0)], [(11, 10), (10, 7)])

    inner, seen = model.model.transformer, []
    projection = inner.h[9].attn.c_proj
    with torch.no_grad(), projection.register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        inner(li.queries(model, donors).tokens)
        own_head = slice(9 * 64, 10 * 64)
        change = lambda: (seen[0] - seen[1])[..., own_head] @ projection.weight[own_head]  # noqa: E731
        with inner.ln_f.register_forward_pre_hook(lambda _, x: x[0] + change()):
            logits = model.model(li.queries(model, prompts).tokens).logits[:, -1]
    tokens = torch.tensor(
        [model.tokenizer(f" {a} {b}").input_ids for a, b in zip(right, wrong, strict=True)]
    )
    close(grid.sel(layer=9, head=9).values, -logits.gather(1, tokens).diff()[:, 0], 1e-3)
