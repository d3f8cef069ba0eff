"""Reading triples from files, as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd

from lmc_interp.data.delimited import Rows, delimited_rows, table_of
from lmc_interp.data.tables import WHICH_COLUMNS, role_positions, triple_columns

SPLIT_FILES = ("train.txt", "valid.txt", "test.txt")
_UNPACK: dict[str, Any] = {".gz": gzip.decompress, ".bz2": bz2.decompress, ".xz": lzma.decompress}


def read_triples(
    path: Path, columns: Sequence[str] | None, header: bool | None, encoding: str | None
) -> pd.DataFrame:
    """The head, relation and tail columns of a file, or of a folder's files as if they were one."""
    files = [file for name in SPLIT_FILES if (file := path / name).is_file()] or [path]
    contents, suffix = [file.read_bytes() for file in files], path.suffix.lower()
    try:
        if suffix in _UNPACK:
            contents, suffix = [_UNPACK[suffix](contents[0])], Path(path.stem).suffix.lower()
        if contents[0].startswith(b"PAR1") or suffix == ".parquet":
            return triple_columns(pd.read_parquet(io.BytesIO(contents[0])), columns)
        if contents[0].startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf")):
            raise ValueError("This is a spreadsheet or an archive. Save or unpack it as CSV.")
        text = "\n".join(decoded(content, encoding).rstrip("\r\n") for content in contents)
        if suffix in (".jsonl", ".ndjson", ".json"):
            return _json_lines(text, columns)
        return table_of(delimited_rows(text), columns, header)
    except (ValueError, OSError, EOFError, csv.Error, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"{' + '.join(map(str, files))}: {error}") from None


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
    positions_of = cache(partial(role_positions, columns=columns))
    has_keys = text.lstrip().startswith("{")  # Lists may start with a header instead.
    rows: Rows = {}
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if line.isspace():
            continue
        try:
            names = record = decode(line)
        except ValueError as error:
            raise ValueError(f"Line {number} is not one JSON value: {error}.") from None
        if not isinstance(record, dict if has_keys else list):
            raise ValueError(f"Line {number}: the lines must be all objects, or all lists.")
        if isinstance(record, dict):
            names = [[*record.values()][i] for i in positions_of(tuple(record)) or ()]
        if [*map(type, names)] != [str] * 3:
            hint = WHICH_COLUMNS if has_keys and not names else ""
            raise ValueError(f"Line {number} is not three names: {line.strip()[:200]} {hint}")
        rows[number] = tuple(names)
    return table_of(rows, None, False) if has_keys else table_of(rows, columns, None)
