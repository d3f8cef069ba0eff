"""The triples in a text table. A line is never left out, or a name changed, on a guess."""

import csv
import io
import re
from collections.abc import Sequence
from itertools import islice, zip_longest
from typing import Any

import pandas as pd

from lmc_interp.data.tables import ROLES, WHICH_COLUMNS, is_like_a_title, role_positions

DELIMITERS = "\t;,|"
TOP_ROWS = 50  # A title and a header are looked for in this many.
Rows = dict[int, tuple[str, ...]]  # The cells of each line that has any, by its number.


def delimited_rows(text: str) -> Rows:
    """Split by the delimiter that gives three names in the most lines."""
    top = list(islice(filter(str.strip, io.StringIO(text, newline=None)), TOP_ROWS))
    split = {d: [next(csv.reader([line], delimiter=d)) for line in top] for d in DELIMITERS}
    votes = {d: sum(sum(map(bool, row)) >= 3 for row in rows) for d, rows in split.items()}
    best = [delimiter for delimiter in DELIMITERS if votes[delimiter] == max(votes.values())]
    if not votes[best[0]]:
        raise ValueError(f"There are no triples: no line has three names split by one of {best}.")
    if len(best) > 1 and best[0] != "\t":
        raise ValueError(f"Either of {best} could separate the names. Save the file with tabs.")
    if best[0] == "|":  # The rule under a Markdown header.
        text = re.sub(r"(?m)^(?=\||.*---)[ |:-]+(?=\r?$)", "", text)
    is_literal = best[0] == "\t" and not ('"' in text and _was_quoted(text))
    return _rows(text, best[0], csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL)


def _was_quoted(tsv: str) -> bool:
    """A program that quotes does so with all names of a column, or with those that need it."""
    rows = (row for row in _rows(tsv, "\t", csv.QUOTE_NONE).values() if len(row) >= 3)
    for column in map(set, zip_longest(*rows, fillvalue="")):
        bare = {cell for cell in column if cell and '"' not in cell and not is_like_a_title(cell)}
        needless = r'"[^"]*"' if any("," in cell for cell in bare) else r'"[^",]*"'
        for cell in (cell for cell in column if cell.startswith('"')):
            if not re.fullmatch(r'"([^"]|"")*"', cell) or (bare and re.fullmatch(needless, cell)):
                return False
    return True


def _rows(text: str, delimiter: str, quoting: Any) -> Rows:
    form: dict[str, Any] = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": True}
    reader, rows, line = csv.reader(io.StringIO(text, newline=None), strict=True, **form), {}, 0
    try:
        for line, cells in enumerate(reader, start=1):
            if reader.line_num != line:
                raise ValueError(f"Line {line} opens a quote that it does not close.")
            if any(row := tuple(map(str.strip, cells))):
                rows[line] = row
    except csv.Error as error:
        raise ValueError(f"Line {line + 1} has a stray quote: {error}.") from None
    return rows


def table_of(rows: Rows, columns: Sequence[str] | None, header: bool | None) -> pd.DataFrame:
    """The facts among the rows, by line number."""
    full = [line for line, row in islice(rows.items(), TOP_ROWS) if sum(map(bool, row)) > 1]
    titled = [] if header is False else [n for n in full if role_positions(rows[n], columns)]
    if columns is not None and not titled:
        raise ValueError(f"No header has the columns {list(columns)}.")
    start = next(iter(titled or full), 0)
    first, has_header = rows.get(start, ()), bool(titled or header)
    # A header comes again where files were joined.
    body = {n: row for n, row in rows.items() if n >= start and not (has_header and row == first)}
    if not full or not body:
        raise ValueError("There are no triples.")
    filled = [position for position, cell in enumerate(first) if cell]
    positions = (role_positions(first, columns) if titled else None) or filled
    if len(positions) != len(ROLES):
        raise ValueError(f"Line {start} has {len(filled)} values, {first}. {WHICH_COLUMNS}")
    by_column = zip_longest(first, *body.values(), fillvalue="")
    cells = pd.DataFrame({i: column[1:] for i, column in enumerate(by_column)}, index=list(body))
    table = cells[positions].set_axis(ROLES, axis=1)
    # An unquoted delimiter within a name spills into a column that has no title.
    untitled = cells[[i for i in cells if i > max(positions) and i not in filled]]
    if len(faulty := cells.index[table.eq("").any(axis=1) | untitled.ne("").any(axis=1)]):
        raise ValueError(f"Line {faulty[0]} is not a head, relation and tail: {rows[faulty[0]]}.")
    if table["tail"].str.fullmatch(r'[<"_].*[\s>"]\.').all():
        raise ValueError(f"Line {start} ends as in N-Triples. Save the bare names as a table.")
    for line in range(start):
        if line in rows and _could_be_a_fact(rows[line], table):
            raise ValueError(f"Line {line} looks like a fact, above the table at line {start}.")
    if header is None and not titled and _could_be_a_header(table):
        raise ValueError(f"Line {start} could be a header or a fact. Pass header=True or False.")
    return table


def _could_be_a_fact(row: tuple[str, ...], table: pd.DataFrame) -> bool:
    """Of a line above the table, which would be left out as a title. Those have commas too."""
    names = [name.strip() for cell in row for name in re.split(f"[{DELIMITERS}]", cell) if name]
    is_triple = len(names) == len(ROLES) and any(re.search(r"[\t;|]|,\S", cell) for cell in row)
    return is_triple or (len(names) > 1 and table.isin(names).any(axis=None))


def _could_be_a_header(table: pd.DataFrame) -> bool:
    """A first row is a fact if a name of it comes again; all three, if one reads like a title."""
    head, relation, tail = first = table.iloc[0]
    rest = table[table.ne(first).any(axis=1)]
    recurs = [rest[["head", "tail"]].eq(name).any(axis=None) for name in (head, tail)]
    recurs += [rest["relation"].eq(relation).any()]
    is_fact = all(recurs) if any(map(is_like_a_title, first)) else any(recurs)
    return not is_fact or list(first) == ["0", "1", "2"]  # What pandas calls unnamed columns.
