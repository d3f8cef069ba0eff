"""The engine against a plain forward pass, on drawn configs, queries and interventions."""

import re
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import lmc_interp as li
from lmc_interp import Site
from lmc_interp.descriptions.views import view_of
from lmc_interp.interventions.deltas import Origin, Terms, WeightDelta
from lmc_interp.sites import COMPONENTS
from tests import own_parts  # noqa: F401 - It registers them.
from tests.helpers import close, drawn_planning, lively, tiny_graph
from tests.reference import first_use, reference_logits

KG = tiny_graph()
BACKBONE = ["resid", "resid_pre", "resid_mid", "attn", "head", "q", "k", "v", "mlp", "neuron"]
MEMORY = ["resid_pre_memory", "memory_in", "memory_out", "router", "expert_hidden", "expert_ids"]
IN_RESIDUAL_SPACE = {"resid", "resid_pre", "resid_mid", "attn", "mlp", "memory_in", "memory_out"}


@dataclass
class Case:
    """An intervention, and what it means in the reference's terms."""

    intervention: li.Intervention
    hook: object = None
    value_matrix: object = None
    zeroed: list = field(default_factory=list)


@st.composite
def configs(draw):
    memory = draw(st.sampled_from([None, None, None, "product-keys"]))
    loop = draw(st.sampled_from([None, None, None, "injected"]))
    n_experts = 9 if memory else draw(st.sampled_from([0, 1, 3, 6]))
    return li.Config(
        d_model=8,
        n_heads=draw(st.sampled_from([1, 2])),
        mlp_ratio=2,
        layers_per_step=draw(st.integers(1, 2)),
        n_steps=draw(st.integers(3, 4) if loop else st.integers(2, 3)),
        looped=draw(st.booleans()),
        n_experts=n_experts,
        top_k=draw(st.integers(1, min(max(n_experts, 1), 3))),
        d_expert=1 if memory else draw(st.sampled_from([5, 8])),
        memory=memory,
        loop=loop,
        shared_memory=draw(st.booleans()),
        bias=draw(st.booleans()),
        activation=draw(st.sampled_from(["gelu", "gelu_new"])),
    )


def query_of(length):
    # Few tokens, so that queries often share a prefix or repeat.
    return st.lists(st.sampled_from([0, 1, 30]), min_size=length, max_size=length)


def names(queries):
    return [tuple(KG.vocab.decode(query)) for query in queries]


def draw_index(draw, choices, n_queries):
    """A site's index, and the list that it selects in each query."""
    kind = draw(st.sampled_from(["one", "several", "each"]))
    if kind == "each":
        values = draw(st.lists(st.sampled_from(choices), min_size=n_queries, max_size=n_queries))
        return li.per_query(values), [[value] for value in values]
    values = draw(st.lists(st.sampled_from(choices), min_size=1, max_size=2, unique=True))
    return (
        (values[0], [values[:1]] * n_queries) if kind == "one" else (values, [values] * n_queries)
    )


def draw_positions(draw, queries):
    if draw(st.booleans()):
        return None, [list(range(len(query))) for query in queries]
    return draw_index(draw, draw(st.sampled_from([[0, 1], [-2, -1]])), len(queries))


