"""A graph from tables and files, and back to datasets."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor
lazy import datasets

from lmc_interp.data.chains import Splitting, as_tokens, split_facts
from lmc_interp.data.facts import Fact
from lmc_interp.data.files import SPLIT_FILES, read_triples
from lmc_interp.data.queries import Queries
from lmc_interp.data.tables import ROLES, numbered, triple_columns
from lmc_interp.data.vocabulary import Vocabulary
from lmc_interp.data.wang import read_wang


class Tabular(ABC):
    """The part of `KnowledgeGraph` that reads and exports tables."""

    vocab: Vocabulary
    triples: Int[Tensor, "fact 3"]
    splits: tuple[str, ...]

    @abstractmethod
    def __init__(
        self, vocab: Vocabulary, triples: Tensor, is_ood: Tensor, chains: Mapping[str, Tensor]
    ) -> None: ...

    @abstractmethod
    def split(self, name: str) -> Queries: ...

    @classmethod
    def from_file(
        cls,
        path: str | Path,
        *,
        columns: Sequence[str] | None = None,
        header: bool | None = None,
        encoding: str | None = None,
        **splitting: Any,
    ) -> Self:
        """Read triples from TSV, CSV, JSON Lines or Parquet, which may be compressed.

        Args:
            path: The file; a folder with train.txt, valid.txt and test.txt; or one of Wang et
                al.'s, which brings its own splits.
            columns: The names of the head, relation and tail columns, if they are unusual.
            header: Whether a text table has one. By default the file must make that plain.
            encoding: That of a text file which is in neither UTF-8 nor UTF-16.
            splitting: As for `from_dataframe`.
        """
        path = Path(path).expanduser()
        if not path.is_dir() or (path / SPLIT_FILES[0]).is_file():
            table = read_triples(path, columns, header, encoding)
            return cls.from_dataframe(table, columns=ROLES, **splitting)
        if Splitting.of(splitting) != Splitting():
            raise ValueError(f"{path} has its own splits, so cannot be split by {splitting}.")
        return cls(*read_wang(path))

    @classmethod
    def from_triples(cls, triples: Iterable[Fact | Sequence[str]], **splitting: Any) -> Self:
        """A graph of (head, relation, tail) names, split as by `from_dataframe`."""
        rows = [(t.head, t.relation, t.tail) if isinstance(t, Fact) else t for t in triples]
        for number, row in enumerate(rows):
            if isinstance(row, str | Mapping) or len(row) != len(ROLES):
                raise ValueError(f"Triple {number} is {row!r}, not a head, relation and tail.")
        return cls.from_dataframe(pd.DataFrame(rows, columns=ROLES, dtype=object), **splitting)

    @classmethod
    def from_dataset(cls, dataset: datasets.Dataset, **options: Any) -> Self:
        """A graph of a `datasets.Dataset`'s rows, with `from_dataframe`'s options."""
        if isinstance(dataset, Mapping):
            raise TypeError(f"Choose one of the dataset's splits: {', '.join(dataset)}.")
        table = dataset.to_pandas()
        for column, feature in dataset.features.items():
            if hasattr(feature, "names"):
                table[column] = pd.Categorical.from_codes(table[column], feature.names)
        return cls.from_dataframe(table, **options)

    @classmethod
    def from_dataframe(
        cls, table: pd.DataFrame, *, columns: Sequence[str] | None = None, **splitting: Any
    ) -> Self:
        """A graph of a table's rows. Their order does not matter, and a repeated one counts once.

        Args:
            table: Names, which are taken as text.
            columns: The head, relation and tail columns, if their names are unusual.
            splitting: `phi`, `ood_fraction`, `min_ood_queries`, `hops` and `seed`, as for
                `generate_graph`. A graph that cannot supply them gives what it has.
        """
        settings = Splitting.of(splitting)
        vocab, triples = numbered(triple_columns(table, columns))
        is_single = ~pd.DataFrame(triples[:, :2]).duplicated(keep=False).to_numpy()
        is_ood, chains = split_facts(triples, is_single, settings)
        tokens = {name: torch.from_numpy(as_tokens(triples, c)) for name, c in chains.items()}
        return cls(vocab, torch.from_numpy(triples), torch.from_numpy(is_ood), tokens)

    def to_datasets(self) -> datasets.DatasetDict:
        """Every split as a dataset with the columns "head", "relations" and "answer"."""
        names, text = np.array(self.vocab.names, dtype=object), datasets.Value("string")
        features = datasets.Features(head=text, relations=datasets.List(text), answer=text)
        exported = datasets.DatasetDict()
        for name in self.splits:
            queries = self.split(name)
            tokens = names[queries.tokens.numpy()]
            answers = self.triples[:, 2] if name == "atomic" else queries.answers
            columns = [tokens[:, 0], tokens[:, 1:], names[answers.numpy()]]
            table = {key: values.tolist() for key, values in zip(features, columns, strict=True)}
            exported[name] = datasets.Dataset.from_dict(table, features)
        return exported
