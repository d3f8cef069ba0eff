"""`read`, `patch_path`, `attribute` and `gradients`, against plain hooks."""

import numpy as np
import pytest
import torch

import lmc_interp as li
from lmc_interp import ALL, Site, patch
from tests.families import N_LAYERS, ids, tiny_bridge, tiny_language_model, tiny_model
from tests.helpers import close, differ, last_logits
from tests.plain_hooks import Plain, set_at

pytestmark = pytest.mark.usefixtures("always_resuming")

PROMPTS, DONORS = ["w5 w9 w12 w7", "w8 w21"], ["w5 w30 w40 w7", "w13 w21"]
GAP = li.logit_diff(7, 9)
TOLERANCE = 2e-4


def gaps(plain, changes_of):
    logits = [plain.logits(ids(p), changes_of(row))[-1] for row, p in enumerate(PROMPTS)]
    return [own[7] - own[9] for own in logits]


def as_ids(model, prompts):
    return li.queries(model, tiny_language_model().tokenizer(prompts))


def test_back_patching_is_one_sweep():
    model, plain = tiny_language_model(), Plain("llama")
    back = patch(Site("resid", pos=-2), li.read("resid", PROMPTS))
    grid = li.sweep(model, PROMPTS, back, over={"source_layer": ALL, "layer": ALL}, metric=GAP)
    for source, layer in np.ndindex(N_LAYERS, N_LAYERS):

        def changes(row, source=source, layer=layer):
            return [
                ("resid", layer, set_at(-2, plain.read(ids(PROMPTS[row]), "resid", source)[-2]))
            ]

        close(grid.values[source, layer], gaps(plain, changes), TOLERANCE)


def test_a_read_has_its_own_site_position_interventions_and_model():
    model, plain, other = tiny_language_model(), Plain("llama"), Plain("qwen2")
    silence = li.ablate(Site("attn", layer=0))
    source = li.read(
        Site("mlp", layer=2, pos=0), DONORS, silence, model=tiny_language_model("qwen2")
    )

    def changes(row):
        kept = []
        keep = ("mlp", 2, lambda x: kept.append(x[0].clone()) or x)
        other.logits(ids(DONORS[row]), [("attn", 0, torch.zeros_like), keep])
        return [("resid", 0, set_at(-1, kept[0]))]

    scores = li.score(model, PROMPTS, patch(Site("resid", layer=0, pos=-1), source), metric=GAP)
    close(scores, gaps(plain, changes), TOLERANCE)
    with pytest.raises(ValueError, match="do not fit"):
        li.run(model, PROMPTS, patch(Site("resid", layer=0), li.read("neuron", DONORS)))


def test_a_list_of_pairs_is_one_site(lmc, pairs):
    heads = [(1, 0), (4, 1), (4, 0)]
    one_by_one = [patch(Site("head", layer=n, head=h), pairs.donor) for n, h in heads]
    together = patch(site := Site("head", head=heads), pairs.donor)
    close(*(li.run(lmc, pairs.recipient, c).answer_logits for c in (together, one_by_one)))
    result = li.run(lmc, pairs.recipient, record=[site, "head"])
    for number, (layer, head) in enumerate(heads):
        close(result[site][:, number], result["head"][:, layer, :, head])


def path_by_hand(plain, row, sender, receiver):
    """Sender and receiver are (component, layer, index). Every other sublayer is held."""
    tokens, (component, layer, where) = ids(PROMPTS[row]), sender
    kinds = [
        "head" if component == "head" else "attn",
        "neuron" if component == "neuron" else "mlp",
    ]
    held = [
        (kind, n, set_at(..., plain.read(tokens, kind, n)))
        for n in range(N_LAYERS)
        for kind in kinds
    ]
    sent = (component, layer, set_at(where, plain.read(ids(DONORS[row]), component, layer)[where]))
    seen = []
    look = (*receiver[:2], lambda x: seen.append(x.clone()) or x)
    plain.logits(tokens, [look, *held, sent])
    return [(*receiver[:2], set_at(receiver[2], seen[0][receiver[2]]))]


