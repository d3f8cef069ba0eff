"""The data folders of Wang et al. (arXiv 2405.15071), with their own splits."""

import json
import re
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from lmc_interp.data.files import decoded
from lmc_interp.data.vocabulary import Vocabulary
from lmc_interp.errors import unknown

_TARGET = re.compile(r"<(e_[^<>]*)><(r_[^<>]*)>(?:<(r_[^<>]*)>)?<(e_[^<>]*)></a>")
_SPLIT_OF_TYPE = {
    "id_atomic": "atomic",
    "ood_atomic": "ood atomic",
    "train_inferred": "train",
    "test_inferred_iid": "id",
    "test_inferred_ood": "ood",
}


def read_wang(folder: Path) -> tuple[Vocabulary, Tensor, Tensor, dict[str, Tensor]]:
    """The arguments of `KnowledgeGraph`. Names lose their angle brackets."""
    tokens = [str(token).strip("<>") for token in _list_in(folder / "vocab.json")]
    vocab = Vocabulary(*([t for t in tokens if t.startswith(kind)] for kind in ("e_", "r_")))
    examples = pd.concat([_examples(folder / f"{name}.json", vocab) for name in ("train", "test")])
    facts = examples[examples["second"] < 0]
    if facts.empty:
        raise ValueError(f"{folder} holds no atomic facts.")
    columns = ["head", "first", "tail"]
    is_ood = facts["split"].eq("ood atomic").groupby([facts[c] for c in columns]).any()
    triples = is_ood.index.to_frame(index=False)

    chains = examples[examples["second"] >= 0].drop_duplicates(["split", *columns, "second"])
    single = triples.reset_index().drop_duplicates(["head", "first"], keep=False)
    first = chains[["head", "first"]].merge(single, how="left")
    second = first[["tail"]].assign(first=chains["second"].to_numpy())
    second = second.rename(columns={"tail": "head"}).merge(single, how="left")
    for place in chains["place"][second["tail"].to_numpy() != chains["tail"].to_numpy()][:1]:
        raise ValueError(f"{folder / place} does not follow from single-valued atomic facts.")
    # test.json lists only a sample of the OOD facts, but its OOD chains use no others.
    in_ood = chains["split"].eq("ood").to_numpy()
    flags = torch.tensor(is_ood.to_numpy())
    for hop in (first, second):
        flags[torch.tensor(hop["index"].to_numpy(int)[in_ood])] = True
    tables = {
        name: chains.loc[chains["split"] == name, ["head", "first", "second"]].to_numpy()
        for name in ("train", "id", "ood")
    }
    splits = {name: torch.tensor(table).contiguous() for name, table in tables.items()}
    return vocab, torch.tensor(triples.to_numpy()), flags, splits


def _examples(file: Path, vocab: Vocabulary) -> pd.DataFrame:
    rows = []
    for number, example in enumerate(_list_in(file), start=1):
        place = f"{file.name}, example {number}"
        match = isinstance(example, dict) and _TARGET.fullmatch(str(example.get("target_text")))
        if not match:
            raise ValueError(
                f"{file.parent / place} has no target_text like <e_1><r_2><e_3></a>: {example}"
            )
        kind = example.get("type") if file.stem == "test" else "train_inferred"
        try:
            if kind not in _SPLIT_OF_TYPE:
                raise unknown("type", kind, _SPLIT_OF_TYPE)
            ids = [vocab.token(name) if name else -1 for name in match.groups()]
        except ValueError as error:
            raise ValueError(f"{file.parent / place}: {error}") from None
        rows.append((place, _SPLIT_OF_TYPE[kind], *ids))
    table = pd.DataFrame(rows, columns=["place", "split", "head", "first", "second", "tail"])
    return table.astype(dict.fromkeys(table.columns[2:], "int64"))


def _list_in(file: Path) -> list[Any]:
    if not file.is_file():
        raise FileNotFoundError(
            f"{file.parent} has no {file.name}. A folder needs Wang et al.'s train.json, "
            "test.json and vocab.json."
        )
    try:
        listed = json.loads(decoded(file.read_bytes()))
    except ValueError as error:
        raise ValueError(f"{file} is not JSON: {error}") from None
    if not isinstance(listed, list):
        raise ValueError(f"{file} must hold a list, not a {type(listed).__name__}.")
    return listed
