"""Names to token ids and back."""

from collections import Counter
from collections.abc import Iterable, Sequence

from lmc_interp.errors import unknown

SPECIAL_TOKENS = ("<pad>", "<eos>")


class Vocabulary:
    """Entities, then relations, then two special tokens.

    Entities come first, so `logits[..., :n_entities]` are the candidate answers.
    """

    def __init__(self, entities: Iterable[str], relations: Iterable[str]) -> None:
        self.entities = tuple(entities)
        self.relations = tuple(relations)
        self.names = self.entities + self.relations + SPECIAL_TOKENS
        self.n_entities = len(self.entities)
        self._ids = {name: token for token, name in enumerate(self.names)}
        if len(self._ids) < len(self.names):
            [(name, _)] = Counter(self.names).most_common(1)
            raise ValueError(f"{name!r} names two tokens; every name must be distinct.")
        self.pad = self._ids["<pad>"]

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Vocabulary({self.n_entities} entities, {len(self.relations)} relations)"

    def token(self, name: str) -> int:
        """The id of any name."""
        if name not in self._ids:
            raise unknown("token", name, self.names)
        return self._ids[name]

    def entity(self, name: str) -> int:
        """The id of an entity; any other name is an error."""
        if self._ids.get(name, self.pad) >= self.n_entities:
            raise unknown("entity", name, self.entities)
        return self._ids[name]

    def encode(self, query: str | Sequence[str]) -> list[int]:
        """The ids of a query, given as space-separated names or a sequence of names."""
        names = query.split() if isinstance(query, str) else query
        if not names:
            raise ValueError("A query is empty; it needs at least one name.")
        return [self.token(name) for name in names]

    def decode(self, tokens: Iterable[int]) -> list[str]:
        """The names of token ids."""
        return [self.names[token] for token in tokens]
