"""What models from other libraries share: prompts, and answers that are one token."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from lmc_interp.backends.base import Backend, Model
from lmc_interp.data.facts import Fact
from lmc_interp.data.queries import (
    TEXT_PAD,
    Queries,
    QueriesLike,
    padded_on_the_left,
    token_tensor,
)

_NO_SPACE_AFTER = tuple("([{“‘/-")


class TextBackend(Backend):
    """A model that takes token ids, and text if it has a tokenizer."""

    most_tokens: int | None = None

    def __init__(self, model: Model, module: nn.Module, tokenizer: Any) -> None:
        super().__init__(model)
        self.module, self.tokenizer = module, tokenizer
        self.vocabulary = Queries(torch.empty(0, 0), tokenizer=tokenizer)
        weight = next(module.parameters())
        self.device, self.dtype = weight.device, weight.dtype

    def encode(self, text: str) -> list[int]:
        """A prompt's tokens, with any that the model is used to getting first."""
        return self.tokenizer(text, verbose=False)["input_ids"]

    def queries(self, source: QueriesLike) -> Queries:
        if isinstance(source, Queries) and source.tokenizer is not None:
            other = source.tokenizer
            if other is not self.tokenizer and (
                self.tokenizer is None or other.get_vocab() != self.tokenizer.get_vocab()
            ):
                raise ValueError("These queries were made with another tokenizer.")
            tokens = source.tokens
        elif isinstance(source, Queries | Tensor):
            tokens = token_tensor(source, None).cpu()
            self._check_ids(tokens)
            tokens = tokens.where(self.is_token(tokens), TEXT_PAD)
        else:
            tokens = self._tokenized([source] if isinstance(source, str) else source)
        queries = padded_on_the_left(self.vocabulary.like(tokens))
        self._check_ids(queries.tokens[queries.is_token])
        if self.most_tokens and (width := queries.tokens.shape[1]) > self.most_tokens:
            raise ValueError(f"A query has {width:,} tokens; the limit is {self.most_tokens:,}.")
        return queries

    def is_token(self, tokens: Int[Tensor, "row pos"]) -> Bool[Tensor, "row pos"]:
        """False at the pad tokens on either end of a row, but true of a BOS that is one."""
        pad = getattr(self.tokenizer, "pad_token_id", None)
        if pad is None:
            return torch.ones_like(tokens, dtype=torch.bool)
        other = tokens != pad
        begun, goes_on = other.cumsum(dim=1) > 0, other.flip(1).cumsum(dim=1).flip(1) > 0
        if self.encode("a")[0] == pad:
            begun[:, :-1] = begun[:, 1:].clone()
        return begun & goes_on

    def tokens(self, names: Sequence[str], after: Queries) -> Int[Tensor, " query"]:
        if self.tokenizer is None:
            raise ValueError("This model has no tokenizer, so give answers as token ids.")
        endings = after[:, -1:].text if len(names) == len(after) else ["a"] * len(names)
        asked = [
            (name, _needs_a_space(name, end)) for name, end in zip(names, endings, strict=True)
        ]
        found = {answer: self._one_token(*answer) for answer in set(asked)}
        return torch.tensor([found[answer] for answer in asked])

    def asking(self, facts: Sequence[Fact]) -> Queries:
        for fact in facts:
            if "{}" not in fact.relation and fact.head in fact.relation:
                raise ValueError(f"Write {{}} in place of {fact.head!r} in {fact.relation!r}.")
        return self.queries([fact.query for fact in facts])

    def span(self, prompt: str, subject: str) -> range:
        """The positions of the tokens of a subject's first mention."""
        if not subject.strip() or subject not in prompt:
            raise ValueError(f"The subject {subject!r} is not in the prompt {prompt!r}.")
        whole, start = self.encode(prompt), prompt.index(subject)

        def shared(text: str) -> int:
            pairs = enumerate(zip(self.encode(text), whole, strict=False))
            return next(
                (i for i, (a, b) in pairs if a != b), min(len(self.encode(text)), len(whole))
            )

        first = shared(prompt[:start].rstrip())
        return range(first, max(shared(prompt[: start + len(subject)]), first + 1))

    def _tokenized(self, prompts: Any) -> Int[Tensor, "row pos"]:
        if not isinstance(prompts, Sequence) or not all(isinstance(p, str) for p in prompts):
            raise TypeError(f"Queries are a prompt, a list of them or token ids; got {prompts!r}.")
        if self.tokenizer is None:
            raise ValueError("This model has no tokenizer; pass a tensor of token ids.")
        if not all(prompts):
            raise ValueError("A prompt is empty.")
        rows = [self.encode(prompt) for prompt in prompts]
        width = max(map(len, rows), default=0)
        padded = [[TEXT_PAD] * (width - len(row)) + row for row in rows]
        return torch.tensor(padded, dtype=torch.long).view(len(rows), width)

    def _check_ids(self, tokens: Tensor) -> None:
        for token in tokens[(tokens < 0) | (tokens >= self.d_vocab)][:1].tolist():
            raise ValueError(f"Token {token} is outside this model's 0..{self.d_vocab - 1}.")

    def _one_token(self, name: str, spaced: bool) -> int:
        # Behind some text, since many tokenizers treat the start of a string differently.
        text = f" {name}" if spaced else name
        context = "a" if text.startswith(" ") else "\n"
        before, both = (
            self.tokenizer.encode(t, add_special_tokens=False) for t in (context, context + text)
        )
        tokens = both[len(before) :]
        if len(tokens) != 1 or (
            tokens[0] == self.tokenizer.unk_token_id and name != self.tokenizer.unk_token
        ):
            pieces = [self.tokenizer.decode([token]) for token in tokens]
            raise ValueError(f"An answer must be one known token, and {text!r} is {pieces}.")
        return tokens[0]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout, and afterwards with each module in the mode that it was in."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def _needs_a_space(name: str, ending: str) -> bool:
    """Whether a word that follows a prompt would be written with a space first."""
    return name[:1].isalnum() and not (ending[-1:].isspace() or ending.endswith(_NO_SPACE_AFTER))
