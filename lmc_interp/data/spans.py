"""Positions by name, which may be others in each query."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NoReturn

import torch
from jaxtyping import Int
from torch import Tensor

from lmc_interp.data.facts import SLOT, Chain, fact_of
from lmc_interp.data.queries import Origin, Queries
from lmc_interp.data.words import decoded_offsets, quoted, token_offsets, whole_words
from lmc_interp.errors import require_one_each

# An index, the three parts of a slice, or a side.
Step = int | tuple[int | None, int | None, int | None] | Literal["before", "after"]


@dataclass(frozen=True, repr=False)
class Span:
    """Neighbouring tokens of each query, for a site's `pos`.

    Index it like a list: `SUBJECT[-1]` is the subject's last token, and `SUBJECT[1:-1]` its middle
    ones, if it has any.
    """

    name: Literal["SUBJECT", "FIRST_HOP", "QUERY", "span"]
    words: str | tuple[str, ...] = ()
    steps: tuple[Step, ...] = ()

    def __getitem__(self, index: int | slice) -> Span:
        if isinstance(index, slice) and (index.step is None or index.step > 0):
            return self._then((index.start, index.stop, index.step))
        if isinstance(index, bool) or not hasattr(index, "__index__"):
            raise TypeError(f"A span takes a whole number or a forward slice, not {index!r}.")
        return self._then(index.__index__())

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self!r} has other tokens in each query. List them: [{self!r}[0], ...].")

    def __repr__(self) -> str:
        words = repr(self.words) if isinstance(self.words, str) else f"{len(self.words)} texts"
        return (f"span({words})" if self.words else self.name) + "".join(map(_shown, self.steps))

    @property
    def before(self) -> Span:
        """The query's tokens that precede it."""
        return self._then("before")

    @property
    def after(self) -> Span:
        """The query's tokens that follow it."""
        return self._then("after")

    @property
    def is_one_token(self) -> bool:
        """Whether it was indexed with a number."""
        return bool(self.steps) and isinstance(self.steps[-1], int)

    def ranges(self, queries: Queries) -> list[range]:
        """Its positions in each query."""
        whole = replace(self, steps=())
        if whole not in queries.memo:
            queries.memo[whole] = whole._found(queries)
        found = zip(queries.memo[whole], queries.lengths.tolist(), strict=True)
        return [self._narrowed(*each, queries, row) for row, each in enumerate(found)]

    def table(self, queries: Queries) -> Int[Tensor, "query column"]:
        """Its positions, with -1 on the left where a query has fewer."""
        if (key := (self, "table")) not in queries.memo:
            ranges = self.ranges(queries)
            width = max(1, *map(len, ranges))
            queries.memo[key] = torch.tensor([[-1] * (width - len(r)) + list(r) for r in ranges])
        return queries.memo[key]

    def _then(self, step: Step) -> Span:
        return replace(self, steps=(*self.steps, step))

    def _narrowed(self, positions: range, length: int, queries: Queries, row: int) -> range:
        for step in self.steps:
            if isinstance(step, tuple):
                positions = positions[slice(*step)]
            elif isinstance(step, int) and -len(positions) <= step < len(positions):
                positions = positions[step:][:1]
            elif step == "before" and positions:
                positions = range(positions[0])
            elif step == "after" and positions:
                positions = range(positions[-1] + 1, length)
            else:
                raise ValueError(
                    f"The query {quoted(queries[row].text[0])} has no {self!r}: that span has "
                    f"{len(positions)} token(s) there."
                )
        return positions

    def _found(self, queries: Queries) -> list[range]:
        lengths = queries.lengths.tolist()
        if self.name == "QUERY":
            return [range(length) for length in lengths]
        if queries.kg is not None and self.name != "span":
            return [range(1 if self.name == "SUBJECT" else 2)] * len(queries)
        if queries.kg is None and queries.tokenizer is None:
            raise ValueError(f"{self!r} needs a tokenizer, and this model has none.")
        words = [self.words] * len(queries) if isinstance(self.words, str) else self.words
        if self.name == "span":
            require_one_each(len(words), "texts in the span", len(queries))
        found = []
        for row, (tokens, length) in enumerate(zip(queries.tokens.tolist(), lengths, strict=True)):
            origin = queries.origins[row] if queries.origins else None
            text, offsets = _text_and_offsets(queries, tokens[-length:], origin)
            wanted = whole_words(text, words[row]) if words else self._marked(text, origin)
            found.append(_holding(offsets, wanted, text))
        return found

    def _marked(self, text: str, origin: Origin) -> range:
        """The characters that a fact or a chain put in place of its "{}"."""
        if self.name == "FIRST_HOP" and isinstance(origin, Chain):
            template = origin.second.relation
        elif self.name == "SUBJECT" and not isinstance(origin, str | None):
            template = fact_of(origin).relation
        else:
            kind = "Fact" if self.name == "SUBJECT" else "Chain"
            raise ValueError(
                f"The prompt {quoted(text)} does not say where its {self.name} is. Ask with a "
                f"`{kind}`, or name the words with `span`."
            )
        if template.count(SLOT) > 1:
            raise ValueError(f"The prompt {quoted(text)} has its {self.name} more than once.")
        before, after = template.split(SLOT)
        return range(len(before), len(text) - len(after))


SUBJECT, FIRST_HOP, QUERY = Span("SUBJECT"), Span("FIRST_HOP"), Span("QUERY")


def span(words: str | Iterable[str]) -> Span:
    """Select positions by their words: the same in every query, or one text for each.

    They must stand in the query once, as whole words.

    Returns:
        A `Span`, for a site's `pos`.
    """
    given = words if isinstance(words, str) else tuple(words)
    if not given or not all(isinstance(text, str) for text in given):
        raise ValueError(f"A span takes some words, or a list with one text per query: {words!r}.")
    return Span("span", given)


def _text_and_offsets(
    queries: Queries, tokens: list[int], origin: Origin
) -> tuple[str, list[range]]:
    if queries.kg is not None:
        offsets: list[range] = []
        names = queries.kg.vocab.decode(tokens)
        for name in names:
            start = offsets[-1].stop + 1 if offsets else 0
            offsets.append(range(start, start + len(name)))
        return " ".join(names), offsets
    if origin is None:
        return decoded_offsets(queries.tokenizer, tokens)
    text = origin if isinstance(origin, str) else fact_of(origin).query
    return text, token_offsets(queries.tokenizer, text, tokens)


def _holding(offsets: list[range], wanted: range, text: str) -> range:
    """The tokens that hold any of these characters."""
    held = [
        position
        for position, own in enumerate(offsets)
        if text[max(own.start, wanted.start) : min(own.stop, wanted.stop)].strip()
    ]
    if not held:
        raise ValueError(f"No token of {quoted(text)} holds {text[wanted.start : wanted.stop]!r}.")
    return range(held[0], held[-1] + 1)


def _shown(step: Step) -> str:
    if isinstance(step, tuple):
        return f"[{':'.join('' if part is None else str(part) for part in step).removesuffix(':')}]"
    return f"[{step}]" if isinstance(step, int) else f".{step}"
