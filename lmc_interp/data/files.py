"""Reading triples from files, as people save them."""

import csv
import io
import json
from collections.abc import Sequence
from itertools import islice, zip_longest
from operator import itemgetter
from pathlib import Path
from typing import Any

import pandas as pd

from lmc_interp.data.tables import ROLES, is_like_a_title, role_positions, triple_columns

DELIMITERS = "\t;,|"
# A title and a header are looked for in this many rows.
TOP_ROWS = 50

Row = tuple[str, ...]


def read_triples(
    path: Path, columns: Sequence[str] | None, header: bool | None, encoding: str | None
) -> pd.DataFrame:
    """The head, relation and tail columns of a file."""
    content, suffix = path.read_bytes(), path.suffix.lower()
    try:
        if content.startswith(b"PAR1") or suffix == ".parquet":
            return triple_columns(pd.read_parquet(path), columns)
        if content.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf")):
            raise ValueError("This is a spreadsheet or an archive. Save or unpack it as CSV.")
        text = decoded(content, encoding)
        if suffix in (".jsonl", ".ndjson", ".json"):
            return _json_lines(text, columns)
        return _delimited(text, columns, header)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def decoded(content: bytes, encoding: str | None = None) -> str:
    """The text of a file, without its byte-order mark."""
    try:
        return content.decode(encoding or json.detect_encoding(content)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"Line {line} is not {error.encoding}. Save the file as UTF-8. For triples "
            "or cases, you can also name its encoding, such as encoding='cp1252'."
        ) from None


def _json_lines(text: str, columns: Sequence[str] | None) -> pd.DataFrame:
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode
    rows: dict[int, Row] = {}
    pickers: dict[tuple[Any, ...], Any] = {}
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if line.isspace():
            continue
        try:
            record = decode(line)
        except ValueError as error:
            raise ValueError(f"Line {number} is not one JSON value: {error}.") from None
        if isinstance(record, dict):
            if (keys := tuple(record)) not in pickers:
                if (positions := role_positions(keys, columns)) is None:
                    raise ValueError(
                        f"Line {number} has the keys {list(keys)}, of which it is not plain that "
                        "three are the head, relation and tail. Name them with columns=[...]."
                    )
                pickers[keys] = itemgetter(*(keys[position] for position in positions))
            record = pickers[keys](record)
        if not isinstance(record, list | tuple) or [*map(type, record)] != [str] * len(ROLES):
            raise ValueError(f"Line {number} is not three names: {line.strip()[:200]}")
        rows[number] = tuple(record)
    return _table(rows, None if pickers else columns, False if pickers else None)


def _delimited(text: str, columns: Sequence[str] | None, header: bool | None) -> pd.DataFrame:
    top = list(islice(filter(str.strip, io.StringIO(text, newline=None)), TOP_ROWS))
    votes = {
        delimiter: sum(
            sum(map(bool, next(csv.reader([line], delimiter=delimiter)))) >= 3 for line in top
        )
        for delimiter in DELIMITERS
    }
    best = [delimiter for delimiter in DELIMITERS if votes[delimiter] == max(votes.values())]
    if not top or not votes[best[0]]:
        raise ValueError(
            "There are no triples: no line has three names separated by tabs, commas, semicolons "
            "or bars."
        )
    if len(best) > 1 and best[0] != "\t":
        raise ValueError(f"Either of {best} could separate the names. Save the file with tabs.")
    try:
        rows = _rows(text, best[0], csv.QUOTE_MINIMAL)
    except ValueError:
        if best[0] != "\t":
            raise
        rows = _rows(text, best[0], csv.QUOTE_NONE)  # Most programs write TSV without quoting.
    return _table(rows, columns, header)


def _rows(text: str, delimiter: str, quoting: Any) -> dict[int, Row]:
    """The cells of each line that has any, by line number."""
    reader = csv.reader(
        io.StringIO(text, newline=None),
        delimiter=delimiter,
        quoting=quoting,
        skipinitialspace=True,
        strict=True,
    )
    rows, line = {}, 0
    try:
        for line, cells in enumerate(reader, start=1):
            if reader.line_num != line:
                raise ValueError(f"Line {line} opens a quote that it does not close.")
            if any(row := tuple(map(str.strip, cells))):
                rows[line] = row
    except csv.Error as error:
        raise ValueError(f"Line {line + 1} has a stray quote: {error}.") from None
    return rows


def _table(
    rows: dict[int, Row], columns: Sequence[str] | None, header: bool | None
) -> pd.DataFrame:
    """The facts among the rows, by line number."""
    top = dict(islice(rows.items(), TOP_ROWS))
    full = [line for line, row in top.items() if sum(map(bool, row)) > 1]
    if not full:
        raise ValueError("There are no triples.")
    titled = [] if header is False else [n for n in full if role_positions(top[n], columns)]
    if titled:
        start, positions = titled[0], role_positions(top[titled[0]], columns) or []
    elif columns is not None:
        raise ValueError(
            f"No header has the columns {list(columns)}. Line {full[0]}: {top[full[0]]}"
        )
    else:
        start, positions = full[0], [i for i, cell in enumerate(top[full[0]]) if cell]
        if len(positions) != len(ROLES):
            raise ValueError(
                f"Line {start} has {len(positions)} values, not a head, relation and tail: "
                f"{top[start]}. If it is a header, name those three with columns=[...]."
            )
    titles = top[start] if titled or header else None
    # A header comes again where files were joined.
    body = {line: row for line, row in rows.items() if line >= start and row != titles}
    if not body:
        raise ValueError("There are no triples.")
    by_column = zip_longest(top[start], *body.values(), fillvalue="")
    cells = pd.DataFrame({i: column[1:] for i, column in enumerate(by_column)}, index=list(body))
    is_filled = cells.ne("").to_numpy(bool)
    # An unquoted delimiter within a name spills into a column that has no title.
    untitled = [i for i in cells if i > max(positions) and not any(top[start][i : i + 1])]
    faulty = ~is_filled[:, positions].all(axis=1) | is_filled[:, untitled].any(axis=1)
    for line in cells.index[faulty][:1]:
        raise ValueError(f"Line {line} is not a head, relation and tail: {rows[line]}.")
    table = cells[positions].set_axis(ROLES, axis=1)
    for line in (line for line in full if line < start):
        if table["relation"].isin(rows[line]).any():
            raise ValueError(f"Line {line} looks like a fact, but the header is on line {start}.")
    if titles is None and header is None:
        _refuse_a_possible_header(table, start)
    return table


def _refuse_a_possible_header(table: pd.DataFrame, line: int) -> None:
    """A first row is a fact if a name of it comes again; all three, if one reads like a title."""
    head, relation, tail = first = table.iloc[0]
    rest = table[table.ne(first).any(axis=1)]
    recurs = [rest["relation"].eq(relation).any()]
    recurs += [rest["head"].eq(name).any() or rest["tail"].eq(name).any() for name in (head, tail)]
    is_plain = all(recurs) if any(map(is_like_a_title, first)) else any(recurs)
    if not is_plain or list(first) == ["0", "1", "2"]:  # What pandas calls unnamed columns.
        raise ValueError(
            f"Line {line}, {(head, relation, tail)}, could be a header or a fact. Pass "
            "header=True or header=False, or name the columns with columns=[...]."
        )