EVERYWHERE = slice(None)
PATHS = [
    (Site("head", layer=0, head=1), "logits", ("head", 0, (EVERYWHERE, 1)), ("resid", 2, ...)),
    (Site("mlp", layer=1, pos=-1), "logits", ("mlp", 1, -1), ("resid", 2, ...)),
    (
        Site("head", layer=0, head=1),
        Site("q", layer=2, head=3),
        ("head", 0, (EVERYWHERE, 1)),
        ("q", 2, (EVERYWHERE, 3)),
    ),
    (Site("attn", layer=0), Site("v", layer=2, pos=-2), ("attn", 0, ...), ("v", 2, -2)),
    (Site("embed"), Site("mlp", layer=1), ("embed", None, ...), ("mlp", 1, ...)),
    (
        Site("mlp", layer=0),
        Site("head", layer=2, head=0),
        ("mlp", 0, ...),
        ("head", 2, (EVERYWHERE, 0)),
    ),
]


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "gpt_neox", "qwen2_moe"])
@pytest.mark.parametrize(
    "make", [tiny_language_model, pytest.param(tiny_bridge, marks=pytest.mark.thorough)]
)
def test_a_path_equals_plain_hooks(make, name):
    model, plain = make(name), Plain(name)
    prompts, donors = as_ids(model, PROMPTS), as_ids(model, DONORS)
    paths = {n: li.patch_path(sender, to, donors) for n, (sender, to, *_) in enumerate(PATHS)}
    grid = li.sweep(model, prompts, lambda path: path, over={"path": paths}, metric=GAP)
    for number, (*_, sender, receiver) in enumerate(PATHS):
        expected = gaps(plain, lambda row, at=(sender, receiver): path_by_hand(plain, row, *at))
        close(grid.values[number], expected, TOLERANCE)
        close(li.score(model, prompts, paths[number], metric=GAP), expected, TOLERANCE)
        differ(expected, gaps(plain, lambda _: ()), by=TOLERANCE)


def test_a_path_sweeps_over_senders_and_receivers():
    model = tiny_language_model()
    path = li.patch_path(Site("head", layer=0), "q", DONORS)
    over = {"head": ALL, "receiver_layer": ALL, "receiver_head": [0, 3]}
    grid = li.sweep(model, PROMPTS, path, over=over, metric=li.log_probability("w20 w21"))
    alone = li.patch_path(Site("head", layer=0, head=1), Site("q", layer=2, head=3), DONORS)
    expected = li.score(model, PROMPTS, alone, metric=li.log_probability("w20 w21"))
    close(grid.sel(head=1, receiver_layer=2, receiver_head=3).values, expected, TOLERANCE)
    # No path leads backward.
    unchanged = li.score(model, PROMPTS, metric=li.log_probability("w20 w21"))
    close(grid.sel(receiver_layer=0).values, unchanged.expand(4, 2, -1), TOLERANCE)


@pytest.mark.parametrize("kind", ["lmc", "qwen2_moe", "granitemoe", "looped"])
def test_a_path_adds_the_senders_change_to_the_receivers_residual(kind, lmc, pairs):
    """Reads and experts are nodes. The receiver here is the last residual, or a router."""
    model, own, donors = lmc, pairs.recipient, pairs.donor
    senders, last = [Site("memory", layer=2), Site("expert", layer=5, expert=[1, 2])], 11
    if kind == "looped":
        inner = tiny_model("llama")
        inner.model.layers = torch.nn.ModuleList([inner.model.layers[0]] * 3)
        model, senders, last = li.looped(inner, "model.layers.0"), [Site("mlp", layer=1)], 2
        own, donors = (torch.tensor([ids(side[0])]) for side in (PROMPTS, DONORS))
    elif kind != "lmc":
        model, own, donors, last = tiny_language_model(kind), PROMPTS, DONORS, 2
        senders = [Site("memory", layer=0), Site("expert", layer=1, expert=[1, 2])]
    for sender in senders:
        old, new = (li.run(model, side, record=sender)[sender] for side in (own, donors))
        change = (new - old).sum(dim=2) if sender.component == "expert" else new - old
        expected = li.score(model, own, li.add(Site("resid", layer=last), change), metric=GAP)
        close(
            li.score(model, own, li.patch_path(sender, "logits", donors), metric=GAP),
            expected,
            TOLERANCE,
        )
        differ(expected, li.score(model, own, metric=GAP))
        if kind == "lmc":
            router, before = Site("router", layer=8), Site("resid_pre_memory", layer=8)
            routed = li.run(model, own, li.add(before, change), record=router)[router]
            direct = li.score(model, own, li.patch_path(sender, router, donors), metric=GAP)
            close(direct, li.score(model, own, patch(router, routed), metric=GAP))


