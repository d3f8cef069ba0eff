import pytest
import torch

import lmc_interp as li
from lmc_interp.studies import chain_map, chains
from tests.landmarks import CHAINS, TEXTS, TOKENIZER, WITH_A_SHORTCUT, landmark_model

BRIDGES, ENDS = (
    sorted({fact.tail for fact in hop})
    for hop in zip(*((c.first, c.second) for c in CHAINS), strict=True)
)
CAPITALS = {chain.second.head: chain.second.tail for chain in CHAINS}


def plain_answer(inner, fact, choices):
    logits = inner(torch.tensor([TOKENIZER.encode(fact.query)])).logits[0, -1]
    return max(choices, key=lambda choice: logits[TOKENIZER.encode(f" {choice}")[0]])


@pytest.mark.thorough
def test_the_map_equals_plain_passes_of_baked_models(monkeypatch):
    model, made = li.wrap(landmark_model(), TOKENIZER), []

    def remembered(model, facts, tails, **options):
        edit = li.edit_jointly(model, facts, tails, **options)
        made.append((dict(zip(facts, tails, strict=True)), options, li.bake(model, edit).model))
        return edit

    monkeypatch.setattr(chains, "edit_jointly", remembered)
    found = chain_map(model, CHAINS, [0], corpus=TEXTS)
    cells = found.groupby(["hop", "position"], sort=False)
    for ((hop, position), cell), (tails, options, baked) in zip(cells, made, strict=True):
        assert (options["key_at"].pos == -1) == (position == "last")
        fact_in = {chain: chain.first if hop == 1 else chain.second for chain in CHAINS}
        choices, outcomes = BRIDGES if hop == 1 else ENDS, {name: [] for name in cell["measure"]}
        for chain, fact in fact_in.items():
            if fact in tails:
                implied = CAPITALS[tails[fact]] if hop == 1 else tails[fact]
                name = "follows, with a shortcut" if chain in WITH_A_SHORTCUT else "follows"
                outcomes[name].append(plain_answer(baked, chain.as_fact, ENDS) == implied)
        outcomes["direct"] = [plain_answer(baked, f, choices) == to for f, to in tails.items()]
        scored = set(fact_in.values()) - {*tails, *options["preserve"]}
        outcomes["collateral"] = [plain_answer(baked, f, choices) != f.tail for f in scored]
        assert cell[["hits", "total"]].to_numpy().tolist() == [
            [sum(each), len(each)] for each in outcomes.values()
        ]
    assert (found["total"] > 0).all()
    assert found.query("measure == 'direct'")["hits"].sum() > 0


def test_what_cannot_be_mapped_is_refused(lmc):
    model = li.wrap(landmark_model(), TOKENIZER)
    with pytest.raises(ValueError, match="knows 3 of the 3 chains"):
        chain_map(model, CHAINS[:3], [0])
    with pytest.raises(TypeError, match="list of `Chain`"):
        chain_map(model, [CHAINS[0].first], [0])
    first = lmc.kg.facts[0]
    second = next(fact for fact in lmc.kg.facts if fact.head == first.tail)
    with pytest.raises(ValueError, match="for language models"):
        chain_map(lmc, [li.Chain(first, second)], [0])
