import csv
import json
from unicodedata import normalize

import datasets
import pandas as pd
import pytest

from lmc_interp import Fact, KnowledgeGraph

TRIPLES = [
    ("New York", "located in", "NA"),
    ("007", "located in", "São Tomé"),
    ("null", "likes", "<b>x</b>"),
    ("null", "likes", "007"),
    ("Paris, Texas", "likes", "New York"),
]
GRAPH = KnowledgeGraph.from_triples(TRIPLES)
FRAME = pd.DataFrame(TRIPLES, columns=["head", "relation", "tail"])
TSV = FRAME.to_csv(sep="\t", index=False, header=False)
CSV = FRAME.to_csv(index=False)


def read(tmp_path, text, name="facts.csv", saved_as="utf-8", **options):
    (tmp_path / name).write_bytes(text.encode(saved_as))
    return KnowledgeGraph.from_file(tmp_path / name, **options)


def test_names_stay_text():
    assert set(GRAPH.facts) == {Fact(*triple) for triple in TRIPLES}
    for query in (("New York", "located in"), "New York located in"):
        assert GRAPH.vocab.decode(GRAPH.queries(query).answers) == ["NA"]


@pytest.mark.parametrize(
    "text",
    [
        TSV,
        CSV,
        FRAME.to_csv(index=False, header=False),
        FRAME.to_csv(),
        FRAME.to_csv(sep=";", index=False),
        FRAME[::-1].to_csv(sep="|", index=False),
        FRAME[["tail", "head", "relation"]].rename(columns=str.upper).to_csv(index=False),
        FRAME.assign(weight=1.5).to_csv(
            index=False, header=["Subject", "Predicate", "Object", "w"]
        ),
        CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.replace("\n", ",,\n,,,,\n\n"),
        "\ufeff" + CSV,
        "My facts\n\n" + TSV,
        "Facts, places and names, all of them\nExported today,,\n" + CSV,
        "sep=;\n" + FRAME.to_csv(sep=";", index=False),
        CSV + CSV,
        normalize("NFD", CSV).replace("New York", "New\xa0York", 1),
        TSV.replace("\t", " \t "),
        TSV.replace("Paris, Texas", '"Paris, Texas"'),
        FRAME.to_csv(sep="\t", index=False, quoting=csv.QUOTE_ALL),
        "head\trelation\ttail\n" + FRAME.to_csv(sep="\t", index=False, header=False, quoting=1),
        "| Head | Relation | Tail |\n|---|:-:|--|\n"
        + "".join(f"| {' | '.join(t)} |\n" for t in TRIPLES),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    assert read(tmp_path, text) == GRAPH


def test_other_formats(tmp_path):
    FRAME.to_parquet(tmp_path / "facts.parquet")
    assert KnowledgeGraph.from_file(tmp_path / "facts.parquet") == GRAPH
    assert read(tmp_path, FRAME.to_json(orient="records", lines=True), "a.jsonl") == GRAPH
    assert read(tmp_path, "\n".join(map(json.dumps, TRIPLES)), "a.jsonl") == GRAPH
    assert read(tmp_path, TSV, saved_as="utf-16") == GRAPH
    assert read(tmp_path, TSV, saved_as="cp1252", encoding="cp1252") == GRAPH
    assert KnowledgeGraph.from_dataframe(FRAME) == GRAPH
    labelled = datasets.Dataset.from_pandas(FRAME).class_encode_column("relation")
    assert KnowledgeGraph.from_dataset(labelled) == GRAPH


def test_an_unusual_header_is_never_a_fact(tmp_path):
    text = "Kopf\tBeziehung\tZiel\n" + TSV
    with pytest.raises(ValueError, match=r"Line 1 could be a header or a fact"):
        read(tmp_path, text)
    assert read(tmp_path, text, header=True) == GRAPH
    assert read(tmp_path, text, columns=["kopf", "beziehung", "ziel"]) == GRAPH
    assert len(read(tmp_path, text, header=False).facts) == 6


def test_quotes_in_an_unquoted_tsv_stay(tmp_path):
    graph = read(tmp_path, TSV + '"Weird Al" Y\tlikes\tNA\n')
    assert Fact('"Weird Al" Y', "likes", "NA") in graph.facts
    graph = read(tmp_path, TSV + 'NA\tlikes\t"Heroes"\nNA\tlikes\tHeroes\n')
    assert {'"Heroes"', "Heroes"} <= {fact.tail for fact in graph.facts}


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz"])
def test_a_compressed_file_is_read(tmp_path, suffix):
    FRAME.to_csv(table := tmp_path / f"facts.csv{suffix}", index=False)
    FRAME.to_json(lines := tmp_path / f"facts.jsonl{suffix}", orient="records", lines=True)
    assert KnowledgeGraph.from_file(table) == KnowledgeGraph.from_file(lines) == GRAPH
    table.write_bytes(table.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"facts\.csv"):
        KnowledgeGraph.from_file(table)


def test_a_folder_of_train_valid_and_test_gives_all_their_facts(tmp_path):
    lines = TSV.splitlines()
    for name, part in (("train", lines[:3]), ("valid", lines[3:4]), ("test", lines[4:])):
        (tmp_path / f"{name}.txt").write_text("\n".join(part), encoding="utf-8")
    assert KnowledgeGraph.from_file(tmp_path) == GRAPH


def test_dashes_further_down_make_no_markdown_table(tmp_path):
    assert len(read(tmp_path, "a|r|b\nb|r|a\n-|-|-\n").facts) == 3


def test_numbers_may_name_both_entities_and_relations(tmp_path):
    graph = read(tmp_path, "0,0,1\n1,0,2\n1,1,0\n")
    assert graph.vocab.decode(graph.queries(["0 0", "0 0 1"]).answers) == ["1", "0"]
    assert graph.rows_of(graph.facts).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CSV + "a,likes\n", {}, "Line 7 is not a head, relation and tail"),
        (CSV + "a,,b\n", {}, "Line 7 is not"),
        (CSV + "Paris, France,likes,b\n", {}, "Line 7 is not"),
        (CSV + '"a,likes,b\nc,likes,d\n', {}, "Line 7 has a stray quote"),
        (TSV.replace("\n", "\t1\n"), {}, "Line 1 has 4 values"),
        ("a,likes,b\n" + CSV, {}, "Line 1 looks like a fact"),
        ("a;r;b\nc;r;d\n" + CSV, {}, "Line 1 looks like a fact"),
        ("Facts\na,r,b\n" + TSV, {}, "Line 2 looks like a fact"),
        ('<a>\t<r>\t<b> .\n<b>\t<r>\t"c"@en .\n', {}, "Line 1 ends as in N-Triples"),
        ("a| |b\n", {}, "Line 1 has 2 values"),
        ("entity,link,value\ncat,isa,entity\n", {}, "could be a header"),
        ("item,type,value\ncat,type,animal\n", {}, "could be a header"),
        ("x,y,z\na,r,b\nx,y,z\nc,r,d\n", {}, "could be a header"),
        ("0,1,2\n0,1,5\n2,1,0\n", {}, "could be a header"),
        ("a likes b\n", {}, "no line has three names"),
        ("head,relation,tail\n", {}, "no triples"),
        ("", {}, "no triples"),
        (TSV, {"saved_as": "cp1252"}, "Line 2 is not utf-8"),
        (CSV, {"columns": ["a", "b", "c"]}, "No header has the columns"),
        (CSV, {"fi": 3}, "Unknown graph setting 'fi'"),
        (f"{TRIPLES[0][0]},x\n{CSV}", {}, "Line 1 looks like a fact"),
        ('["t", "r", "h"]\n{"h": "c", "r": "r", "t": "d"}', {"name": "a.jsonl"}, "Line 2: the"),
        ('{"h": "c", "r": "r", "t": "d"}\n["t", "r", "h"]', {"name": "a.jsonl"}, "Line 2: the"),
        ('{"x": "c", "y": "r", "z": "d"}', {"name": "a.jsonl"}, "Line 1 .* with columns="),
        ('["a", "r", "b"]\n["a", "r"', {"name": "a.jsonl"}, "Line 2 is not one JSON value"),
        (
            '{"head": "a", "relation": "r", "tail": null}',
            {"name": "a.jsonl"},
            "Line 1 is not three",
        ),
    ],
)
def test_an_ambiguous_or_broken_file_names_the_line_and_cause(tmp_path, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text, **options)


