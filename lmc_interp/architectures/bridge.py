"""The adapter through which TransformerLens wraps our models in a `TransformerBridge`."""

from typing import Any

from torch import nn
from transformer_lens import ActivationCache, TransformerBridgeConfig
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.architecture_adapter import ArchitectureAdapter
from transformer_lens.model_bridge.generalized_components import (
    BlockBridge,
    EmbeddingBridge,
    NormalizationBridge,
    PosEmbedBridge,
    UnembeddingBridge,
)

from lmc_interp.architectures.cache import Cache
from lmc_interp.architectures.graph_tools import refuse_attribution


class OwnHooksBlock(BlockBridge):
    """Shows a block's own parts and hook points, where a stock bridge would wrap each anew."""

    hook_aliases: dict[str, Any] = {}  # noqa: RUF012 - as the base class declares it.

    def set_original_component(self, original_component: nn.Module) -> None:
        super().set_original_component(original_component)
        for name, child in original_component.named_children():
            self._modules[name] = child
            if isinstance(child, HookPoint):
                self._register_hook(name, child)


class Adapter(ArchitectureAdapter):
    """Maps any of our configs to a bridge's components."""

    supports_fold_ln = False

    def __init__(self, cfg: TransformerBridgeConfig) -> None:
        super().__init__(cfg)
        self.component_mapping = {
            "embed": EmbeddingBridge(name="embed"),
            "pos_embed": PosEmbedBridge(name="pos_embed"),
            "blocks": OwnHooksBlock(name="blocks", config=self.cfg),
            "ln_final": NormalizationBridge(name="ln_final", config=self.cfg),
            "unembed": UnembeddingBridge(name="unembed"),
        }

    def prepare_model(self, hf_model: Any) -> None:
        for module in hf_model.modules():
            if hasattr(module, "cfg"):
                module.cfg = self.cfg
        for hook_point in hf_model.hook_points():
            hook_point.name = None  # The bridge names only those without a name.


class Bridge(TransformerBridge):
    """A bridge whose caches decompose the residual with the memory's reads."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # The stock bridge resumes through Hugging Face's `inputs_embeds`, which we do not take.
        if kwargs.get("start_at_layer") is not None:
            return self.original_model(*args, **kwargs)
        return super().forward(*args, **kwargs)

    def hooks(self, fwd_hooks: Any = (), *args: Any, **kwargs: Any) -> Any:
        model: Any = self.original_model
        refuse_attribution(model.config, fwd_hooks)
        return super().hooks(fwd_hooks, *args, **kwargs)

    def run_with_cache(self, *args: Any, **kwargs: Any) -> Any:
        output, cache = super().run_with_cache(*args, **kwargs)
        if isinstance(cache, ActivationCache):
            cache = Cache.of(cache, self.original_model)
        return output, cache
