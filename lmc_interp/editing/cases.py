"""Facts to edit in a language model, with the prompts that test each edit."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import overload

from lmc_interp.data.facts import Fact

Answer = str | Collection[str]


@dataclass(frozen=True, kw_only=True)
class TextProbes:
    """Prompts that test the edit of one fact. In any of them, "{}" stands for the fact's head.

    Attributes:
        paraphrases: Other ways to ask for the fact. They should now prefer the new tail.
        neighbours: Prompts about other subjects with the old tail. They should still prefer it.
        two_hop: (prompt, old answer, new answer) for questions that pass through the fact, of two
            hops or more. A list in place of the prompt gives several wordings, and a set or a
            list in place of an answer its aliases.
        unrelated: Prompts whose answer should not move.
        place: Where in those questions the edit is, such as "hop 1 of 2". Reports group by it.
    """

    paraphrases: Sequence[str] = ()
    neighbours: Sequence[str] = ()
    two_hop: Sequence[tuple[str | Sequence[str], Answer, Answer]] = ()
    unrelated: Sequence[str] = ()
    place: str | None = None

    def __post_init__(self) -> None:
        if any(
            isinstance(each, str) for each in (self.paraphrases, self.neighbours, self.unrelated)
        ):
            raise TypeError("Paraphrases and neighbours are lists of prompts, not one string.")
        for question in self.two_hop:
            if isinstance(question, str) or len(question) != 3:
                raise TypeError(f"Expected (prompt, old answer, new answer), not {question!r}.")


@dataclass(frozen=True)
class Case:
    """Some facts with their new tails, and the probes of the first. Mostly there is one fact."""

    name: str
    facts: tuple[Fact, ...]
    tails: tuple[str, ...]
    probes: TextProbes


@dataclass(frozen=True, repr=False)
class Cases(Sequence[Case]):
    """What `read_cases` gives. A slice is `Cases` again, and one item is a `Case`."""

    cases: tuple[Case, ...]

    def __len__(self) -> int:
        return len(self.cases)

    @overload
    def __getitem__(self, index: int) -> Case: ...
    @overload
    def __getitem__(self, index: slice) -> Cases: ...
    def __getitem__(self, index: int | slice) -> Case | Cases:
        return Cases(self.cases[index]) if isinstance(index, slice) else self.cases[index]

    def __iter__(self) -> Iterator[Case]:
        return iter(self.cases)

    def __repr__(self) -> str:
        first = "".join(f": {case.facts[0]} -> {case.tails[0]}, ..." for case in self.cases[:1])
        return f"Cases({len(self):,}{first})"

    @property
    def facts(self) -> list[Fact]:
        """Each fact once. If cases give it different tails, the last holds, with a warning."""
        return [fact for fact, _, _ in self._edits]

    @property
    def tails(self) -> list[str]:
        """The new tail of each of `facts`."""
        return [tail for _, tail, _ in self._edits]

    @cached_property
    def _edits(self) -> list[tuple[Fact, str, str]]:
        edits: dict[tuple[str, str], tuple[Fact, str, str]] = {}
        overruled = []
        for case in self:
            for fact, tail in zip(case.facts, case.tails, strict=True):
                _, earlier, name = edits.get((fact.head, fact.relation), (fact, tail, ""))
                if earlier != tail:
                    overruled.append(f"{name} by {case.name}")
                edits[fact.head, fact.relation] = fact, tail, case.name
        if overruled:
            warnings.warn(
                f"{len(overruled):,} case(s) are overruled by a later one that gives the same fact "
                f"another tail: {', '.join(overruled[:10])}.",
                stacklevel=4,
            )
        return list(edits.values())
