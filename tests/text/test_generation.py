import pytest
import torch

import lmc_interp as li
from lmc_interp import Site, patch
from tests.families import (
    D_MODEL,
    EVERY_FAMILY,
    WORDS,
    ids,
    tiny_bridge,
    tiny_language_model,
)
from tests.helpers import close
from tests.plain_hooks import Plain, set_at

PROMPTS, DONORS = ["w5 w9 w12 w7", "w8 w21"], ["w5 w9 w40 w7", "w13 w21"]
VECTOR = torch.randn(D_MODEL, generator=torch.Generator().manual_seed(0))


def by_hand(plain, changes_of=lambda row: ()):
    written = [plain.greedy(ids(prompt), 6, changes_of(n)) for n, prompt in enumerate(PROMPTS)]
    return ["".join(f" {WORDS[t]}" for t in own[: [*own, 2].index(2)]) for own in written]


def generated(model, *interventions):
    return li.generate(model, PROMPTS, *interventions, max_new_tokens=6)


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_patched_prompt_and_a_steered_continuation_equal_plain_hooks(name):
    model, plain = tiny_language_model(name), Plain(name)

    def changes(row):
        donated = plain.read(ids(DONORS[row]), "resid", 0)
        swap = set_at(len(donated) - 2, donated[-2])
        return [("resid", 0, swap), ("mlp", 1, lambda x: x + 3 * VECTOR)]

    swap = patch(Site("resid", layer=0, pos=-2), DONORS)
    steer = li.add(Site("mlp", layer=1), VECTOR, scale=3)
    assert generated(model, swap, steer) == by_hand(plain, changes) != by_hand(plain)


@pytest.mark.parametrize("make", [tiny_language_model, tiny_bridge])
def test_any_intervention_acts(make):
    model, plain = make("llama"), Plain("llama")
    prompts = tiny_language_model().tokenizer(PROMPTS)
    cases = [
        (li.intervene(Site("resid", layer=1), lambda x: x.flip(-1)), "resid", lambda x: x.flip(-1)),
        (li.ablate(Site("pattern", layer=1)), "pattern", torch.zeros_like),
        (li.ablate(Site("v", layer=1, pos=0)), "v", set_at(0, 0)),
    ]
    for intervention, component, change in cases:
        expected = by_hand(plain, lambda _, own=(component, 1, change): [own])
        assert li.generate(model, prompts, intervention, max_new_tokens=6) == expected
        with li.applied(model, intervention):
            assert li.generate(model, prompts, max_new_tokens=6) == expected
        assert expected != by_hand(plain)


def test_each_new_token_runs_alone():
    model, widths = tiny_language_model(), []
    generated(model)
    watch = model.model.model.layers[0].register_forward_pre_hook
    with watch(lambda _, args: widths.append(args[0].shape[1])):
        generated(model, li.ablate(Site("mlp", pos=1)))
    assert widths == [4, 1, 1, 1, 1, 1]


def test_transformers_own_generate_keeps_its_cache_under_a_function():
    model, flip = tiny_language_model(), li.intervene(Site("resid", layer=1), lambda x: x.flip(-1))
    with li.applied(model, flip):
        tokens = model.model.generate(torch.tensor([ids(PROMPTS[0])]), max_new_tokens=6)
    assert tokens[0, 4:].tolist() == ids(generated(model, flip)[0])


def test_weights_change_as_in_a_baked_copy():
    model = tiny_language_model()
    edit = li.edit_row(model, li.Fact("w8", "{} w21", "w20"), to="w41")
    changes = edit, li.lesion("attention", fraction=0.3)
    assert generated(model, *changes) == generated(li.bake(model, *changes)) != generated(model)


def test_a_text_ends_at_its_stop_token():
    model = tiny_language_model()
    to_the_end = li.add(Site("resid", layer=-1), model.model.lm_head.weight[2].detach(), scale=100)
    assert generated(model, to_the_end) == ["", ""]


def test_samples_follow_the_models_probabilities_whatever_the_budget():
    model, prompts = tiny_language_model(), [PROMPTS[0]] * 2000
    options = {"max_new_tokens": 1, "temperature": 0.5}
    samples = li.generate(model, prompts, **options)
    chances = (li.run(model, PROMPTS[0]).answer_logits[0] / 0.5).softmax(dim=0)
    counts = torch.tensor([(ids(text) or [2])[0] for text in samples]).bincount(minlength=64)
    close(counts / 2000, chances, atol=0.03)
    with li.memory_budget(1):
        assert li.generate(model, prompts, **options) == samples
    assert li.generate(model, prompts, **options, seed=1) != samples
    assert {*li.generate(model, prompts, **options, top_p=1e-6)} == {f" {WORDS[chances.argmax()]}"}


def test_steering_sweeps_over_its_scale():
    model, plain = tiny_language_model(), Plain("llama")
    steer, over = li.add(Site("resid", layer=1), VECTOR), {"scale": [-1, 0, 2.5]}
    grid = li.sweep(model, PROMPTS[0], steer, over=over, metric=li.log_probability("w20 w21"))
    for scale in over["scale"]:
        change = ("resid", 1, lambda x, scale=scale: x + scale * VECTOR)
        expected = plain.log_probability(ids(PROMPTS[0]), [20, 21], [change])
        close(grid.sel(scale=scale).item(), expected, 1e-4)


def test_what_cannot_be_generated_says_why():
    model = tiny_language_model()
    with pytest.raises(ValueError, match=r"'w5 w9 w12 w7' and 40 new tokens need 43"):
        li.generate(model, PROMPTS, max_new_tokens=40)
    with pytest.raises(ValueError, match="temperature"):
        li.generate(model, PROMPTS, temperature=-1)
