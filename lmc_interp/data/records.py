"""Files of records with named fields: a JSON list, JSON Lines, or a table with a header."""

import csv
import io
import json
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from lmc_interp.data.delimited import DELIMITERS, TOP_ROWS
from lmc_interp.data.files import decoded

# Each with the words by which an error names it. Numbers stay the text that they were.
Records = Iterator[tuple[str, dict[str, Any]]]

_JSON = json.JSONDecoder(parse_int=str, parse_float=str)


def read_records(
    path: Path, is_header: Callable[[list[str]], bool], encoding: str | None
) -> Records:
    """A file's records. In a table they follow the first row that `is_header`."""
    try:
        text = unicodedata.normalize("NFC", decoded(path.read_bytes(), encoding))
        if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
            yield from _json_records(text)
        else:
            yield from _table_records(text, is_header)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _json_records(text: str) -> Records:
    """One list of objects, or objects one after the other."""
    values, start = [], json.decoder.WHITESPACE.match(text).end()  # type: ignore[attr-defined]
    while start < len(text):
        value, end = _JSON.raw_decode(text, start)
        values += value if isinstance(value, list) else [value]
        start = json.decoder.WHITESPACE.match(text, end).end()  # type: ignore[attr-defined]
    for number, value in enumerate(values, start=1):
        if not isinstance(value, dict):
            raise ValueError(f"Record {number} is not an object with named fields: {value!r:.80}")
        yield f"record {number}", value


def _table_records(text: str, is_header: Callable[[list[str]], bool]) -> Records:
    for delimiter in DELIMITERS:
        rows = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        if titles := next(filter(is_header, islice(rows, TOP_ROWS)), None):
            break
    else:
        raise ValueError("No row names the columns. See `read_cases` for those that are needed.")
    for row in rows:
        cells = [cell.replace("\xa0", " ").strip() for cell in row]
        if any(cells[len(titles) :]):
            raise ValueError(
                f"Line {rows.line_num} has more cells than the header. Put quotes around a text "
                f"that holds {delimiter!r}."
            )
        if any(cells) and not is_header(cells):
            record: dict[str, Any] = {}
            for title, cell in zip(titles, cells, strict=False):
                record[title] = [record[title], cell] if title in record else cell
            yield f"line {rows.line_num}", record
