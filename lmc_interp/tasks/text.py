"""Prompts for a language model: text, facts, chat messages or token ids."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from lmc_interp.data.answers import Answers, padded_on_the_right
from lmc_interp.data.facts import SLOT, Chain, Fact, fact_of
from lmc_interp.data.queries import (
    TEXT_PAD,
    Origin,
    Queries,
    QueriesLike,
    padded_on_the_left,
    require_in_vocabulary,
    token_tensor,
)
from lmc_interp.data.words import quoted
from lmc_interp.tasks.spelling import spelled_answers
from lmc_interp.tasks.task import Names, Task, no_true_answer


class TextTask(Task):
    """Token ids, and text if there is a tokenizer.

    Args:
        encode: From a prompt to its tokens, if that is not just what the tokenizer does.
        answers_at_mask: Whether the answer is read at a prompt's mask token, if it has one.
        stop_tokens: Any that end a text besides the tokenizer's.
    """

    def __init__(
        self,
        tokenizer: Any,
        d_vocab: int,
        most_tokens: int | None,
        *,
        encode: Callable[[str], list[int]] | None = None,
        answers_at_mask: bool = False,
        stop_tokens: Sequence[int | None] = (),
    ) -> None:
        self.tokenizer, self.d_vocab, self.most_tokens = tokenizer, d_vocab, most_tokens
        self.encode = encode or (lambda text: tokenizer(text, verbose=False)["input_ids"])
        self.mask_token = getattr(tokenizer, "mask_token_id", None) if answers_at_mask else None
        stops = (getattr(tokenizer, "eos_token_id", None), *stop_tokens)
        self.stop_tokens = [token for token in stops if token is not None]
        self.vocabulary = Queries(torch.empty(0, 0), tokenizer=tokenizer)

    def queries(self, source: QueriesLike) -> Queries:
        if isinstance(source, Queries):
            queries = self._own(source)
        elif isinstance(source, Tensor):
            queries = self._from_ids(source, None)
        elif isinstance(source, Mapping) and "input_ids" in source:  # What a tokenizer returns.
            queries = self._from_ids(source["input_ids"], source.get("attention_mask"))
        else:
            is_one = isinstance(source, str | Fact | Chain) or _is_conversation(source)
            queries = self._tokenized([source] if is_one else source)
        queries = padded_on_the_left(queries)
        queries.check(self.d_vocab, self.most_tokens)
        return queries

    def answer_positions(self, queries: Queries) -> Int[Tensor, " query"]:
        if self.mask_token is None:
            return super().answer_positions(queries)
        found, column = (queries.tokens == self.mask_token).max(dim=1)
        return torch.where(found, column - queries.tokens.shape[1], -1)

    def answers(self, names: Names, after: Queries) -> Answers:
        if self.tokenizer is None:
            raise ValueError("This model has no tokenizer, so give answers as token ids.")
        return spelled_answers(names, after, self.mask_token)

    def true_answers(self, queries: Queries) -> Answers:
        if "true answers" not in queries.memo:
            names = []
            for row, origin in enumerate(queries.origins or [None]):
                if not isinstance(origin, Fact | Chain):
                    raise no_true_answer(queries[row])
                names.append(fact_of(origin).answers)
            queries.memo["true answers"] = self.answers(names, queries)
        return queries.memo["true answers"]

    def bridges(self, chains: Queries) -> Answers:
        return self.true_answers(self.queries([chain.first for chain in _chains(chains)]))

    def second_facts(self, chains: Queries) -> list[Fact]:
        return [chain.second for chain in _chains(chains)]

    def _own(self, queries: Queries) -> Queries:
        other = queries.tokenizer
        if other is None:
            return self.vocabulary.like(token_tensor(queries, None).cpu())
        if other is self.tokenizer:
            return queries
        if self.tokenizer is None or other.get_vocab() != self.tokenizer.get_vocab():
            raise ValueError("These queries were made with another tokenizer.")
        return replace(queries, tokenizer=self.tokenizer)

    def _from_ids(self, ids: Any, mask: Any) -> Queries:
        """Padding is what the mask says. Lists need none."""
        if isinstance(ids, list):
            is_one = not ids or isinstance(ids[0], int)
            rows = [ids] if is_one else ids
            masks = [[1] * len(row) for row in rows] if mask is None else [mask] if is_one else mask
            ids, mask = (padded_on_the_right(each).clamp(min=0) for each in (rows, masks))
        tokens = token_tensor(torch.as_tensor(ids), None).cpu()
        require_in_vocabulary(tokens, self.d_vocab)
        if mask is None:
            return self.vocabulary.like(tokens)
        is_token = torch.atleast_2d(torch.as_tensor(mask)).cpu().bool()
        if is_token.shape != tokens.shape:
            raise ValueError(f"The mask is {list(is_token.shape)}, not {list(tokens.shape)}.")
        return self.vocabulary.like(tokens.where(is_token, TEXT_PAD))

    def _tokenized(self, prompts: Any) -> Queries:
        is_listed = isinstance(prompts, Sequence)
        for prompt in prompts if is_listed else [prompts]:
            if not (isinstance(prompt, str | Fact | Chain) or _is_conversation(prompt)):
                raise TypeError(
                    "Queries are a prompt, a Fact, a Chain or chat messages; a list of those; or "
                    f"token ids. Got {prompt!r}."
                )
        if self.tokenizer is None:
            raise ValueError(
                "This model has no tokenizer; pass a tensor of token ids, or `wrap` it with one."
            )
        encoded = [self._encoded(prompt) for prompt in prompts]
        tokens = padded_on_the_right([tokens for _, tokens in encoded])
        return Queries(tokens, None, self.tokenizer, tuple(origin for origin, _ in encoded))

    def _encoded(self, prompt: Any) -> tuple[Origin, list[int]]:
        if isinstance(prompt, Fact | Chain):
            _require_slots(prompt)
            return prompt, self.encode(fact_of(prompt).query)
        if isinstance(prompt, str):
            if not prompt:
                raise ValueError("A prompt is empty.")
            return prompt, self.encode(prompt)
        if self.tokenizer.chat_template is None:
            raise ValueError("This model's tokenizer has no chat template. Give it plain text.")
        goes_on = prompt[-1]["role"] == "assistant"
        text = self.tokenizer.apply_chat_template(
            list(prompt),
            tokenize=False,
            add_generation_prompt=not goes_on,
            continue_final_message=goes_on,
        )
        # The template has written the special tokens.
        return text, self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _is_conversation(prompt: Any) -> bool:
    return (
        isinstance(prompt, list | tuple)
        and len(prompt) > 0
        and all(isinstance(message, Mapping) and "role" in message for message in prompt)
    )


def _require_slots(asked: Fact | Chain) -> None:
    """Without its "{}", a prompt would get the head glued to its front."""
    if isinstance(asked, Chain):
        _require_slots(asked.second)
        if asked.mention is None or SLOT not in asked.mention:
            raise ValueError(
                f"A chain in text needs a `mention` of {asked.first.tail!r}, with {{}} in place of "
                f"{asked.first.head!r}, such as 'the country of {{}}'."
            )
    elif SLOT not in asked.relation:
        raise ValueError(f"Write {{}} in place of {asked.head!r} in {quoted(asked.relation)}.")


def _chains(queries: Queries) -> list[Chain]:
    chains = []
    for row, origin in enumerate(queries.origins or [None]):
        if not isinstance(origin, Chain):
            raise ValueError(
                f"{quoted(queries[row].text[0])} does not say what its hops are. Give a `Chain`."
            )
        chains.append(origin)
    return chains
