"""Facts by name."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Fact:
    """One edge of a graph, by name.

    For a language model the relation is a prompt with "{}" in the head's place.
    """

    head: str
    relation: str
    tail: str

    def __str__(self) -> str:
        return f"{self.query} {self.tail.strip()}"

    @property
    def query(self) -> str:
        """The atomic query that the tail answers."""
        if "{}" in self.relation:
            return self.relation.replace("{}", self.head)
        return f"{self.head} {self.relation}"


def listed_facts(facts: Fact | Iterable[Fact]) -> tuple[Fact, ...]:
    """One fact or many, checked to be facts."""
    listed = (facts,) if isinstance(facts, Fact | str) else tuple(facts)
    if not listed:
        raise ValueError("There are no facts; give at least one.")
    for fact in listed:
        if not isinstance(fact, Fact):
            raise TypeError(f"Expected a Fact, such as `kg.facts[0]`, not {fact!r}.")
    return listed
