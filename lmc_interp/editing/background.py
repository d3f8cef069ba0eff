"""The covariance C of a matrix's keys over all that the model should keep doing."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import safetensors.torch

from lmc_interp.atomic import replace_file
from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.description import Component
from lmc_interp.descriptions.view import View
from lmc_interp.editing.corpus import Cache, Corpus, corpus_blocks, own_text
from lmc_interp.editing.moments import Moment, no_moment, second_moments
from lmc_interp.errors import require_count

# The model writes this many tokens for each hidden unit of the matrix.
OWN_TOKENS_PER_UNIT, LEAST_OWN_TOKENS = 6, 16_384
# A first token's keys are huge and unlike all others. They get the share that they would have in
# texts of this length.
TYPICAL_TEXT_TOKENS = 1024


@dataclass(frozen=True)
class Background:
    """Where a language model's C comes from. Without a corpus, the model writes its own."""

    corpus: Corpus | None = None
    most_tokens: int = 100_000
    cache: Cache = field(default_factory=Cache)

    def __post_init__(self) -> None:
        require_count("corpus_tokens", self.most_tokens)

    def covariances(
        self, view: View, component: Component, layers: Sequence[int]
    ) -> dict[int, Moment]:
        """Each layer's mean over tokens. Those that are not in the cache share one pass."""
        blocks = self._blocks(view, component, layers[0])
        text = hashlib.sha256(blocks.tokens.numpy().tobytes()).hexdigest()
        files = {
            layer: self.cache.file(view, "key-moments-{}.safetensors", text, component, layer)
            for layer in layers
        }
        # What the first tokens give stands for the weights and any hooks.
        start = second_moments(view, component, layers, blocks[:1, :16], every_use=True)
        probes = {layer: moment.sum(dim=2).float().cpu() for layer, moment in start.items()}
        found = {}
        for layer, probe in probes.items():
            if files[layer].exists():
                stored = safetensors.torch.load(files[layer].read_bytes())
                if (stored["probe"] - probe).norm() <= 1e-4 * probe.norm():
                    found[layer] = stored["moment"]
        missing = [layer for layer in layers if layer not in found]
        for layer, moment in _measured(view, component, missing, blocks).items() if missing else ():
            found[layer] = moment.float().cpu()
            content = safetensors.torch.save({"moment": found[layer], "probe": probes[layer]})
            replace_file(files[layer], content)
        return found

    def _blocks(self, view: View, component: Component, layer: int) -> Queries:
        if self.corpus is not None:
            return corpus_blocks(view, self.corpus, self.most_tokens)
        width = no_moment(view, view.description.matrices[component][layer]).shape[1]
        count = min(self.most_tokens, max(LEAST_OWN_TOKENS, OWN_TOKENS_PER_UNIT * width))
        return corpus_blocks(view, own_text(view, count, self.cache), count)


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
