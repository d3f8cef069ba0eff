"""Names to token ids and back."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice

from lmc_interp.errors import unknown

SPECIAL_TOKENS = ("<pad>", "<eos>")


class Vocabulary:
    """Entities, then relations, then two special tokens.

    Entities come first, so `logits[..., :n_entities]` are the candidate answers. An entity and a
    relation may share a name: a query's first name is then the entity, and any other the relation.
    """

    def __init__(self, entities: Iterable[str], relations: Iterable[str]) -> None:
        self.entities = tuple(entities)
        self.relations = tuple(relations)
        self.names = self.entities + self.relations + SPECIAL_TOKENS
        self.n_entities = len(self.entities)
        self.pad = len(self.names) - len(SPECIAL_TOKENS)
        self._entities = _numbered(self.entities, 0)
        self._relations = _numbered(self.relations, self.n_entities)
        self._others = _numbered(SPECIAL_TOKENS, self.pad) | self._relations

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Vocabulary({self.n_entities} entities, {len(self.relations)} relations)"

    def token(self, name: str) -> int:
        """The id of any name."""
        token = self._entities.get(name, self._others.get(name))
        if token is None:
            raise unknown("token", name, self.names)
        return token

    def entity(self, name: str) -> int:
        """The id of an entity; any other name is an error."""
        if name not in self._entities:
            raise unknown("entity", name, self.entities)
        return self._entities[name]

    def encode(self, query: str | Sequence[str]) -> list[int]:
        """The ids of a query, given as space-separated names or a sequence of names."""
        names = self._names_in(query) if isinstance(query, str) else query
        if not names:
            raise ValueError("A query is empty; it needs at least one name.")
        later = [self._relations.get(name) or self.token(name) for name in names[1:]]
        return [self.token(names[0]), *later]

    def encode_fact(self, head: str, relation: str, tail: str) -> list[int]:
        """The ids of a fact's three names."""
        return [*self.encode((head, relation)), self.token(tail)]

    def decode(self, tokens: Iterable[int]) -> list[str]:
        """The names of token ids."""
        return [self.names[token] for token in tokens]

    @cached_property
    def _has_spaces(self) -> bool:
        return any(name.split() != [name] for name in self.names)

    def _names_in(self, query: str) -> Sequence[str]:
        if not self._has_spaces or not query.strip():
            return query.split()
        readings = list(islice(self._readings(query.strip(), self._entities), 2))
        if len(readings) != 1:
            found = " or ".join(map(str, readings)) or "no entity followed by relations"
            raise ValueError(f"{query!r} reads as {found}. Give its names as a tuple.")
        return readings[0]

    def _readings(self, text: str, first: dict[str, int]) -> Iterator[tuple[str, ...]]:
        """Every way to cut the text, at spaces, into one of `first` and then relations."""
        if text in first:
            yield (text,)
        for cut, character in enumerate(text):
            if character == " " and text[:cut] in first:
                for rest in self._readings(text[cut + 1 :], self._relations):
                    yield (text[:cut], *rest)


def _numbered(names: Sequence[str], start: int) -> dict[str, int]:
    tokens = {name: token for token, name in enumerate(names, start)}
    if len(tokens) < len(names):
        [(name, _)] = Counter(names).most_common(1)
        raise ValueError(f"{name!r} names two tokens; every name must be distinct.")
    return tokens