def draw_patch(draw, model, weights, queries):
    config, n = model.config, len(queries)
    absent = (
        MEMORY if not config.n_experts else ["router", "expert_hidden"] if config.memory else []
    )
    component = draw(
        st.sampled_from([c for c in (*BACKBONE, "pattern", *MEMORY) if c not in absent])
    )
    existing = list(config.memory_layers if component in MEMORY else range(config.n_layers))
    layer, layers = draw_index(draw, existing, n)
    pos, positions = draw_positions(draw, queries)
    axis, size = {
        **dict.fromkeys(["head", "q", "k", "v", "pattern"], ("head", config.n_heads)),
        "neuron": ("neuron", config.d_mlp),
        "expert_hidden": ("neuron", config.d_expert),
        "router": ("expert", config.n_experts),
    }.get(component, (None, 0))
    features, chosen = {}, [slice(None)] * n
    if axis and draw(st.booleans()):
        features[axis], chosen = draw_index(draw, list(range(size)), n)
    site = Site(component, layer=layer, pos=pos, **features)

    kind = draw(st.sampled_from(["donors", "donors", "zero", "function"]))
    same_length = pos is None or component == "pattern"
    donors = [draw(query_of(len(q) if same_length else draw(st.integers(2, 4)))) for q in queries]
    hold = None
    if kind == "donors" and component in IN_RESIDUAL_SPACE and draw(st.booleans()):
        hold = torch.randn(n, 2, 8, generator=torch.Generator().manual_seed(1)).double()
    intervention = {
        "donors": lambda: li.patch(site, names(donors), hold=hold),
        "zero": lambda: li.ablate(site),
        "function": lambda: li.intervene(site, lambda x: x * (0 if x.dtype == torch.long else 2)),
    }[kind]()

    donated = [{} for _ in donors]
    for donor, kept in zip(donors, donated, strict=True):
        reference_logits(
            config, weights, donor, lambda name, x, _=None, k=kept: k.setdefault(name, x)
        )

    def hook(row, name, x, ids):
        if name not in [f"blocks.{at}.{COMPONENTS[component]}" for at in layers[row]]:
            return x
        result = x.clone()
        for p in positions[row]:
            scaled = x[p] * (0 if x.dtype == torch.long else 2)
            new = donated[row][name][p] if kind == "donors" else scaled * (kind == "function")
            if hold is not None:
                new = new + (x[p] - new) @ torch.linalg.pinv(hold[row]) @ hold[row]
            where = chosen[row] if axis == "head" else (..., chosen[row])
            result[p][where] = new[where]
        return result

    return Case(intervention, hook)


def draw_expert_change(draw, model, weights, queries):
    config = model.config
    expert, experts = draw_index(draw, list(range(config.n_experts)), len(queries))
    step = draw(st.none() | st.integers(0, config.n_steps - 2))
    pos, positions = draw_positions(draw, queries)
    kind = "zero" if config.memory else draw(st.sampled_from(["zero", "reroute", "force"]))
    intervention = li.suppress(expert, step=step, pos=pos, reroute=kind == "reroute")
    if kind == "force":
        intervention = li.force(expert, step=step, pos=pos)

    def hook(row, name, x, ids):
        wanted = "hook_expert_weights" if kind == "zero" else "hook_router_logits"
        if not name.endswith(wanted) or step not in (None, config.step_of(int(name.split(".")[1]))):
            return x
        x = x.clone()
        for p in positions[row]:
            for chosen in experts[row]:
                if kind == "zero":
                    x[p][ids[p] == chosen] = 0
                else:
                    x[p, chosen] = 1e300 if kind == "force" else -1e300
        return x

    return Case(intervention, hook)


def draw_delta(draw, model, weights, queries):
    config, n = model.config, len(queries)
    component = draw(st.sampled_from(["mlp", "memory"] if config.n_experts else ["mlp"]))
    in_memory = component == "memory"
    uses = list(config.memory_layers if in_memory else range(config.n_layers))
    layers = draw(st.lists(st.sampled_from(uses), min_size=2, max_size=2))
    experts = [draw(st.integers(0, config.n_experts - 1)) if in_memory else 0 for _ in layers]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 9)))
    keys = torch.randn(2, config.d_expert if in_memory else config.d_mlp, generator=generator)
    values = torch.randn(2, config.d_model, generator=generator)
    terms = Terms(
        component, torch.tensor(layers), torch.tensor(experts), keys.double(), values.double()
    )
    only_step = draw(st.sampled_from([None, config.step_of(layers[0])]))
    pos, positions = draw_positions(draw, queries)
    own = draw(st.none() | st.lists(st.integers(0, 1), min_size=n, max_size=n))
    delta = WeightDelta(
        origin=Origin.of(view_of(model)),
        terms=terms,
        step=only_step,
        pos=pos,
        term_of_query=None if own is None else torch.tensor(own),
    )

    def same_matrix(first, second):
        if in_memory:
            return config.shared_memory or first == second
        return first_use(config, first) == first_use(config, second)

    def value_matrix(row, layer, kind, p, matrix):
        here = p in [chosen % len(queries[row]) for chosen in positions[row]]
        if kind != component or not here or only_step not in (None, config.step_of(layer)):
            return matrix
        matrix = matrix.clone()
        for term in range(2) if own is None else [own[row]]:
            if same_matrix(layer, layers[term]):
                target = matrix[experts[term]] if in_memory else matrix
                target += torch.outer(terms.keys[term], terms.values[term])
        return matrix

    return Case(delta, value_matrix=value_matrix)


