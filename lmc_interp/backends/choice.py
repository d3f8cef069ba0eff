"""Which backend a model needs."""

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.backends.base import Backend, Model
from lmc_interp.backends.bridge import BridgeBackend
from lmc_interp.backends.looped import Looped, LoopedBackend
from lmc_interp.backends.native import NativeBackend
from lmc_interp.data.queries import Queries, QueriesLike


def backend_of(model: Model) -> Backend:
    """The engine's view of a model, for the length of one call."""
    if isinstance(model, Transformer):
        return NativeBackend(model)
    if isinstance(model, Looped):
        return LoopedBackend(model)
    from transformer_lens.model_bridge import TransformerBridge  # Slow to import.

    if isinstance(model, TransformerBridge):
        return BridgeBackend(model)
    raise TypeError(
        "Expected a model from `load`, `build`, `train` or `looped`, or a TransformerBridge, not "
        f"{type(model).__name__}."
    )


def queries(model: Model, source: QueriesLike) -> Queries:
    """A model's `Queries` for strings or token ids, to see their tokens or to pair them."""
    return backend_of(model).queries(source)
