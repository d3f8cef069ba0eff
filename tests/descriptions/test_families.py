"""Every primitive on every family, against plain hooks: right, or refused as the docs say."""

import copy
import re
from pathlib import Path

import pytest
import torch

import lmc_interp as li
from lmc_interp import ALL, Site, patch
from lmc_interp.descriptions.views import view_of
from lmc_interp.engine.shortcuts import shortcuts_of
from tests.families import (
    EVERY_FAMILY,
    WORDS,
    as_queries,
    tiny_bridge,
    tiny_model,
    tiny_tokenizer,
)
from tests.helpers import close, differ, is_hooked, weights_hash
from tests.plain_hooks import SITES, Plain

pytestmark = pytest.mark.usefixtures("always_resuming")

QUERIES = [[5, 9, 12, 7, 30], [8, 21, 6]]
DONORS = [[5, 9, 40, 17, 11], [13, 21, 33]]
FACT = li.Fact("w9", "w5 {} w12", "w20")
TOLERANCE = 2e-4
PAGE = Path(__file__).parents[2] / "docs/other-models.md"


def last_logits(plain, changes_of=lambda row: ()):
    return torch.stack([plain.logits(q, changes_of(row))[-1] for row, q in enumerate(QUERIES)])


def swap_by_hand(plain, row, component, layer, pos):
    donated = plain.read(DONORS[row], component, layer)

    def swap(x):
        x[pos] = donated[pos]
        return x

    return [(component, layer, swap)]


def check_run(model, plain):
    close(li.run(model, as_queries(model, QUERIES)).answer_logits, last_logits(plain), TOLERANCE)


def check_site(model, plain, component):
    layer = None if component == "embed" else len(plain.layers) - 2
    site, queries = Site(component, layer=layer, pos=-1), as_queries(model, QUERIES)
    if component == "embed" and plain.embeds_late:
        component, layer = "resid_pre", 0
    recorded = li.run(model, queries, record=site)[site]
    for row, query in enumerate(QUERIES):
        expected = plain.read(query, component, layer)[-1]
        close(recorded[row][..., -expected.shape[-1] :], expected, TOLERANCE)
    patched = li.run(model, queries, patch(site, as_queries(model, DONORS))).answer_logits
    expected = last_logits(plain, lambda row: swap_by_hand(plain, row, component, layer, -1))
    close(patched, expected, TOLERANCE)
    differ(expected, last_logits(plain), by=10 * TOLERANCE)


def check_sweep(model, plain):
    swap, over = patch("resid", as_queries(model, DONORS)), {"layer": ALL, "pos": [0, -2, -1]}
    grid = li.sweep(model, as_queries(model, QUERIES), swap, over=over, metric=li.logit_diff(7, 9))
    for layer in range(len(plain.layers)):
        for pos in over["pos"]:
            logits = last_logits(
                plain, lambda row, at=(layer, pos): swap_by_hand(plain, row, "resid", *at)
            )
            close(grid.sel(layer=layer, pos=pos).values, logits[:, 7] - logits[:, 9], TOLERANCE)
    shortcuts = shortcuts_of(view_of(model))
    assert (shortcuts.resumes, shortcuts.unembeds_answers) == (True, True)
    assert shortcuts.narrows_head or view_of(model).description.unembedding is None


def check_lens(model, plain):
    grid = li.logit_lens(model, torch.tensor(QUERIES[0]), metric=li.logit_diff(7, 9))
    for layer in range(last := len(plain.layers)):
        resid = plain.read(QUERIES[0], "resid", layer)
        logits = plain.logits(QUERIES[0], [("resid", last - 1, lambda _, resid=resid: resid)])
        close(grid.values[layer, :, 0], logits[:, 7] - logits[:, 9], TOLERANCE)


def check_lesion(model, plain):
    for group, paths in {"mlp": plain.family.mlp, "attention": [plain.family.attn]}.items():
        lesioned = copy.deepcopy(plain)
        parameters = lesioned.parameters_of(paths)
        for parameter in parameters:
            parameter.data.zero_()
        whole = li.lesion(group, count=sum(parameter.numel() for parameter in parameters))
        actual = li.run(model, as_queries(model, QUERIES), whole).answer_logits
        close(actual, last_logits(lesioned), TOLERANCE)
        with pytest.raises(ValueError, match="fewer than"):
            li.bake(model, whole.at(count=whole.count + 1))


def check_edit(model, plain):
    layer = len(plain.layers) - 2
    edit = li.edit_row(model, FACT, to="w41", key_at=Site("mlp", layer=layer), strength=4.0)
    hidden = plain.read(li.queries(model, FACT.query).tokens[0].tolist(), "neuron", layer)[-1]
    assert set(edit.terms.keys[0].nonzero()[:, 0].tolist()) == set(hidden.abs().topk(4)[1].tolist())
    edited = copy.deepcopy(plain)
    edited.value_matrix(layer).add_(edit.terms.keys.T @ edit.terms.values)
    queries, expected = as_queries(model, QUERIES), last_logits(edited)
    close(li.run(model, queries, edit).answer_logits, expected, TOLERANCE)
    close(li.run(li.bake(model, edit), queries).answer_logits, expected, TOLERANCE)
    differ(expected, last_logits(plain), by=10 * TOLERANCE)


def check_bake(model, plain):
    half, tokens = li.lesion("backbone", fraction=0.3), torch.tensor(QUERIES[:1])
    output = li.bake(model, half)(tokens)
    logits = getattr(output, "logits", output)[:, -1].detach()
    close(logits, li.run(model, tokens, half).answer_logits, TOLERANCE)
    differ(logits, plain.logits(QUERIES[0])[-1:])


CHECKS = {
    "run": check_run,
    **{f"`{site}`": lambda *given, site=site: check_site(*given, site) for site in SITES},
    "sweeps": check_sweep,
    "the lens": check_lens,
    "lesions": check_lesion,
    "MLP edits": check_edit,
    "`bake`": check_bake,
}
REASONS = (
    "This model has no|no site in this model|is not the residual|Unknown layer component"
    "|cannot be located|cannot be a site"
)


def refusals(model, plain):
    """What is refused with a reason. Everything else must be right."""
    refused = []
    for name, check in CHECKS.items():
        try:
            check(model, plain)
        except (ValueError, NotImplementedError) as error:
            if not re.search(REASONS, str(error)):
                raise
            refused.append(name)
    return ", ".join(refused) or "nothing"


def documented(name):
    """The family's two cells in the docs' table."""
    rows = [line.split("|")[1:-1] for line in PAGE.read_text(encoding="utf-8").splitlines()]
    [cells] = [row[1:] for row in rows if len(row) == 3 and name in row[0].strip().split(", ")]
    return [cell.strip() for cell in cells]


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_hugging_face_model(name):
    inner = tiny_model(name)
    before = weights_hash(inner), repr(inner), inner.config.to_dict()
    assert refusals(li.wrap(inner, tiny_tokenizer()), Plain(name)) == documented(name)[0]
    assert (weights_hash(inner), repr(inner), inner.config.to_dict()) == before
    assert not is_hooked(inner)


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_bridge(name):
    if documented(name)[1] == "the model":
        with pytest.raises(ValueError, match=r"Unsupported architecture|one stack of `blocks`"):
            li.run(tiny_bridge(name), WORDS[5])
    else:
        # On these bridges, TransformerLens puts "hook_embed" after a norm or a scale.
        plain = Plain(name, embeds_late=name in ("bloom", "granite"))
        assert refusals(tiny_bridge(name), plain) == documented(name)[1]
