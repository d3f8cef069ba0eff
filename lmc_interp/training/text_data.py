"""Language modelling (Appendix H): its batches and its validation perplexity."""

import hashlib
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor
lazy import datasets
lazy from transformers import AutoTokenizer

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.layout import Arrange
from lmc_interp.architectures.transformer import Transformer
from lmc_interp.descriptions.views import view_of
from lmc_interp.training.batches import Batch
from lmc_interp.training.recipe import Recipe, Text
from lmc_interp.training.team import Team

EVAL_BLOCKS = 256


class TextData:
    """Documents joined by the end-of-text token, and cut into blocks of the model's context.

    The last documents are held out for validation. `corpus` is the hash of all the blocks.
    """

    measures = ("perplexity",)

    def __init__(self, recipe: Recipe, config: Config, team: Team) -> None:
        assert recipe.text is not None
        self.text, self.seed, self.device = recipe.text, recipe.seed, team.device
        self.share = team.share(self.text.batch, "text.batch")
        tokenizer = AutoTokenizer.from_pretrained(self.text.tokenizer)
        if config.d_vocab != len(tokenizer):
            raise ValueError(f"This tokenizer needs d_vocab = {len(tokenizer)} in the config.")
        with team.leader_first():  # The others then find its work in the cache of `datasets`.
            documents = _documents(self.text)
            held_out = self.text.validation_fraction
            parts = documents.train_test_split(test_size=held_out, shuffle=False)
            cut = partial(_blocks, tokenizer=tokenizer, length=config.n_ctx + 1)
            parts = parts.map(cut, batched=True, remove_columns=documents.column_names)
        self.training, self.validation = (parts[n].with_format("torch") for n in ("train", "test"))
        if not len(self.training) or not len(self.validation):
            raise ValueError(
                f"The text gives {len(self.training)} training and {len(self.validation)} "
                f"validation blocks of {config.n_ctx + 1} tokens, and needs one of each. Raise "
                "validation_fraction, lower n_ctx, or give more text."
            )
        digest = hashlib.sha256()
        for part in parts.values():
            for rows in part.with_format("numpy").iter(10_000):
                digest.update(rows["tokens"].astype("<i4").tobytes())
        self.corpus = digest.hexdigest()

    def batch(self, step: int) -> Batch:
        """Random blocks, which depend on the seed and the step alone."""
        rng = np.random.default_rng([self.seed, step])
        rows = rng.integers(len(self.training), size=self.text.batch)[self.share]
        inputs, answers = self._shifted(self.training[rows.tolist()])
        layout = Arrange()(inputs, torch.ones_like(inputs, dtype=torch.bool))
        return Batch(inputs, layout, answers.flatten())

    def check_parts(self, model: Transformer) -> None:
        """Refuse a user's part through which a token could see its own answer."""
        if not view_of(model).description.is_causal:
            raise ValueError("This model's memory or loop lets a token see later ones.")

    @torch.no_grad()
    def evaluate(self, model: Transformer, whole: bool) -> dict[str, float]:
        """The perplexity of all validation blocks, or of the first few, with its token count."""
        blocks = self.validation.take(min(len(self.validation), 2**62 if whole else EVAL_BLOCKS))
        loss, count = 0.0, 0
        for rows in blocks.iter(len(range(self.text.batch)[self.share])):
            inputs, answers = self._shifted(rows)
            logits = model(inputs).flatten(end_dim=1)
            loss += F.cross_entropy(logits, answers.flatten(), reduction="sum").item()
            count += answers.numel()
        return {"perplexity": math.exp(loss / count), "n_perplexity": count}

    def _shifted(self, rows: dict[str, Int[Tensor, "row pos"]]) -> tuple[Tensor, Tensor]:
        tokens = rows["tokens"].to(self.device)
        return tokens[:, :-1], tokens[:, 1:]


def _documents(text: Text) -> Any:
    if bool(text.dataset) == bool(text.files):
        raise ValueError("`text` needs either a dataset's name or files.")
    if text.dataset:
        return datasets.load_dataset(text.dataset, split="train")
    files = [str(Path(file).expanduser()) for file in text.files]
    try:
        lines = datasets.Dataset.from_text(files, encoding="utf-8-sig")
    except datasets.exceptions.DatasetGenerationError as error:
        if isinstance(error.__cause__, OSError):  # A full disk is not the text's fault.
            raise error.__cause__ from None
        raise ValueError(
            f"The text in {', '.join(files)} must be UTF-8 and not empty: {error.__cause__}"
        ) from None
    return lines.filter(lambda line: bool(line.strip()), input_columns="text")


def _blocks(documents: dict[str, list[str]], tokenizer: Any, length: int) -> dict[str, Any]:
    encoded = tokenizer(documents["text"], add_special_tokens=False, verbose=False)["input_ids"]
    tokens = np.concatenate([[*ids, tokenizer.eos_token_id] for ids in encoded]).astype(np.int32)
    return {"tokens": tokens[: len(tokens) // length * length].reshape(-1, length)}
