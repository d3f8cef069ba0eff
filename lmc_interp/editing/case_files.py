"""Reading cases: the published benchmarks' own layouts, or a table of the user's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmc_interp.data.facts import SLOT, Fact
from lmc_interp.data.records import read_records
from lmc_interp.data.tables import plain
from lmc_interp.data.words import whole_words
from lmc_interp.editing.cases import Case, Cases, TextProbes

Record = Mapping[str, Any]

# The titles of a flat case's fields: ours first, then those of EasyEdit's CounterFact and of zsRE.
_TITLES = {
    "subject": ("subject",),
    "prompt": ("prompt", "src"),
    "answer": ("answer", "ground_truth", "target_true", "answers"),
    "new_answer": ("new_answer", "target_new", "alt"),
    "paraphrase": ("paraphrase", "paraphrases", "rephrase_prompt", "rephrase"),
    "neighbour": ("neighbour", "neighbours", "neighbor", "neighbors"),
    "unrelated": ("unrelated", "loc"),
    "locality": ("locality_prompt",),
    "locality_answer": ("locality_ground_truth",),
    "two_hop": ("two_hop",),
    "two_hop_answer": ("two_hop_answer",),
    "two_hop_new_answer": ("two_hop_new_answer",),
}
_FIELD_OF = {plain(title): name for name, titles in _TITLES.items() for title in titles}
_REQUIRED = ("subject", "prompt", "answer", "new_answer")
# MQuAKE's questions, as a prompt that a model without instruction tuning answers.
_QUESTION = "Q: {}\nA:"


def read_cases(path: str | Path, *, encoding: str | None = None) -> Cases:
    """Read facts to edit, with their new tails and their probes.

    Args:
        path: CounterFact in its own layout or EasyEdit's, zsRE or MQuAKE; or a CSV or JSON Lines
            file with the columns subject, prompt, answer and new_answer.
        encoding: That of a file which is in neither UTF-8 nor UTF-16.

    Returns:
        `Cases`, whose `facts` and `tails` go to an editor, and which `propagation` takes as probes.
    """
    path, cases = Path(path).expanduser(), []
    for place, record in read_records(path, _is_header, encoding):
        name = f"case {record['case_id']}" if "case_id" in record else place
        try:
            cases.append(
                _nested(name, record) if "requested_rewrite" in record else _flat(name, record)
            )
        except KeyError as error:
            raise ValueError(f"{path}, {name}: It has no {error}.") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}, {name}: {error}") from None
    if not cases:
        raise ValueError(f"{path} has no cases.")
    return Cases(tuple(cases))


def _field_of(title: str) -> str | None:
    """Columns such as "paraphrase 2" add to one field."""
    return _FIELD_OF.get(plain(title).rstrip("0123456789"))


def _is_header(titles: list[str]) -> bool:
    return {"subject", "prompt"} <= set(map(_field_of, titles))


def _flat(name: str, record: Record) -> Case:
    fields: dict[str, list[str]] = {field: [] for field in _TITLES}
    for title, value in record.items():
        if field := _field_of(title):
            fields[field] += _texts(value)
    for field in _REQUIRED:
        if not fields[field]:
            raise ValueError(f"It has no {field}. Its fields are: {', '.join(record)}.")
        if len(fields[field]) > 1 and field != "answer":
            raise ValueError(f"It has more than one {field}: {fields[field]}.")
    fact = _fact(fields["subject"][0], fields["prompt"][0], fields["answer"])
    # EasyEdit's locality prompt is a neighbour if it has the old answer, as in CounterFact.
    is_neighbour = fields["locality_answer"] == [fact.tail]
    fields["neighbour" if is_neighbour else "unrelated"] += fields["locality"]
    question = fields["two_hop"], fields["two_hop_answer"], fields["two_hop_new_answer"]
    if any(question) and not all(question):
        raise ValueError("It needs all of two_hop, two_hop_answer and two_hop_new_answer, or none.")
    probes = TextProbes(
        paraphrases=fields["paraphrase"],
        neighbours=fields["neighbour"],
        unrelated=fields["unrelated"],
        two_hop=[question] if all(question) else [],
    )
    return Case(name, (fact,), (fields["new_answer"][0],), probes)


def _nested(name: str, record: Record) -> Case:
    """CounterFact has one rewrite, and MQuAKE a list of them."""
    given = record["requested_rewrite"]
    rewrites = [given] if isinstance(given, Mapping) else given
    facts = tuple(
        _fact(_one(r, "subject"), _one(r, "prompt"), [_one(r, "target_true")]) for r in rewrites
    )
    tails = tuple(_one(rewrite, "target_new") for rewrite in rewrites)
    if not facts:
        raise ValueError("Its requested_rewrite is empty.")
    if "questions" not in record:
        paraphrases, neighbours = (
            _texts(record.get(f"{kind}_prompts")) for kind in ("paraphrase", "neighborhood")
        )
        return Case(name, facts, tails, TextProbes(paraphrases=paraphrases, neighbours=neighbours))
    old, new = (
        [_one(record, key), *_texts(record.get(f"{key}_alias"))] for key in ("answer", "new_answer")
    )
    question = [_QUESTION.format(text) for text in _texts(record["questions"])], old, new
    return Case(name, facts, tails, TextProbes(two_hop=[question], place=_place(record, facts)))


def _place(record: Record, facts: tuple[Fact, ...]) -> str | None:
    """Which hops of an MQuAKE question are edited."""
    chain = [hop["cloze"] for hop in record.get("new_single_hops", ())]
    asked = {fact.query for fact in facts}
    edited = [str(number) for number, cloze in enumerate(chain, start=1) if cloze in asked]
    return f"hop {'+'.join(edited)} of {len(chain)}" if edited else None


def _fact(subject: str, prompt: str, answers: list[str]) -> Fact:
    if SLOT not in prompt:
        try:
            found = whole_words(prompt, subject)
        except ValueError:
            raise ValueError(
                f"The subject {subject!r} does not stand just once in {prompt!r}. Write {{}} in "
                "its place."
            ) from None
        prompt = prompt[: found.start] + SLOT + prompt[found.stop :]
    if prompt.count(SLOT) > 1:
        raise ValueError(f"The prompt {prompt!r} has more than one {{}}.")
    return Fact(subject, prompt, answers[0], aliases=answers[1:])


def _one(record: Record, key: str) -> str:
    if len(texts := _texts(record[key])) != 1:
        raise ValueError(f"Its {key} must be one text, not {record[key]!r}.")
    return texts[0]


def _texts(value: Any) -> list[str]:
    """A field's texts, without spaces around them. An empty field has none."""
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    if isinstance(value, Mapping):
        return _texts(value["str"])
    if not isinstance(value, str | None):
        raise ValueError(f"Expected text, not {value!r}.")
    return [text] if (text := (value or "").strip()) else []
