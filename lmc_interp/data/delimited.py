"""The triples in a text table. A line is never left out, or a name changed, on a guess."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice, zip_longest
from typing import Any

import pandas as pd

from lmc_interp.data.tables import ROLES, is_like_a_title, role_positions

DELIMITERS = "\t;,|"
# A title and a header are looked for in this many rows.
TOP_ROWS = 50

Row = tuple[str, ...]


def read_delimited(text: str, columns: Sequence[str] | None, header: bool | None) -> pd.DataFrame:
    """The head, relation and tail columns, by line number."""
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
    rows = _rows_between_tabs(text) if best[0] == "\t" else _rows(text, best[0], csv.QUOTE_MINIMAL)
    if best[0] == "|" and (rule := _markdown_rule(rows)) is not None:
        del rows[rule]
        header = True if header is None else header  # A Markdown table always has one.
    table = table_of(rows, columns, header)
    if table["tail"].str.fullmatch(r'[<"_].*[\s>"]\.').all():
        raise ValueError(
            f"Line {table.index[0]} ends as in N-Triples, which are not read. Save the names as a "
            "table, without their brackets and the final dot."
        )
    return table


def _rows_between_tabs(text: str) -> dict[int, Row]:
    """Most programs write TSV without quoting, and those that quote do so by a rule."""
    literal = _rows(text, "\t", csv.QUOTE_NONE)
    if '"' not in text:
        return literal
    full = (row for row in literal.values() if len(row) >= len(ROLES))
    for column in zip_longest(*full, fillvalue=""):
        bare = {c for c in column if c and '"' not in c and not is_like_a_title(c)}
        # A spreadsheet quotes a name with a comma even here.
        needless = r'"[^"]*"' if any("," in cell for cell in bare) else r'"[^",]*"'
        if bare and any(re.fullmatch(needless, cell) for cell in set(column)):
            return literal
    try:
        return _rows(text, "\t", csv.QUOTE_MINIMAL)
    except ValueError:
        return literal


def _markdown_rule(rows: dict[int, Row]) -> int | None:
    """The line of dashes under a Markdown table's header, if this is one."""
    full = (line for line, row in rows.items() if sum(map(bool, row)) >= len(ROLES))
    line = next(full, 0) + 1
    cells = [cell for cell in rows.get(line, ()) if cell]
    is_a_rule = len(cells) >= len(ROLES) and all(re.fullmatch(r":?-+:?", cell) for cell in cells)
    return line if is_a_rule else None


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


def table_of(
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
    if faulty.any():
        line = cells.index[faulty][0]
        raise ValueError(f"Line {line} is not a head, relation and tail: {rows[line]}.")
    table = cells[positions].set_axis(ROLES, axis=1)
    for line, row in top.items():
        if line < start and _could_be_a_fact(row, table):
            raise ValueError(
                f"Line {line} looks like a fact, but the table starts on line {start}."
            )
    if titles is None and header is None:
        _refuse_a_possible_header(table, start)
    return table


def _could_be_a_fact(row: Row, table: pd.DataFrame) -> bool:
    """Of a line above the table, which would be left out as a title. Those have commas too."""
    names = [name.strip() for cell in row for name in re.split(f"[{DELIMITERS}]", cell) if name]
    if len(names) < len(ROLES):
        return len(names) > 1 and table["relation"].isin(names).any()
    is_separated_otherwise = any(re.search(r"[\t;|]|,\S", cell) for cell in row)
    return (is_separated_otherwise and len(names) == len(ROLES)) or table.isin(names).any(axis=None)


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