def test_tables_that_cannot_be_read_say_why():
    with pytest.raises(ValueError, match=r"Row 0 has no tail.*keep_default_na"):
        KnowledgeGraph.from_dataframe(FRAME.replace({"NA": None}))
    with pytest.raises(ValueError, match="columns=\\["):
        KnowledgeGraph.from_dataframe(FRAME.set_axis(["a", "b", "c"], axis=1))
    with pytest.raises(ValueError, match="Triple 1 is"):
        KnowledgeGraph.from_triples([TRIPLES[0], ("a", "b")])
    twofold = KnowledgeGraph.from_triples([("a", "b c", "a b"), ("a b", "c", "a")])
    with pytest.raises(ValueError, match="as a tuple"):
        twofold.queries("a b c")


def write_wang(folder, kg):
    exported = kg.to_datasets()

    def examples(split, rows=None, **more):
        for row in exported[split] if rows is None else exported[split].select(rows):
            query = "".join(f"<{n[0]}_{n[1:]}>" for n in (row["head"], *row["relations"]))
            yield {
                "input_text": query,
                "target_text": f"{query}<e_{row['answer'][1:]}></a>",
                **more,
            }

    files = {
        "vocab": [f"<{n[0]}_{n[1:]}>" for n in kg.vocab.names[:-2]] + ["<mask>", "</a>"],
        "train": [*examples("atomic"), *examples("train")],
        "test": [
            *examples("atomic", kg.is_ood.nonzero()[:, 0].tolist(), type="ood_atomic"),
            *examples("atomic", (~kg.is_ood).nonzero()[:5, 0].tolist(), type="id_atomic"),
            *examples("train", range(5), type="train_inferred"),
            *examples("id", type="test_inferred_iid"),
            *examples("ood", type="test_inferred_ood"),
        ],
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return files


def test_a_wang_folder_keeps_its_splits(tmp_path, kg):
    files = write_wang(tmp_path, kg)
    loaded = KnowledgeGraph.from_file(tmp_path)
    assert loaded.triples.equal(kg.triples)
    assert loaded.is_ood.equal(kg.is_ood)
    assert all(loaded.chains[name].equal(tokens) for name, tokens in kg.chains.items())
    assert loaded.facts[0].head == "e_0"

    wrong = (kg.split("ood").answers[-1] + 1) % 24
    files["test"][-1]["target_text"] = files["test"][-1]["input_text"] + f"<e_{wrong}></a>"
    (tmp_path / "test.json").write_text(json.dumps(files["test"]))
    with pytest.raises(ValueError, match=f"example {len(files['test'])} does not follow"):
        KnowledgeGraph.from_file(tmp_path)
    (tmp_path / "vocab.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no vocab\.json"):
        KnowledgeGraph.from_file(tmp_path)
