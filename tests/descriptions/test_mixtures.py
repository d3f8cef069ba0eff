"""Hugging Face's mixtures of experts, against models whose weights were really changed."""

import copy
from functools import cache

import pytest
import torch

import lmc_interp as li
from lmc_interp import ALL, Chain, Fact, Site, patch
from tests.families import FAMILIES, ids, tiny_model, tiny_tokenizer
from tests.helpers import close, differ

pytestmark = pytest.mark.usefixtures("always_resuming")

MIXTURES = ("granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe")
PROMPTS, DONORS = ["w5 w9 w12 w7", "w8 w21"], ["w5 w9 w40 w7", "w13 w21"]
FACT = Fact("w9", "w5 {} w12", "w20")
TOLERANCE = 1e-4


class Changed:
    """A copy of a family's model whose weights a test may change. It uses no lmc_interp."""

    def __init__(self, name):
        self.model = tiny_model(name)
        self.blocks = [
            layer.get_submodule(FAMILIES[name].mlp[0]) for layer in self.model.model.layers
        ]
        self.routers = [getattr(block, "gate", None) or block.router for block in self.blocks]

    @torch.no_grad()
    def logits(self, prompts=PROMPTS):
        return torch.cat([self.model(torch.tensor([ids(p)])).logits[:, -1] for p in prompts])

    def shown(self, prompt, layer):
        """The last token's input to the experts, its experts and their weights."""
        seen = []
        with self.blocks[layer].experts.register_forward_pre_hook(
            lambda _, args: seen.extend(args)
        ):
            self.logits([prompt])
        return [each[-1] for each in seen]

    def hidden(self, prompt, layer):
        x, experts, _ = self.shown(prompt, layer)
        gate, up = (self.blocks[layer].experts.gate_up_proj.data[experts] @ x).chunk(2, dim=1)
        return torch.nn.functional.silu(gate) * up

    def bias_router(self, layer, expert, bias):
        """Its logit for one expert gets a bias, through an input that is always 1."""
        router = self.routers[layer]
        column = torch.zeros(len(router.weight), 1).index_fill(0, torch.tensor(expert), bias)
        router.weight = torch.nn.Parameter(torch.cat([router.weight, column], dim=1))
        router.hidden_dim = router.weight.shape[1]
        with_one = lambda _, args: torch.nn.functional.pad(args[0], (0, 1), value=1)  # noqa: E731
        router.register_forward_pre_hook(with_one)


@cache
def wrapped(name, implementation):
    return li.wrap(tiny_model(name, experts_implementation=implementation), tiny_tokenizer())


@pytest.fixture(params=MIXTURES)
def name(request):
    return request.param


@pytest.fixture(params=["eager", "grouped_mm"])
def model(request, name):
    return wrapped(name, request.param)


def assert_acts_like(model, intervention, changed):
    expected = changed.logits()
    close(li.run(model, PROMPTS, intervention).answer_logits, expected, TOLERANCE)
    over, metric = {"cell": [0, 1]}, li.logit_diff(7, 9)
    grid = li.sweep(
        model, PROMPTS, lambda cell: intervention if cell else None, over=over, metric=metric
    )
    close(grid.values[1], expected[:, 7] - expected[:, 9], TOLERANCE)
    differ(expected, li.run(model, PROMPTS).answer_logits, by=10 * TOLERANCE)


def test_the_sites_hold_what_the_model_computes(model, name):
    plain, components = Changed(name), ("router", "expert_ids", "expert_weights", "expert_hidden")
    sites = [Site(component, layer=1, pos=-1) for component in components]
    result = li.run(model, PROMPTS, record=sites)
    for row, prompt in enumerate(PROMPTS):
        x, experts, weights = plain.shown(prompt, 1)
        expected = plain.routers[1].weight.data @ x, experts, weights, plain.hidden(prompt, 1)
        for site, values in zip(sites, expected, strict=True):
            close(result[site][row], values, TOLERANCE)


def test_suppressing_an_expert_is_zeroing_its_values(model, name):
    changed = Changed(name)
    expert = int(changed.shown(PROMPTS[0], 1)[1][0])
    changed.blocks[1].experts.down_proj.data[expert] = 0
    assert_acts_like(model, li.suppress(expert, step=1), changed)
    for component in ("expert", "expert_hidden"):
        assert_acts_like(model, li.ablate(Site(component, layer=1, expert=expert)), changed)


def test_rerouting_and_forcing_follow_the_familys_own_normalisation(model, name):
    expert = int(Changed(name).shown(PROMPTS[0], 1)[1][0])
    for bias, intervention in (
        (-1e4, li.suppress(expert, step=1, reroute=True)),
        (1e4, li.force(expert, step=1)),
    ):
        changed = Changed(name)
        changed.bias_router(1, expert, bias)
        assert_acts_like(model, intervention, changed)


def test_a_lesion_of_the_experts_spares_shared_ones(model, name):
    changed = Changed(name)
    for block in changed.blocks:
        block.experts.down_proj.data.zero_()
    for intervention in (
        li.lesion("experts"),
        li.lesion("experts", unit="expert"),
        li.memory_off(),
    ):
        assert_acts_like(model, intervention, changed)
    silent = li.run(model, PROMPTS, li.ablate("mlp")).answer_logits
    assert silent.allclose(changed.logits(), atol=TOLERANCE) == (name != "qwen2_moe")


