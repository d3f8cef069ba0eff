"""The text from which a language model's key covariance is estimated."""

import io
from collections.abc import Iterable
from pathlib import Path

import torch

from lmc_interp.data.files import decoded
from lmc_interp.data.queries import Queries
from lmc_interp.tasks.text import TextTask

Corpus = str | Path | Iterable[str]

BLOCK_TOKENS = 64


def corpus_blocks(task: TextTask, corpus: Corpus, most_tokens: int) -> Queries:
    """The start of a corpus, as queries of equal length."""
    tokens: list[int] = []
    for document in _documents(corpus):
        if not isinstance(document, str):
            raise TypeError(f"A corpus holds strings, not {type(document).__name__}.")
        tokens += task.tokenizer.encode(document, add_special_tokens=False, verbose=False)
        if len(tokens) >= most_tokens:
            break
    if not tokens:
        raise ValueError("The corpus has no text.")
    start = [token for token in task.encode("a") if token == task.tokenizer.bos_token_id]
    count = min(len(tokens), most_tokens)
    length = min(count, BLOCK_TOKENS, (task.most_tokens or BLOCK_TOKENS) - len(start))
    blocks = torch.tensor(tokens[: count // length * length]).view(-1, length)
    starts = torch.tensor(start, dtype=torch.long).expand(len(blocks), -1)
    return task.vocabulary.like(torch.cat([starts, blocks], dim=1))


def _documents(corpus: Corpus) -> Iterable[str]:
    if not isinstance(corpus, str | Path):
        return corpus
    path = Path(corpus).expanduser()
    if path.is_file() or path.suffix == ".txt":
        return io.StringIO(decoded(path.read_bytes()), newline=None)
    import datasets  # Slow to import.

    rows = datasets.load_dataset(str(corpus), split="train", streaming=True)
    return (row["text"] for row in rows)
