"""Ordinary text for a language model: the user's, or else what the model itself writes."""

import hashlib
import io
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import cached_assets_path
lazy import datasets

from lmc_interp.atomic import replace_file
from lmc_interp.data.files import decoded
from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.engine.generation import generate
from lmc_interp.interventions.deltas import Origin

# A text, Parquet or JSON Lines file; a dataset, or its name; or some texts.
Corpus = str | Path | Iterable[str] | Iterable[Mapping[str, Any]]

BLOCK_TOKENS = 64
# Short texts keep few keys and values, so that many are written at once.
OWN_TEXT_TOKENS = 32
_TABLES = {".parquet": "parquet", ".jsonl": "json"}


@dataclass(frozen=True)
class Cache:
    """A folder for what takes long to work out from a model. By default it is in Hugging Face's."""

    folder: str | Path | None = None

    def file(self, view: View, name: str, *key: object) -> Path:
        """The file for this model, or any edited copy of it, and this key."""
        origin = Origin.of(view)
        sample = origin.embedding_sample.bfloat16().tolist()
        about = type(view.root).__name__, view.description.n_layers, origin.config, sample, key
        digest = hashlib.sha256(repr(about).encode()).hexdigest()[:32]
        given = self.folder
        folder = cached_assets_path("lmc_interp") if given is None else Path(given).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        return folder / name.format(digest)


def corpus_blocks(view: View, corpus: Corpus, most_tokens: int) -> Queries:
    """The start of a corpus, as queries of equal length."""
    tokenizer, tokens = view.task.vocabulary.tokenizer, []
    for document in _documents(corpus):
        tokens += tokenizer.encode(_text_of(document), add_special_tokens=False, verbose=False)
        if len(tokens) >= most_tokens:
            break
    if not tokens:
        raise ValueError("The corpus has no text.")
    first = view.task.queries("a").tokens[0].tolist()
    start = [token for token in first if token == tokenizer.bos_token_id]
    count = min(len(tokens), most_tokens)
    length = min(count, BLOCK_TOKENS, (view.description.most_tokens or BLOCK_TOKENS) - len(start))
    blocks = torch.tensor(tokens[: count // length * length]).view(-1, length)
    starts = torch.tensor(start, dtype=torch.long).expand(len(blocks), -1)
    return view.task.vocabulary.like(torch.cat([starts, blocks], dim=1))


def own_text(view: View, n_tokens: int, cache: Cache, seed: int = 0) -> list[str]:
    """Texts that the model samples, of about so many tokens in all. They are written once."""
    if not view.description.is_causal:
        raise ValueError("This model is not causal, so it cannot write a corpus. Give it one.")
    file = cache.file(view, "own-text-{}.json", n_tokens, seed)
    if not file.exists():
        tokenizer = view.task.vocabulary.tokenizer
        start = tokenizer.bos_token or tokenizer.eos_token or "\n"
        token = tokenizer.encode(start, add_special_tokens=False)[-1]
        length = min(OWN_TEXT_TOKENS, view.description.most_tokens or OWN_TEXT_TOKENS)
        starts = torch.full((ceil(n_tokens / length), 1), token)
        texts = generate(view, starts, max_new_tokens=length, temperature=1, seed=seed)
        replace_file(file, json.dumps([f"{text}\n" for text in texts]).encode())
    return json.loads(file.read_bytes())


def _documents(corpus: Corpus) -> Iterable[Any]:
    if isinstance(corpus, Mapping):
        raise TypeError(f"Choose one of the dataset's splits as the corpus: {', '.join(corpus)}.")
    if not isinstance(corpus, str | Path):
        return corpus
    path = Path(corpus).expanduser()
    if path.suffix.lower() not in _TABLES and (path.is_file() or path.suffix == ".txt"):
        return io.StringIO(decoded(path.read_bytes()), newline=None)
    if kind := _TABLES.get(path.suffix.lower()):
        return datasets.load_dataset(kind, data_files=str(path), split="train", streaming=True)
    name, _, config = (str(corpus), "", "") if path.exists() else str(corpus).partition(":")
    try:
        return datasets.load_dataset(name, config or None, split="train", streaming=True)
    except ValueError as error:
        raise ValueError(f"{error}\nFor a corpus, write the config as '{name}:CONFIG'.") from None


def _text_of(document: Any) -> str:
    """A text, or a row's "text", or its only string."""
    if isinstance(document, Mapping):
        strings = [value for value in document.values() if isinstance(value, str)]
        if "text" not in document and len(strings) != 1:
            raise ValueError(
                f"The corpus has no column 'text', but {list(document)}. Give the one to use."
            )
        document = (document["text"] or "") if "text" in document else strings[0]
    if not isinstance(document, str):
        raise TypeError(f"A corpus holds strings, not {type(document).__name__}.")
    return document