def draw_lesion(draw, model, weights, queries):
    groups = {"mlp": ".mlp.", "attention": ".attn."}
    # Without their router all product keys tie, and `topk` promises nothing about ties.
    groups |= {"router": ".router."} if model.config.n_experts and not model.config.memory else {}
    group = draw(st.sampled_from(list(groups)))
    return Case(li.lesion(group), zeroed=[name for name in weights if groups[group] in name])


def expected_logits(config, weights, queries, cases):
    zeroed = {name for case in cases for name in case.zeroed}
    weights = {name: weight * (name not in zeroed) for name, weight in weights.items()}

    def one(row):
        def hook(name, x, ids=None):
            for case in cases:
                x = case.hook(row, name, x, ids) if case.hook else x
            return x

        def value_matrix(layer, kind, pos, matrix):
            for case in (case for case in cases if case.value_matrix):
                matrix = case.value_matrix(row, layer, kind, pos, matrix)
            return matrix

        return reference_logits(config, weights, queries[row], hook, value_matrix)

    return torch.stack([one(row) for row in range(len(queries))])


@contextmanager
def possible_routings_only():
    """Drawn interventions may together force more experts than top-k, or bar them all."""
    try:
        yield
    except ValueError as error:
        assume(not re.search("no more can be forced|barred from every expert", str(error)))
        raise


@given(configs(), st.data())
def test_run_applied_and_sweep_equal_the_reference(config, data):
    model = lively(config, KG)
    weights = model.copy_weights()
    queries = data.draw(st.lists(st.integers(2, 4).flatmap(query_of), min_size=1, max_size=5))
    kinds = [draw_patch, draw_patch, draw_patch, draw_delta, draw_delta, draw_lesion]
    kinds += [draw_expert_change] * 2 * bool(config.n_experts)
    drawn = data.draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=3))
    cases = [kind(data.draw, model, weights, queries) for kind in drawn]
    interventions = [case.intervention for case in cases]
    expected = expected_logits(config, weights, queries, cases)

    with drawn_planning(data), possible_routings_only():
        close(li.run(model, names(queries), *interventions).answer_logits, expected)
        cells = {"all": interventions, "none": None, "first": interventions[0]}
        grid = li.sweep(
            model,
            names(queries),
            lambda cell: cell,
            over={"cell": cells},
            metric=li.logit_diff(2, 3),
        )
        last = {"with": interventions[-1], "without": None}
        on_top = li.sweep(
            model,
            names(queries),
            lambda cell: cell,
            *interventions[:-1],
            over={"cell": last},
            metric=li.logit_diff(2, 3),
        )
    rows = [*grid.to_numpy(), *on_top.to_numpy()]
    for row, chosen in zip(rows, (cases, [], cases[:1], cases, cases[:-1]), strict=True):
        logits = expected_logits(config, weights, queries, chosen)
        close(row, logits[:, 2] - logits[:, 3])
    with li.applied(model, *interventions), torch.no_grad(), possible_routings_only():
        close(model(names(queries))[:, -1], expected)
