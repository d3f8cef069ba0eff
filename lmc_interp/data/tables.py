"""From a table of names to token ids."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from lmc_interp.data.chains import Triples
from lmc_interp.data.vocabulary import Vocabulary

ROLES = ("head", "relation", "tail")
WHICH_COLUMNS = "Name the head, relation and tail, in that order, with columns=[...]."
_TITLES = {
    "head": "head h subject subj sub s source src from entity1 node1",
    "relation": "relation r rel predicate pred p property relationship edge",
    "tail": "tail t object obj o target dst destination to entity2 node2",
}
_VAGUE_TITLES = ("entity", "node", "item", "name", "value", "link", "attribute", "type", "id")
_ROLE_OF = {title: role for role, titles in _TITLES.items() for title in titles.split()}


def plain(title: object) -> str:
    """A column's title without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", str(title).casefold())


def is_like_a_title(name: str) -> bool:
    """Whether a name is a word that columns of triples are often headed with."""
    word = plain(name).rstrip("0123456789")
    return len(word) > 1 and (word in _ROLE_OF or word in _VAGUE_TITLES)


def role_positions(titles: Sequence[object], columns: Sequence[str] | None) -> list[int] | None:
    """Where the head, relation and tail stand among these titles, if they make that plain."""
    given = [plain(title) for title in titles]
    if columns is not None:
        if isinstance(columns, str) or len(set(columns)) != len(ROLES):
            raise ValueError(f"`columns` names the head, relation and tail, not {columns!r}.")
        found, wanted = given, [plain(name) for name in columns]
    else:
        # "Head entity" and "relation_name" mean what their first word does.
        bare = [re.sub(r"(?<=....)(entity|name|label|type|id)$", "", title) for title in given]
        found, wanted = [_ROLE_OF.get(title, "") for title in bare], list(ROLES)
    is_plain = all(found.count(name) == 1 for name in wanted)
    return [found.index(name) for name in wanted] if is_plain else None


def triple_columns(table: pd.DataFrame, columns: Sequence[str] | None) -> pd.DataFrame:
    """The head, relation and tail columns, under those names."""
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"Expected a DataFrame, not {type(table).__name__}.")
    if table.empty:
        raise ValueError("There are no triples.")
    titles = list(table.columns)
    positions = [0, 1, 2] if columns is None and titles == [0, 1, 2] else None
    positions = positions or role_positions(titles, columns)
    if positions is None:
        raise ValueError(f"The columns are {titles}. {WHICH_COLUMNS}")
    return table.iloc[:, positions].set_axis(ROLES, axis=1)


def numbered(table: pd.DataFrame) -> tuple[Vocabulary, Triples]:
    """The names in alphabetical order, and the distinct triples of their ids, sorted."""
    heads, relations, tails = (_names(table[role]) for role in ROLES)
    entity_ids, entities = pd.concat([heads, tails]).factorize(sort=True)
    relation_ids, relation_names = relations.factorize(sort=True)
    head_ids, tail_ids = np.split(entity_ids, 2)
    ids = pd.DataFrame(np.column_stack([head_ids, relation_ids + len(entities), tail_ids]))
    triples = ids.drop_duplicates().sort_values([0, 1, 2]).to_numpy(np.int64, copy=True)
    return Vocabulary(entities.tolist(), relation_names.tolist()), np.ascontiguousarray(triples)


def _names(column: pd.Series) -> pd.Series:
    if pd.api.types.is_float_dtype(column):  # A column of ids that once had a gap.
        column = column.convert_dtypes()
    # Names that look the same are the same, whichever program typed their accents and spaces.
    codes, distinct = column.astype("string").fillna("").factorize()
    names = pd.Series(distinct.str.normalize("NFC").str.replace("\xa0", " ").str.strip()[codes])
    if (is_empty := names.eq("").to_numpy(bool)).any():
        row = column.index[is_empty][0]
        raise ValueError(
            f"Row {row} has no {column.name}. If pandas read a name such as NA as missing, read "
            "the table with keep_default_na=False."
        )
    return names
