"""The engine on Hugging Face models against plain hooks, on drawn families and interventions."""

from functools import cache

import torch
from hypothesis import given
from hypothesis import strategies as st

import lmc_interp as li
from lmc_interp import Site
from lmc_interp.descriptions.views import view_of
from lmc_interp.interventions.deltas import Origin, Terms, WeightDelta
from tests.families import D_MODEL, FAMILIES, N_HEADS, as_queries, tiny_model
from tests.helpers import close, drawn_planning
from tests.plain_hooks import SITES, Plain

TOLERANCE = 5e-4


@cache
def pair_of(name):
    return tiny_model(name), Plain(name)


def query_of(length):
    # Few tokens, so that queries and donors often share a prefix.
    return st.lists(st.sampled_from([5, 6, 30]), min_size=length, max_size=length)


def draw_patch(draw, model, plain, queries):
    """An intervention, and for each query its changes in the plain model's terms."""
    listed = {name for names in li.site_table(model).index for name in names.split(", ")}
    component = draw(st.sampled_from([site for site in SITES if site in listed]))
    layer = None if component == "embed" else draw(st.integers(0, len(plain.layers) - 1))
    pos = draw(st.sampled_from([None, 0, 1, -1, -2]))
    head = draw(st.none() | st.integers(0, N_HEADS - 1)) if component in ("head", "q") else None
    where = tuple(slice(None) if index is None else index for index in (pos, head))
    site, donors = Site(component, layer=layer, pos=pos, head=head), None
    if draw(st.booleans()):
        donors = [draw(query_of(len(query))) for query in queries]

    def changes(row):
        donated = None if donors is None else plain.read(donors[row], component, layer)

        def change(x):
            x[where] = 0 if donated is None else donated[where]
            return x

        return [(component, layer, change)]

    return li.ablate(site) if donors is None else li.patch(site, as_queries(model, donors)), changes


def draw_delta(draw, model, plain, queries):
    layer = draw(st.integers(0, len(plain.layers) - 1))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 9)))
    key = torch.randn(1, len(plain.value_matrix(layer)), generator=generator) / 4
    value = torch.randn(1, D_MODEL, generator=generator)
    terms = Terms("mlp", torch.tensor([layer]), torch.tensor([0]), key, value)
    pos = draw(st.sampled_from([None, 1, -1]))
    where, seen = slice(None) if pos is None else pos, []

    def add(x):
        x[where] += (seen.pop() @ key.T @ value)[where]
        return x

    def changes(row):
        return [("product", layer, add), ("product's input", layer, seen.append)]

    return WeightDelta(origin=Origin.of(view_of(model)), terms=terms, layer=layer, pos=pos), changes


@given(st.sampled_from(list(FAMILIES)), st.data())
def test_run_applied_and_sweep_equal_plain_hooks(name, data):
    model, plain = pair_of(name)
    rows = data.draw(st.lists(st.integers(2, 5).flatmap(query_of), min_size=1, max_size=3))
    kinds = [draw_patch, draw_patch, draw_delta] if plain.family.values else [draw_patch]
    drawn = data.draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=3))
    cases = [kind(data.draw, model, plain, rows) for kind in drawn]
    interventions, queries = [intervention for intervention, _ in cases], as_queries(model, rows)

    def expected(chosen):
        changes = ([c for _, of in chosen for c in of(row)] for row in range(len(rows)))
        return torch.stack([plain.logits(*each)[-1] for each in zip(rows, changes, strict=True)])

    def swept(variants, *fixed):
        over, metric = {"variant": dict(enumerate(variants))}, li.logit_diff(2, 3)
        return li.sweep(model, queries, lambda variant: variant, *fixed, over=over, metric=metric)

    with drawn_planning(data):
        close(li.run(model, queries, *interventions).answer_logits, expected(cases), TOLERANCE)
        grid = swept([interventions, None, interventions[0]])
        on_top = swept([interventions[-1], None], *interventions[:-1])
    for values, chosen in zip(
        [*grid.values, *on_top.values], (cases, [], cases[:1], cases, cases[:-1]), strict=True
    ):
        logits = expected(chosen)
        close(values, logits[:, 2] - logits[:, 3], TOLERANCE)
    with li.applied(model, *interventions):
        close(li.run(model, queries).answer_logits, expected(cases), TOLERANCE)
