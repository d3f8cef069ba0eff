"""Statistics of the text on which a language model should stay as it is, and their cache."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path

import safetensors.torch
from torch import Tensor

from lmc_interp.atomic import replace_file
from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.description import Component, Point
from lmc_interp.descriptions.view import View
from lmc_interp.editing.corpus import Cache, Corpus, corpus_blocks, own_text
from lmc_interp.editing.moments import Moment, no_moment, second_moments
from lmc_interp.editing.sensitivity import Square, fisher_matrix
from lmc_interp.errors import require_count

# The model writes this many tokens for each hidden unit of the matrix.
OWN_TOKENS_PER_UNIT, LEAST_OWN_TOKENS = 6, 16_384
# A first token's keys are huge and unlike all others. They get the share that they would have in
# texts of this length.
TYPICAL_TEXT_TOKENS = 1024
FISHER_TOKENS_PER_UNIT, LEAST_FISHER_TOKENS = 4, 4096
PROBE_TOKENS = 16


@dataclass(frozen=True)
class Background:
    """Where the statistics come from. Without a corpus, the model writes its own."""

    corpus: Corpus | None = None
    most_tokens: int = 100_000
    cache: Cache = field(default_factory=Cache)

    def __post_init__(self) -> None:
        require_count("corpus_tokens", self.most_tokens)

    def covariances(
        self, view: View, component: Component, layers: Sequence[int]
    ) -> dict[int, Moment]:
        """Each layer's C, a mean over tokens. Those that are not in the cache share one pass."""
        blocks = self._blocks(view, component, layers[0])
        start = second_moments(view, component, layers, blocks[:1, :PROBE_TOKENS], every_use=True)
        entries = {
            layer: self._entry(view, "key-moments", blocks, start[layer], component, layer)
            for layer in layers
        }
        found = {n: kept for n, entry in entries.items() if (kept := entry.read()) is not None}
        if missing := [layer for layer in layers if layer not in found]:
            for layer, moment in _measured(view, component, missing, blocks).items():
                found[layer] = entries[layer].write(moment)
        return found

    def fisher(self, view: View, component: Component, point: Point) -> Square | None:
        """That of a point, over the start of the text. None unless the model can predict it."""
        assert point.layer is not None
        blocks = self._blocks(view, component, point.layer)
        if not view.description.is_causal or blocks.tokens.shape[1] < 3:
            return None
        count = max(LEAST_FISHER_TOKENS, FISHER_TOKENS_PER_UNIT * view.description.d_model)
        blocks = blocks[: ceil(count / blocks.tokens.shape[1])]
        start = fisher_matrix(view, point, blocks[:1, :PROBE_TOKENS])
        entry = self._entry(view, "fisher", blocks, start, point.name)
        kept = entry.read()
        return entry.write(fisher_matrix(view, point, blocks)) if kept is None else kept

    def _entry(self, view: View, kind: str, blocks: Queries, start: Tensor, *key: object) -> _Entry:
        text = hashlib.sha256(blocks.tokens.numpy().tobytes()).hexdigest()
        file = self.cache.file(view, kind + "-{}.safetensors", text, *key)
        return _Entry(file, start.diagonal(dim1=-2, dim2=-1).float().cpu().contiguous())

    def _blocks(self, view: View, component: Component, layer: int) -> Queries:
        if self.corpus is not None:
            return corpus_blocks(view, self.corpus, self.most_tokens)
        width = no_moment(view, view.description.matrices[component][layer]).shape[1]
        count = min(self.most_tokens, max(LEAST_OWN_TOKENS, OWN_TOKENS_PER_UNIT * width))
        return corpus_blocks(view, own_text(view, count, self.cache), count)


@dataclass(frozen=True, eq=False)
class _Entry:
    """A statistic's file in the cache.

    Attributes:
        probe: From the same statistic of the text's first tokens. It stands for the weights and
            any hooks, so that a changed model is not given another's statistic.
    """

    file: Path
    probe: Tensor

    def read(self) -> Tensor | None:
        if not self.file.exists():
            return None
        stored = safetensors.torch.load(self.file.read_bytes())
        is_ours = (stored["probe"] - self.probe).norm() <= 1e-4 * self.probe.norm()
        return stored["statistic"] if is_ours else None

    def write(self, statistic: Tensor) -> Tensor:
        """Gives it back as `read` will."""
        statistic = statistic.float().cpu()
        replace_file(
            self.file, safetensors.torch.save({"statistic": statistic, "probe": self.probe})
        )
        return statistic


def _measured(
    view: View, component: Component, layers: list[int], blocks: Queries
) -> dict[int, Moment]:
    moments = second_moments(view, component, layers, blocks, every_use=True)
    if view.description.is_causal and blocks.tokens.shape[1] > 1:
        surplus = 1 - blocks.tokens.shape[1] / TYPICAL_TEXT_TOKENS
        first = second_moments(view, component, layers, blocks[:, :1], every_use=True)
        for layer, moment in moments.items():
            moment.sub_(first[layer], alpha=surplus)
    return {layer: moment.div_(blocks.tokens.numel()) for layer, moment in moments.items()}
