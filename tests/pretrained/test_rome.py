"""ROME on GPT-2."""

import pytest

import lmc_interp as li
from lmc_interp import Fact, Site
from tests.helpers import GPT2, close

pytestmark = pytest.mark.download

TOWER = Fact("The Eiffel Tower", "{} is located in the city of", "Paris")
CORPUS = [
    "The committee met on Tuesday to discuss the budget, and the mayor left early.",
    "Big Ben stands in London, not far from the river, and the Louvre is a museum.",
]


def test_rome_on_gpt2(gpt2, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text("\n".join(CORPUS), encoding="utf-8-sig")
    edit = li.edit_rome(gpt2, TOWER, to="Rome", corpus=corpus, cache=tmp_path)
    [cached] = tmp_path.glob("*.safetensors")
    written = cached.stat().st_mtime_ns
    assert li.run(gpt2, TOWER.query, edit).names == [" Rome"]
    # The key is the subject's last token's: " Tower", after BOS, "The", " E", "iff" and "el".
    site = Site("mlp", layer=4)
    moved = (
        li.run(gpt2, TOWER.query, edit, record=site)[site]
        - li.run(gpt2, TOWER.query, record=site)[site]
    )
    assert moved[0].norm(dim=1).argmax() == 5

    probes = li.TextProbes(
        paraphrases=["To see {}, you must travel to"],
        neighbours=["The capital of France is", "The capital of Italy is"],
        two_hop=[("{} is in the capital of", "France", "Italy")],
    )
    report = li.propagation(
        gpt2, edit, probes=probes, unrelated=["One, two, three,"], only_correct=False, text_tokens=0
    )
    table = report.table.set_index("query").rename(index=lambda q: q.removeprefix("<|endoftext|>"))
    asked = "To see The Eiffel Tower, you must travel to"
    logits = li.run(gpt2, asked, edit).answer_logits[0]
    margin = logits[gpt2.to_single_token(" Rome")] - logits[gpt2.to_single_token(" Paris")]
    close(table.loc[asked, "margin_after"], margin, atol=1e-3)
    assert report.rate("paraphrase") == li.Rate(int(margin > 0), 1)
    assert report.rate("efficacy") == li.Rate(1, 1)
    assert report.rate("neighbourhood") == li.Rate(1, 2)
    assert table.loc["The Eiffel Tower is in the capital of", "expected"] == " Italy"
    assert (report.strong.total, report.unrelated_1hop.total) == (1, 1)

    with pytest.warns(UserWarning, match="1 of 1 facts did not reach"):
        failed = li.edit_rome(gpt2, TOWER, to="banana", corpus=corpus, cache=tmp_path, steps=1)
    assert cached.stat().st_mtime_ns == written
    report = li.propagation(gpt2, failed, probes=probes, only_correct=False, text_tokens=0)
    assert (report.direct.hits, report.strong.total) == (0, 0)


@pytest.mark.filterwarnings("ignore:.*did not reach direct success")
def test_a_subject_that_is_the_first_token_is_edited_as_behind_a_bos(gpt2):
    plain, fact = li.load(GPT2), Fact("Paris", "{} is the capital of", "France")
    edits = [li.edit_rome(each, fact, to="Spain", corpus=CORPUS) for each in (plain, gpt2)]
    without, with_bos = ((e.terms.keys.T @ e.terms.values).norm() for e in edits)
    assert 0 < without < 3 * with_bos
    assert li.run(plain, fact, edits[0]).names == [" Spain"]
    assert (
        li.run(plain, "My dog likes to", edits[0]).names == li.run(plain, "My dog likes to").names
    )


def test_rome_fits_every_token_of_a_new_answer(gpt2):
    edit = li.edit_rome(gpt2, TOWER, to="New Orleans", corpus=CORPUS)
    assert li.generate(gpt2, TOWER, edit, max_new_tokens=2) == [" New Orleans"]
