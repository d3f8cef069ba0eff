"""Gaussian noise as the source of a patch."""

import zlib
from dataclasses import dataclass
from numbers import Integral

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from lmc_interp.data.queries import Queries
from lmc_interp.devices import sent_like
from lmc_interp.engine.action import Firing, Targets
from lmc_interp.engine.place import Activations, Place
from lmc_interp.engine.rows import Rows
from lmc_interp.errors import require_one_each
from lmc_interp.interventions.replacing import Basis, Replace
from lmc_interp.sites import PerQuery


@dataclass(frozen=True)
class Noise:
    """The activation itself plus Gaussian noise. Made by `noise`."""

    std: float
    seed: int | PerQuery

    def __post_init__(self) -> None:
        if not 0 <= self.std < float("inf"):
            raise ValueError(f"The noise's standard deviation must be 0 or more, not {self.std}.")
        if not isinstance(self.seed, Integral | PerQuery):
            raise TypeError(
                f"A seed is a whole number, not {self.seed!r}. For several samples, sweep over "
                "'seed', or give each query its own with per_query(seeds)."
            )


def noise(std: float, seed: int | PerQuery = 0) -> Noise:
    """Add Gaussian noise to an activation, as in causal tracing.

    One seed gives a query the same noise in whatever batch it runs, and however often it is there.
    For several samples, sweep `over={"seed": range(10)}`, or give `per_query(seeds)`.

    Returns:
        A source for `patch`.
    """
    return Noise(std, seed)


@dataclass(frozen=True, eq=False)
class AddNoise(Replace):
    """Noise that depends only on the seed, the hook point, the query and the position."""

    noise: Noise

    @classmethod
    def of(cls, place: Place, basis: Basis, noise: Noise) -> AddNoise:
        """At attention's keys it is drawn for the query alone, and elsewhere for answers too."""
        return cls(place if "key" in place.axes else place.with_answers, basis, noise)

    def new_values(self, old: Activations, targets: Targets, firing: Firing) -> Activations:
        # The variants of a sweep ask for the same tokens again and again.
        drawn = targets.rows.memo.setdefault(self, {})
        wanted = list(zip(targets.row.tolist(), targets.position(self.place).tolist(), strict=True))
        if missing := [token for token in wanted if token not in drawn]:
            drawn |= zip(missing, self._drawn(targets.rows, missing), strict=True)
        whole = sent_like(torch.stack([drawn[token] for token in wanted]), old)
        return old + self.noise.std * self.place.take(whole, targets.query)

    def check(self, queries: Queries) -> None:
        super().check(queries)
        if isinstance(self.noise.seed, PerQuery):
            require_one_each(len(self.noise.seed.values), "seeds", len(queries))

    def alike(self, rows: Rows) -> Int[Tensor, " row"]:
        return rows.index

    def _drawn(self, rows: Rows, tokens: list[tuple[int, int]]) -> list[Tensor]:
        """Noise for all the features of these rows and positions, whichever the site selects."""
        queries, lengths, seed = rows.by_position.tolist(), rows.lengths.tolist(), self.noise.seed
        seeds = seed.values[rows.index].tolist() if isinstance(seed, PerQuery) else None
        generator, drawn = torch.Generator(), []
        for row, position in tokens:
            own = int(seed) if seeds is None else seeds[row]  # type: ignore[arg-type]
            key = (own, self.place.point.name, position, queries[row][: lengths[row]])
            generator.manual_seed(zlib.crc32(repr(key).encode()))
            shape = [size or lengths[row] for size in self.place.axes.values()]
            padding = rows.width - lengths[row] if "key" in self.place.axes else 0
            drawn.append(F.pad(torch.randn(shape, generator=generator), (padding, 0)))
        return drawn
