"""Reading triples from files, as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import pandas as pd

from lmc_interp.data.delimited import Row, read_delimited, table_of
from lmc_interp.data.tables import ROLES, role_positions, triple_columns

SPLIT_FILES = ("train.txt", "valid.txt", "test.txt")
_DECOMPRESS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}


def read_triples(
    path: Path, columns: Sequence[str] | None, header: bool | None, encoding: str | None
) -> pd.DataFrame:
    """The head, relation and tail columns of a file."""
    try:
        content, suffix = _unpacked(path)
        if content.startswith(b"PAR1") or suffix == ".parquet":
            return triple_columns(pd.read_parquet(io.BytesIO(content)), columns)
        if content.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf")):
            raise ValueError("This is a spreadsheet or an archive. Save or unpack it as CSV.")
        text = decoded(content, encoding)
        if suffix in (".jsonl", ".ndjson", ".json"):
            return _json_lines(text, columns)
        return read_delimited(text, columns, header)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def read_split_files(
    folder: Path, columns: Sequence[str] | None, header: bool | None, encoding: str | None
) -> pd.DataFrame:
    """The facts of a link-prediction benchmark's folder, whose splits are not of compositions."""
    files = [file for name in SPLIT_FILES if (file := folder / name).is_file()]
    try:
        texts = (decoded(file.read_bytes(), encoding).rstrip("\r\n") for file in files)
        return read_delimited("\n".join(texts), columns, header)
    except (ValueError, csv.Error) as error:
        names = ", ".join(file.name for file in files)
        raise ValueError(f"{folder}, with {names} read as one file: {error}") from None


def _unpacked(path: Path) -> tuple[bytes, str]:
    """A file's content and suffix, both without any compression."""
    content, suffix = path.read_bytes(), path.suffix.lower()
    if suffix not in _DECOMPRESS:
        return content, suffix
    try:
        return _DECOMPRESS[suffix](content), Path(path.stem).suffix.lower()
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"This is no whole {suffix} file: {error}") from None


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
    return table_of(rows, None if pickers else columns, False if pickers else None)