def test_a_path_runs_on_top_of_other_interventions(lmc, pairs):
    damage = li.lesion("attention", fraction=0.3)
    path = li.patch_path(Site("mlp", layer=2), Site("memory", layer=5), 0.0)
    expected = li.run(li.bake(lmc, damage), pairs.recipient, path).answer_logits
    close(li.run(lmc, pairs.recipient, damage, path).answer_logits, expected)
    with pytest.raises(ValueError, match="which `applied` cannot"), li.applied(lmc, path):
        pass
    with pytest.raises(ValueError, match="A sender writes to the residual"):
        li.run(lmc, pairs.recipient, li.patch_path("q", "logits", pairs.donor))


@pytest.mark.parametrize("component", ["embed", "resid", "head", "pattern", "router", "memory"])
def test_gradients_equal_autograds(lmc, pairs, component):
    site, kept = Site(component, layer=None if component == "embed" else 5), []
    name = li.sites.COMPONENTS[component]
    name = name if component == "embed" else f"blocks.5.{name}"
    with lmc.hooks([(name, lambda x, hook: kept.append(x))]):
        logits = lmc(pairs.recipient)[:, -1]
    [expected] = torch.autograd.grad((logits[:, 7] - logits[:, 9]).sum(), kept)
    with li.memory_budget(0.05):
        found = li.gradients(lmc, pairs.recipient, site, metric=GAP)
    close(found, expected.transpose(1, 2) if component == "pattern" else expected)
    assert all(parameter.grad is None for parameter in lmc.parameters())


@pytest.mark.parametrize("make", [tiny_language_model, tiny_bridge])
def test_one_step_is_the_gradient_times_the_change(make):
    model, metric = make("llama"), li.log_probability(["w20 w21", "w5"])
    prompts, donors = as_ids(model, PROMPTS), as_ids(model, DONORS)
    old, new = (li.run(model, side, record="head")["head"] for side in (prompts, donors))
    slopes = li.gradients(model, prompts, "head", metric=metric)
    over = {"layer": ALL, "head": ALL}
    grid = li.attribute(model, prompts, patch("head", donors), over=over, metric=metric, steps=1)
    effects = (slopes * (new - old)).sum(dim=(2, 4)).permute(1, 2, 0)
    close(grid.values, li.score(model, prompts, metric=metric) + effects, TOLERANCE)


@pytest.mark.parametrize(
    ("component", "over"),
    [
        ("resid", {"layer": ALL}),
        ("memory", {"step": ALL}),
        ("neuron", {"layer": [5], "neuron": [3]}),
    ],
)
def test_many_steps_approach_the_sweep(loop, pairs, component, over):
    """Without a router, whose choice jumps, and with one cell in each layer."""
    if component == "memory":
        loop, over = tiny_language_model(), {"layer": ALL}
        own, swap = PROMPTS, patch("mlp", DONORS)
    else:
        own, swap = pairs.recipient, patch(component, pairs.donor)
    real = li.sweep(loop, own, swap, over=over, metric=GAP)
    errors = [
        abs(li.attribute(loop, own, swap, over=over, metric=GAP, steps=n) - real).mean().item()
        for n in (1, 16)
    ]
    assert errors[1] < errors[0] / 20


def test_an_estimate_has_the_sweeps_axes_and_fixed_interventions(lmc, pairs):
    site, damage = Site("expert"), li.lesion("attention", fraction=0.3)
    over = {"expert": ALL, "step": ALL, "pos": [1, -1]}
    arguments = lmc, pairs.recipient, li.add(site, 1e-5), damage
    real = li.sweep(*arguments, over=over, metric=GAP)
    estimate = li.attribute(*arguments, over=over, metric=GAP)
    assert estimate.dims == real.dims
    close(estimate.values, real.values, 1e-7)
    logits = last_logits(li.bake(lmc, damage), pairs.recipient)
    close(estimate["baseline"].values, logits[:, 7] - logits[:, 9])


def test_what_has_no_gradient_is_refused(lmc, pairs):
    for varied, metric, message in (
        (li.ablate("mlp"), li.correct(), "This metric has no gradient"),
        (lambda layer: li.lesion("mlp"), GAP, "cannot be estimated from gradients"),
        (patch("expert_ids", pairs.donor), GAP, "Expert ids have no gradient"),
    ):
        with pytest.raises(ValueError, match=message):
            li.attribute(lmc, pairs.recipient, varied, over={"layer": [2]}, metric=metric)
