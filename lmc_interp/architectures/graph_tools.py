"""Refusing the TransformerLens tools whose graph of a model has only heads and MLPs.

They would leave out a memory's reads without a word, though those often matter most.
"""

from collections.abc import Callable, Iterable
from typing import Any

from lmc_interp.architectures.config import Config

_ATTRIBUTION = "transformer_lens.tools.analysis.attribution_patching"


def lacks_nodes(config: Config) -> bool:
    """Whether anything but the embeddings, heads and MLPs writes to the residual."""
    return config.has_memory or config.loop is not None


def missing_node() -> NotImplementedError:
    """The error for such a tool on such a model."""
    return NotImplementedError(
        "TransformerLens's graph of a model has no node for the memory or for a loop of your own, "
        "so its attribution patching, faithfulness and path patching would leave them out. Use "
        "`sweep` with `patch`."
    )


def refuse_attribution(config: Config, hooks: Iterable[tuple[Any, Callable[..., Any]]]) -> None:
    """Refuse the hooks of `attribution_patch`, which asks a model nothing before it adds them.

    Its helper `cache_activation_and_gradient` is still allowed on any other set of hook points.
    """
    names = {name for name, hook in hooks if getattr(hook, "__module__", "") == _ATTRIBUTION}
    parts = ("attn.hook_z", "hook_mlp_out")
    nodes = {f"blocks.{layer}.{part}" for layer in range(config.n_layers) for part in parts}
    if lacks_nodes(config) and names == {"hook_embed", *nodes}:
        raise missing_node()
