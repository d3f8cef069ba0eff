"""Facts, and chains of two, by name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

SLOT = "{}"


@dataclass(frozen=True, slots=True)
class Fact:
    """A head, a relation and a tail. It can be given wherever a query is asked for.

    For a language model the relation is a prompt with "{}" in the head's place.

    Attributes:
        aliases: Other spellings of the tail, which count as right too.
    """

    head: str
    relation: str
    tail: str
    aliases: Sequence[str] = field(default=(), repr=False, kw_only=True)

    def __post_init__(self) -> None:
        aliases = (self.aliases,) if isinstance(self.aliases, str) else tuple(self.aliases)
        object.__setattr__(self, "aliases", aliases)

    def __str__(self) -> str:
        return f"{self.query} {self.tail.strip()}"

    @property
    def query(self) -> str:
        """The atomic query that the tail answers."""
        if SLOT in self.relation:
            return self.relation.replace(SLOT, self.head)
        return f"{self.head} {self.relation}"

    @property
    def answers(self) -> tuple[str, ...]:
        """The tail, and then its aliases."""
        return (self.tail, *self.aliases)


@dataclass(frozen=True, slots=True)
class Chain:
    """A 2-hop query: it asks for the second fact, whose head is the tail of the first.

    Attributes:
        mention: For a language model, the words that stand for the first fact's tail, with "{}"
            for its head: "the country of {}". They fill the "{}" of the second fact's prompt.
    """

    first: Fact
    second: Fact
    mention: str | None = None

    def __post_init__(self) -> None:
        if self.second.head.strip() not in map(str.strip, self.first.answers):
            raise ValueError(
                f"These facts form no chain: the first leads to {self.first.tail!r}, and the "
                f"second starts at {self.second.head!r}."
            )

    def __str__(self) -> str:
        return str(self.as_fact)

    @property
    def as_fact(self) -> Fact:
        """Both hops as one relation, from the first head to the second tail."""
        relation = f"{self.first.relation} {self.second.relation}"
        if self.mention is not None:
            relation = self.second.relation.replace(SLOT, self.mention)
        return Fact(self.first.head, relation, self.second.tail, aliases=self.second.aliases)


def fact_of(asked: Fact | Chain) -> Fact:
    """A fact itself, or a chain as one."""
    return asked.as_fact if isinstance(asked, Chain) else asked


def listed_facts(facts: Fact | Iterable[Fact]) -> tuple[Fact, ...]:
    """One fact or many, checked to be facts."""
    listed = (facts,) if isinstance(facts, Fact | str) else tuple(facts)
    if not listed:
        raise ValueError("There are no facts; give at least one.")
    for fact in listed:
        if not isinstance(fact, Fact):
            raise TypeError(f"Expected a Fact, such as `kg.facts[0]`, not {fact!r}.")
    return listed
