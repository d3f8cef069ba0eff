"""Prompts for a language model, whose answers are one token."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lmc_interp.data.facts import Fact
from lmc_interp.data.queries import (
    TEXT_PAD,
    Queries,
    QueriesLike,
    padded_on_the_left,
    require_in_vocabulary,
    token_tensor,
)
from lmc_interp.errors import require_one_each
from lmc_interp.tasks.task import Task, Tokens, no_true_answer

_NO_SPACE_AFTER = tuple("([{“‘/-")


class TextTask(Task):
    """Token ids, and text if there is a tokenizer.

    Args:
        encode: From a prompt to its tokens, if that is not just what the tokenizer does.
        strips_pad_tokens: Whether pad tokens at either end of ids without a mask are padding.
        answers_at_mask: Whether the answer is read at a prompt's mask token, if it has one.
    """

    knows_answers = False

    def __init__(
        self,
        tokenizer: Any,
        d_vocab: int,
        most_tokens: int | None,
        *,
        encode: Callable[[str], list[int]] | None = None,
        strips_pad_tokens: bool = False,
        answers_at_mask: bool = False,
    ) -> None:
        self.tokenizer, self.d_vocab, self.most_tokens = tokenizer, d_vocab, most_tokens
        self.encode = encode or (lambda text: tokenizer(text, verbose=False)["input_ids"])
        self.pad_token = getattr(tokenizer, "pad_token_id", None) if strips_pad_tokens else None
        self.mask_token = getattr(tokenizer, "mask_token_id", None) if answers_at_mask else None
        self.vocabulary = Queries(torch.empty(0, 0), tokenizer=tokenizer)

    def queries(self, source: QueriesLike) -> Queries:
        if isinstance(source, Queries):
            tokens = self._own_tokens(source)
        elif isinstance(source, Tensor):
            tokens = self._masked(source, None)
        elif isinstance(source, Mapping):  # What a tokenizer returns.
            tokens = self._masked(source["input_ids"], source.get("attention_mask"))
        else:
            tokens = self._tokenized([source] if isinstance(source, str) else source)
        queries = padded_on_the_left(self.vocabulary.like(tokens))
        queries.check(self.d_vocab, self.most_tokens)
        return queries

    def is_token(self, tokens: Int[Tensor, "row pos"]) -> Bool[Tensor, "row pos"]:
        if self.pad_token is None:
            return torch.ones_like(tokens, dtype=torch.bool)
        other = tokens != self.pad_token
        begun, goes_on = other.cumsum(dim=1) > 0, other.flip(1).cumsum(dim=1).flip(1) > 0
        if self.encode("a")[0] == self.pad_token:  # The last of the leading ones is the BOS.
            begun[:, :-1] = begun[:, 1:].clone()
        return begun & goes_on

    def answer_positions(self, queries: Queries) -> Int[Tensor, " query"]:
        if self.mask_token is None:
            return super().answer_positions(queries)
        found, column = (queries.tokens == self.mask_token).max(dim=1)
        return torch.where(found, column - queries.tokens.shape[1], -1)

    def true_answers(self, queries: Queries) -> Tokens:
        raise no_true_answer(queries[0])

    def subject_positions(self, queries: Queries, subject: str | Sequence[str] | None) -> range:
        if self.tokenizer is None:
            if subject is not None:
                raise ValueError(
                    "`subject` is for text prompts. Use `corrupt` to choose positions."
                )
            return range(1)
        if subject is None:
            raise ValueError(
                "Name the prompt's `subject`, or give the intervention to `corrupt` it."
            )
        subjects = [subject] * len(queries) if isinstance(subject, str) else list(subject)
        require_one_each(len(subjects), "subjects", len(queries))
        spans = {self._span_in(query, name) for query, name in zip(queries, subjects, strict=True)}
        if len(spans) > 1:
            raise ValueError("The subjects stand at different positions. Trace each prompt alone.")
        return spans.pop()

    def tokens(self, names: Sequence[str], after: Queries) -> Tokens:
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

    def _span_in(self, query: Queries, subject: str) -> range:
        """`span`, in tokens whose text shows the special ones that encoding it would add again."""
        text = query.text[0]
        added = len(self.encode(text)) - int(query.lengths)
        leading = self.encode("a").index(self.tokenizer.encode("a", add_special_tokens=False)[0])
        span, shift = self.span(text, subject), min(max(added, 0), leading)
        return range(span.start - shift, span.stop - shift)

    def _own_tokens(self, queries: Queries) -> Int[Tensor, "row pos"]:
        other = queries.tokenizer
        if other is None:
            return token_tensor(queries, None).cpu()
        if other is not self.tokenizer and (
            self.tokenizer is None or other.get_vocab() != self.tokenizer.get_vocab()
        ):
            raise ValueError("These queries were made with another tokenizer.")
        return queries.tokens

    def _masked(self, ids: Any, mask: Any) -> Int[Tensor, "row pos"]:
        if not isinstance(ids, Tensor):
            raise TypeError("Call the tokenizer with return_tensors='pt', or pass the prompts.")
        tokens = token_tensor(ids, None).cpu()
        require_in_vocabulary(tokens, self.d_vocab)
        is_token = self.is_token(tokens) if mask is None else mask.cpu().bool().view(tokens.shape)
        return tokens.where(is_token, TEXT_PAD)

    def _tokenized(self, prompts: Any) -> Int[Tensor, "row pos"]:
        if not isinstance(prompts, Sequence) or not all(isinstance(p, str) for p in prompts):
            raise TypeError(f"Queries are a prompt, a list of them or token ids; got {prompts!r}.")
        if self.tokenizer is None:
            raise ValueError(
                "This model has no tokenizer; pass a tensor of token ids, or `wrap` it with one."
            )
        if not all(prompts):
            raise ValueError("A prompt is empty.")
        rows = [self.encode(prompt) for prompt in prompts]
        width = max(map(len, rows), default=0)
        padded = [[TEXT_PAD] * (width - len(row)) + row for row in rows]
        return torch.tensor(padded, dtype=torch.long).view(len(rows), width)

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


def _needs_a_space(name: str, ending: str) -> bool:
    """Whether a word that follows a prompt would be written with a space first."""
    return name[:1].isalnum() and not (ending[-1:].isspace() or ending.endswith(_NO_SPACE_AFTER))
