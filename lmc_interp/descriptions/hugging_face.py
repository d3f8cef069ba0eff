"""The description of a Hugging Face causal model, which is hooked as it is.

TransformerLens's adapters know the module names of some 150 families. Only their maps are read:
booting a bridge would rewrite the model.
"""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import nn
lazy from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
lazy from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_config_from_hf

from lmc_interp.descriptions.description import Description
from lmc_interp.descriptions.layer_parts import guessed_parts, listed_layers, mapped_parts
from lmc_interp.descriptions.traced import describe_traced, forward_of
from lmc_interp.descriptions.tracing import trace


def describe_hugging_face(model: Any) -> Description:
    """Each call of a decoder layer is a layer, so a model that loops has a site for each call."""
    name = type(model).__name__
    if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise ValueError(
            f"{name} is not a causal language model. Load it with AutoModelForCausalLM."
        )
    forward = forward_of(model)
    run, stacks = trace(model, forward), _mapped_stacks(model)
    blocks = {c.path: block for c in run.calls if (block := stacks.get(c.path.rpartition(".")[0]))}
    if blocks:
        description = describe_traced(
            model,
            forward,
            run,
            blocks,
            lambda layer, _: mapped_parts(blocks[layer.path], layer.path),
        )
    else:
        paths = listed_layers(model, run.calls, run)
        if not paths:
            raise ValueError(f"No layers were found in {name}. Name one with `looped`.")
        description = describe_traced(model, forward, run, paths, guessed_parts)
    inner = (model.base_model_prefix,) if model.base_model_prefix in model._modules else ()
    return replace(description, entrances=("", *inner))


def _mapped_stacks(model: nn.Module) -> dict[str, Any]:
    """The adapter's entry for each list of layers, by its path. Empty without an adapter."""
    for name in (kind.__name__ for kind in type(model).__mro__):
        if name in SUPPORTED_ARCHITECTURES:
            cfg = build_bridge_config_from_hf(deepcopy(model.config), name, name, torch.float32)
            adapter: Any = SUPPORTED_ARCHITECTURES[name](cfg)
            entries = adapter.component_mapping.values()
            return {entry.name: entry for entry in entries if entry.is_list_item}
    return {}
