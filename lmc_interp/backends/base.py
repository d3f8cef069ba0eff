"""The engine's view of any model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.weights import Weights
from lmc_interp.backends.place import Place
from lmc_interp.backends.resolve import feature_sizes, hooks_of, with_plain_features
from lmc_interp.backends.rows import Rows
from lmc_interp.data.facts import Fact
from lmc_interp.data.graph import KnowledgeGraph
from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.sites import Site, as_site

# A `Transformer`, a `TransformerBridge` or a `Looped`.
Model = Any
Hook = Callable[[nn.Module, tuple[Any, ...], Any], Any]
# Told the tokens of a call, which of them are not padding, and whether earlier ones are cached.
CallListener = Callable[[Int[Tensor, "row pos"], Bool[Tensor, "row pos"], bool], None]
BakedEdits = tuple[tuple[str, str, str], ...]


class Backend(ABC):
    """A model for the length of one call. What a kind of model cannot do is an error that says so.

    Attributes:
        config: Its layers and steps. Every layer of another library's model is a step.
        vocabulary: No queries, of the model's graph or tokenizer.
        memo: Results that the call's interventions may share, such as means.
    """

    kind: str
    config: Config
    vocabulary: Queries
    d_vocab: int
    device: torch.device
    dtype: torch.dtype
    baked_edits: BakedEdits = ()

    def __init__(self, model: Model) -> None:
        self.model = model
        self.memo: dict[Hashable, Any] = {}

    @property
    def kg(self) -> KnowledgeGraph | None:
        """The graph that the model learnt, if any."""
        return self.vocabulary.kg

    @property
    def graph(self) -> KnowledgeGraph:
        """`kg`, for code that cannot do without one."""
        if self.kg is None:
            raise ValueError("This needs a model with a knowledge graph, and this one has none.")
        return self.kg

    @abstractmethod
    def queries(self, source: QueriesLike) -> Queries:
        """Queries that are known to fit the model."""

    def is_token(self, tokens: Int[Tensor, "row pos"]) -> Bool[Tensor, "row pos"]:
        """False at the padding of a batch of token ids."""
        return self.vocabulary.like(tokens).is_token

    @abstractmethod
    def tokens(self, names: Sequence[str], after: Queries) -> Int[Tensor, " query"]:
        """The one token that each name is, as the answer to its query."""

    @abstractmethod
    def asking(self, facts: Sequence[Fact]) -> Queries:
        """The direct query of each fact."""

    @property
    @abstractmethod
    def hook_names(self) -> Collection[str]:
        """The hook points, under TransformerLens's names."""

    @abstractmethod
    def hook_name(self, name: str) -> str:
        """The hook point that a name stands for. One that cannot fire is an error."""

    @abstractmethod
    def axes_of(self, hook: str) -> dict[str, int]:
        """The axes of an activation after batch and position. "key" has no fixed size."""

    @abstractmethod
    def stage_of(self, module: str) -> int:
        """A number that rises along the forward pass."""

    def places(self, site: Site | str) -> list[Place]:
        """The hook points that a site covers. A site that does not exist is an error."""
        site = as_site(site)
        hooks = hooks_of(self, site)
        axes = self.axes_of(next(iter(hooks)))
        site = with_plain_features(site, feature_sizes(self.config, axes))
        return [Place(site, name, self.stage_of(name), axes, mask) for name, mask in hooks.items()]

    @property
    @abstractmethod
    def is_watched(self) -> bool:
        """Whether anybody else's hooks, or nnsight, are on the model."""

    def columns(self, rows: Rows) -> Int[Tensor, "row pos"]:
        """Where each position of each query lies in the batch that the model is given."""
        return (torch.arange(rows.width, device=self.device) - rows.lengths[:, None]) % rows.width

    @abstractmethod
    def forward(
        self, queries: Queries, hooks: Sequence[tuple[str, Hook]], last_stage: int | None = None
    ) -> Float[Tensor, "row d_vocab"] | None:
        """The answer logits under these hooks. With a last stage, the pass may end there."""

    @abstractmethod
    def numbers_per_token(self, width: int) -> int:
        """How many numbers a token needs at the widest moment of a pass."""

    def following(
        self, listener: CallListener, hooks: Iterable[tuple[str, Hook]]
    ) -> AbstractContextManager[None]:
        """Hooks that stay on for the user's own calls, each of which the listener hears first."""
        raise self.unsupported("`applied`")

    @property
    def weights(self) -> Weights:
        """The parameters under our names, with projections as [d_in, d_out]."""
        raise self.unsupported("Lesions and edits")

    def substituted(self, weights: Weights) -> AbstractContextManager[None]:
        """Other tensors in place of some parameters, which themselves are left untouched."""
        raise self.unsupported("Lesions and edits")

    def rebuilt(self, weights: Weights, edits: BakedEdits) -> Model:
        """A copy of the model, without hooks, in which some weights are replaced."""
        raise self.unsupported("`bake`")

    @property
    def embedding(self) -> Float[Tensor, "d_vocab d_model"]:
        """The vector with which each token enters."""
        raise self.unsupported("Noise scaled to the embeddings")

    @property
    def unembedding(self) -> Float[Tensor, "d_vocab d_model"]:
        """Each token's row of the output matrix, without the final gain."""
        raise self.unsupported("Edits and answer directions")

    def lens(self, resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_vocab"]:
        """The logits of a residual, without calling anybody's hook."""
        raise self.unsupported("The logit lens")

    def unsupported(self, what: str) -> Exception:
        """The error for something that this kind of model cannot do."""
        return NotImplementedError(f"{what} cannot be used on {self.kind}.")
