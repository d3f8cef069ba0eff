import json

import pytest

import lmc_interp as li
from lmc_interp import Fact
from tests.families import tiny_language_model

OSAKA = Fact("Osaka", "{} is in", "Japan")
HEADER, ROW = "subject,prompt,answer,new_answer", "Osaka,Osaka is in,Japan,Peru"


def rewrite(subject, prompt, old, new):
    return {
        "subject": subject,
        "prompt": prompt,
        "target_true": {"str": old, "id": "Q1"},
        "target_new": {"str": new},
    }


@pytest.fixture
def read(tmp_path):
    def read(content, name="cases.json", encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / name).write_text(text, encoding=encoding, newline="")
        return li.read_cases(tmp_path / name)

    return read


def test_counterfact_reads_alike_in_both_layouts(read):
    own = {
        "case_id": 7,
        "requested_rewrite": rewrite("Osaka", "{} is in", "Japan", "Peru"),
        "paraphrase_prompts": ["Osaka lies in"],
        "neighborhood_prompts": ["Kyoto is in"],
    }
    flat = {
        "case_id": 7,
        "subject": "Osaka",
        "prompt": "Osaka is in",
        "ground_truth": "Japan",
        "target_new": "Peru",
        "rephrase_prompt": "Osaka lies in",
        "locality_prompt": "Kyoto is in",
        "locality_ground_truth": "Japan",
    }
    probes = li.TextProbes(paraphrases=["Osaka lies in"], neighbours=["Kyoto is in"])
    for record in (own, flat):
        [case] = cases = read([record])
        assert (cases.facts, cases.tails, case.name) == ([OSAKA], ["Peru"], "case 7")
        assert (case.probes.paraphrases, case.probes.neighbours) == (
            probes.paraphrases,
            probes.neighbours,
        )


def test_zsres_other_question_is_unrelated(read):
    record = {
        "subject": "Osaka",
        "src": "Where is Osaka?",
        "rephrase": "Osaka is where?",
        "pred": "China",
    }
    [case] = read(
        [record | {"answers": ["Japan", "Nippon"], "alt": "Peru", "loc": "Who?", "loc_ans": "I"}]
    )
    assert case.facts == (Fact("Osaka", "Where is {}?", "Japan", aliases=["Nippon"]),)
    assert (case.tails, case.probes.unrelated, case.probes.neighbours) == (("Peru",), ["Who?"], [])


@pytest.mark.filterwarnings("ignore:.*did not reach direct success")
def test_mquake_is_scored_by_the_place_of_its_edits(read):
    def case(number, rewrites, chain):
        return {
            "case_id": number,
            "requested_rewrite": rewrites,
            "questions": ["w7 w8", "w8 w7"],
            "answer": "w20",
            "answer_alias": ["w21"],
            "new_answer": "w22",
            "new_answer_alias": [],
            "new_single_hops": [{"cloze": cloze} for cloze in chain],
        }

    first, second = rewrite("w10", "w5 {}", "w11", "w12"), rewrite("w12", "w6 {}", "w13", "w22")
    cases = read(
        [case(1, [first, second], ["w5 w10", "w6 w12"]), case(2, [second], ["w5 w9", "w6 w12"])]
    )
    assert cases.tails == ["w12", "w22"]
    assert cases[0].probes.two_hop == [(["Q: w7 w8\nA:", "Q: w8 w7\nA:"], ["w20", "w21"], ["w22"])]
    model = tiny_language_model()
    edit = li.edit_jointly(model, cases.facts, cases.tails, corpus=["w5 w6 w7"])
    report = li.propagation(model, edit, probes=cases, text_tokens=0)
    assert {split: report.rate("multi-hop", split).total for split in report.splits} == {
        "hop 1+2 of 2": 1,
        "hop 2 of 2": 1,
    }
    with pytest.raises(ValueError, match="case 1 needs its 2 facts edited together"):
        li.propagation(model, li.edit_row(model, cases.facts, cases.tails), probes=cases)
    with pytest.raises(ValueError, match="does not change 'w5 w10 w11', which case 1 tests"):
        li.propagation(model, edit.without(cases.facts[0]), probes=cases)


@pytest.mark.parametrize(
    ("content", "name", "encoding"),
    [
        (f"{HEADER}\n{ROW}\n", "a.csv", "utf-8"),
        (f"{HEADER}\r\n{ROW}\r\n,,,\r\n".replace(",", ";"), "a.csv", "utf-8-sig"),
        (f"My edits\n\n{HEADER}\n{ROW}".replace(",", "\t"), "a.txt", "utf-16"),
        (
            'New Answer, Answer, Subject, Prompt, notes\nPeru, Japan, Osaka, "{} is in", x',
            "a.csv",
            "utf-8",
        ),
        (
            '{"subject": "Osaka", "prompt": "{} is in", "answer": "Japan", "alt": "Peru"}\n\n',
            "a.jsonl",
            "utf-8",
        ),
    ],
)
def test_a_table_reads_as_people_save_it(read, content, name, encoding):
    cases = read(content, name, encoding)
    assert (cases.facts, cases.tails) == ([OSAKA], ["Peru"])


def test_names_stay_text_and_probes_may_take_several_columns(read):
    [case] = read(f"{HEADER},paraphrase 1,paraphrase 2\nNA,{{}} is,007,1.50,a {{}},b {{}}", "a.csv")
    assert (case.facts, case.tails) == ((Fact("NA", "{} is", "007"),), ("1.50",))
    assert case.probes.paraphrases == ["a {}", "b {}"]
    [case] = read(
        '{"subject": "It", "prompt": "{} is", "answer": 1984, "new_answer": 1.50}', "a.jsonl"
    )
    assert (case.facts[0].tail, case.tails) == ("1984", ("1.50",))


def test_of_two_cases_about_one_fact_the_later_holds_with_a_warning(read):
    cases = read(f"{HEADER}\n{ROW}\n{ROW}\nOsaka,{{}} is in,Japan,Chile", "a.csv")
    assert cases[:2].tails == ["Peru"]
    with pytest.warns(UserWarning, match="line 3 by line 4"):
        assert (cases.facts, cases.tails) == ([OSAKA], ["Chile"])


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (
            f"{HEADER}\n{ROW}\nKyoto,Osaka is in,Japan,Peru",
            "a.csv",
            "line 3: The subject 'Kyoto' does not",
        ),
        (f"{HEADER}\nOsaka,{{}} is in,Japan,", "a.csv", "line 2: It has no new_answer"),
        (f"{HEADER}\nOsaka,Well, {{}} is in,Japan,Peru", "a.csv", "Line 2 has more cells"),
        (f"{HEADER},two_hop\n{ROW},Why", "a.csv", "line 2: It needs all of two_hop"),
        (ROW, "a.csv", "No row names the columns"),
        (HEADER, "a.csv", "has no cases"),
        (
            [{"case_id": 3, "requested_rewrite": {"prompt": "{} is"}}],
            "a.json",
            "case 3: It has no 'subject'",
        ),
        ([["Osaka"]], "a.json", "Record 1 is not an object"),
        ('{"subject": "a"}\n{"subject": ', "a.jsonl", "line 2"),
    ],
)
def test_a_bad_case_is_named(read, content, name, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)
