from dataclasses import dataclass

import pytest
import torch

import lmc_interp as li
from lmc_interp import ALL, Site
from lmc_interp.architectures.layers import MLP
from lmc_interp.engine.action import Action
from lmc_interp.engine.resolve import places_of
from tests.helpers import close, differ, last_logits
from tests.own_parts import Steer

QUERIES = ["e0 r3 r7", "e0 r3 r1", "e0 r3 r7", "e0 r3"]
DIRECTIONS = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True, eq=False)
class ScaleByPosition(li.Rewrite):
    same_for_all_queries = True

    def rewrite(self, values, query, pos):
        return values.mul_(2 + pos[:, None])


def test_queries_with_one_prefix_are_each_changed_in_their_own_way(lmc):
    steer = Steer(Site("resid", pos=1), DIRECTIONS)
    over = {"layer": ALL, "strength": [0.5, 2]}
    grid = li.sweep(lmc, QUERIES, steer, over=over, metric=li.logit_diff(3, 5))
    for layer in (0, 7):
        for row, query in enumerate(QUERIES):

            def by_hand(x, hook, row=row):
                x[:, 1] += 2 * x[:, 1].norm() * DIRECTIONS[row]

            with lmc.hooks([(f"blocks.{layer}.hook_resid_post", by_hand)]):
                [logits] = last_logits(lmc, query)
            close(grid.sel(layer=layer, strength=2)[row].item(), logits[3] - logits[5], atol=1e-6)
    differ(grid.values[0, 0, 0], grid.values[0, 0, 2])


def test_an_action_that_promises_nothing_shares_nothing(lmc):
    class AddOwnNumber(Action):
        def change(self, old, targets, firing):
            return old + DIRECTIONS[targets.query]

    class Numbering(li.Intervention):
        def actions(self, view):
            return [AddOwnNumber(p) for p in places_of(view.description, Site("mlp", layer=1))]

    with li.applied(lmc, Numbering()):
        expected = last_logits(lmc, QUERIES)
    close(li.run(lmc, QUERIES, Numbering()).answer_logits, expected)
    differ(expected[0], expected[2])


def test_it_keeps_the_shortcuts_of_a_patch(lmc, monkeypatch):
    counts, forward = [], MLP.forward
    monkeypatch.setattr(MLP, "forward", lambda m, x: counts.append(x.shape[1]) or forward(m, x))
    site, work = Site("resid", pos=1), []
    for change in (ScaleByPosition(site), li.ablate(site)):
        counts.clear()
        li.sweep(lmc, QUERIES, change, over={"layer": [3, 8]}, metric=li.prediction())
        work.append(counts.copy())
    assert work[0] == work[1]
    assert work[0][0] == 4  # e0, r3, and the two second relations.
    doubled = li.intervene(Site("resid", layer=3, pos=1), lambda x: 3 * x)
    close(
        *(
            li.run(lmc, QUERIES, c).answer_logits
            for c in (ScaleByPosition(site).at(layer=3), doubled)
        )
    )


def test_a_wrong_shape_names_the_class(lmc):
    class Summing(li.Rewrite):
        def rewrite(self, values, query, pos):
            return values.sum(dim=0)

    with pytest.raises(
        ValueError, match=r"Summing.rewrite must return a tensor of shape \[3, 16\]"
    ):
        li.run(lmc, QUERIES[0], Summing("embed"))
