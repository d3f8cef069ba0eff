"""Export to a `TransformerBridge`, for the few TransformerLens tools that insist on one."""

from copy import deepcopy

lazy from transformer_lens.model_bridge import TransformerBridge

from lmc_interp.architectures.transformer import Transformer
lazy from lmc_interp.architectures.bridge import Adapter, Bridge

# The adapter's name in the entry-point group `transformer_lens.architectures`.
ARCHITECTURE = "LMCTransformer"


def to_bridge(model: Transformer) -> TransformerBridge:
    """Use one of this library's models where a `TransformerBridge` is needed.

    Returns:
        A `TransformerBridge` around a copy of the model. It takes token ids, and is slower.
    """
    model.require_rebuildable("exported")
    cfg = deepcopy(model.cfg)
    cfg.architecture = ARCHITECTURE
    adapter = Adapter(cfg)
    copy = Transformer(model.config, model.kg, weights=model.copy_weights())
    adapter.prepare_model(copy)
    return Bridge(copy, adapter, tokenizer=None)