def test_a_lesion_of_whole_experts_takes_as_many_from_each_layer(model):
    baked = li.bake(model, li.lesion("experts", unit="expert", count=3)).model
    values = torch.stack([p for name, p in baked.named_parameters() if name.endswith("down_proj")])
    assert (values.flatten(2) == 0).all(dim=2).sum(dim=1).tolist() == [3, 3, 3]


def test_an_edit_changes_one_row_of_one_expert(model, name):
    changed, at = Changed(name), Site("memory", layer=1)
    _, experts, weights = changed.shown(FACT.query, 1)
    expert, row = (
        experts[weights.argmax()],
        changed.hidden(FACT.query, 1)[weights.argmax()].abs().argmax(),
    )
    location = li.locate(model, FACT, at=at)
    assert (location.expert, location.rows) == (expert, (row,))
    close(location.weight, weights.max(), TOLERANCE)
    edit = li.edit_row(model, FACT, to="w41", key_at=at, strength=8.0)
    changed.blocks[1].experts.down_proj.data[expert, :, row] += (
        edit.terms.keys[0, row] * edit.terms.values[0]
    )
    expected = changed.logits([FACT.query])
    close(li.run(model, FACT, edit).answer_logits, expected, TOLERANCE)
    differ(expected, li.run(model, FACT).answer_logits)
    for ours, theirs in zip(
        li.bake(model, edit).model.parameters(), changed.model.parameters(), strict=True
    ):
        close(ours, theirs, 1e-6)


def test_patching_all_that_the_experts_read_is_patching_their_output(model):
    def sweep(*components):
        return li.sweep(
            model,
            PROMPTS,
            lambda layer: [patch(Site(each, layer=layer, pos=-1), DONORS) for each in components],
            over={"layer": ALL},
            metric=li.logit_diff(7, 9),
        ).values

    for components in (
        ["expert"],
        ["router", "expert_hidden"],
        ["expert_ids", "expert_weights", "expert_hidden"],
    ):
        close(sweep(*components), sweep("memory"), TOLERANCE)
    differ(sweep("router"), sweep("memory"))


def test_routing_and_co_residents(model, name):
    plain, facts = Changed(name), [Fact(f"w{n}", "w5 {} w12", "w20") for n in range(9, 25)]
    shown = [plain.shown(fact.query, 1) for fact in facts]
    dominant = [int(experts[weights.argmax()]) for _, experts, weights in shown]
    table = li.routing(model, facts).query("step == 1")
    assert table["expert"].tolist() == dominant
    close(table["fan_out"].tolist(), [w.sum() ** 2 / (w**2).sum() for *_, w in shown], TOLERANCE)
    sharing = li.co_residents(model, facts[0], at=Site("memory", layer=1), among=facts)["fact"]
    assert {*sharing} == {
        f for f, e in zip(facts[1:], dominant[1:], strict=True) if e == dominant[0]
    }
    assert len(sharing)


def test_knockout_takes_each_layers_own_dominant_expert(model, name):
    prompts = [f"w{n}" for n in range(9, 25)]
    grid, still_right = li.expert_knockout(model, prompts), []
    for prompt in prompts:
        plain = Changed(name)
        changed = copy.deepcopy(plain)
        for layer, block in enumerate(changed.blocks):
            _, experts, weights = plain.shown(prompt, layer)
            block.experts.down_proj.data[experts[weights.argmax()]] = 0
        still_right.append(
            bool(changed.logits([prompt]).argmax() == plain.logits([prompt]).argmax())
        )
    assert grid.sel(condition="every read").values.tolist() == still_right
    assert grid.sel(condition="none").all()


def test_reuse_compares_each_layer_with_itself(model, name):
    plain = Changed(name)
    seconds = [Fact(f"w{n}", "w7 {} w8", "w20") for n in range(30, 42)]
    chains = [
        Chain(Fact("w9", "{} w6", second.head), second, f"{{}} w{n + 10}")
        for n, second in enumerate(seconds)
    ]

    def dominant(fact, layer):
        _, experts, weights = plain.shown(fact.query, layer)
        return experts[weights.argmax()]

    table = li.reuse(model, chains)
    for layer in range(3):
        same = sum(dominant(c.as_fact, layer) == dominant(c.second, layer) for c in chains)
        assert table.loc[(layer, "expert", "fact"), "hits"] == same


def test_gradients_reach_the_router_and_the_experts(model):
    site, metric = Site("router", layer=1, pos=-1), li.logit_diff(7, 9)
    for each in (site, Site("expert_hidden", layer=1, pos=-1)):
        gradient = li.gradients(model, PROMPTS[0], each, metric=metric)[0]
        step = 0.01 * gradient / gradient.norm()
        up, down = (
            li.score(model, PROMPTS[0], li.add(each, step, s), metric=metric) for s in (1, -1)
        )
        close((up - down) / 0.02, [gradient.norm()], 0.01 * float(gradient.norm()))
