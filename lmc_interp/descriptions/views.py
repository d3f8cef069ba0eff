"""From whatever a user brings to a `View`. No other module tells kinds of model apart."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
lazy from transformers import AutoTokenizer

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.descriptions.bridge import describe_bridge, encode_as_bridge, root_of_bridge
from lmc_interp.descriptions.hugging_face import describe_hugging_face
from lmc_interp.descriptions.known import (
    checked_description,
    inherit_descriptions,
    stock_description,
)
from lmc_interp.descriptions.looped import describe_looped
from lmc_interp.descriptions.native import describe_native
from lmc_interp.descriptions.observers import is_observed
from lmc_interp.descriptions.twin import independent_copy
from lmc_interp.descriptions.view import BakedEdits, View
from lmc_interp.descriptions.wrapped import Looped, Wrapped
from lmc_interp.modules import all_modules, module_at
from lmc_interp.tasks.graph import GraphTask
from lmc_interp.tasks.text import TextTask

# One of ours, a Hugging Face causal model, a `TransformerBridge`, an nnsight model, or what
# `wrap` or `looped` gives.
Model = Any
Weights = Mapping[str, Tensor]

# The attribute in which a baked copy of another library's model remembers its edits.
_BAKED_EDITS = "_lmc_interp_baked_edits"
_TOKENIZERS: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def view_of(model: Model) -> View:
    """The engine's view of a model, for the length of one call."""
    if isinstance(model, View):
        return model
    if isinstance(model, Transformer):
        return _of_native(model)
    if isinstance(model, Looped):
        return _of_looped(model)
    if isinstance(model, Wrapped):
        return _of_hugging_face(
            model.model, model.tokenizer, partial(Wrapped, tokenizer=model.tokenizer)
        )
    if is_instance(model, "transformers", "PreTrainedModel"):
        return _of_hugging_face(model, own_tokenizer(model), lambda copy: copy)
    if is_instance(model, "transformer_lens.model_bridge", "TransformerBridge"):
        return _of_bridge(model)
    if is_instance(model, "nnsight", "Envoy"):
        return view_of(_within_nnsight(model))
    raise TypeError(
        "Expected a model from `load`, `build`, `train`, `wrap` or `looped`, or a Hugging Face, "
        f"TransformerLens or nnsight model, not {type(model).__name__}."
    )


def is_instance(model: Any, package: str, name: str) -> bool:
    """`isinstance`, without the slow import: no instance exists before its package is loaded."""
    return package in sys.modules and isinstance(model, getattr(sys.modules[package], name))


def own_tokenizer(model: Any) -> Any:
    """The tokenizer that lies where a Hugging Face model came from, or None."""
    if model not in _TOKENIZERS:
        name, found = model.name_or_path, None
        with suppress(OSError, ValueError):
            found = AutoTokenizer.from_pretrained(name, trust_remote_code=False) if name else None
        # For a folder without one, transformers makes up a tokenizer of special tokens alone.
        is_real = found is not None and len(found) > len(found.all_special_ids)
        _TOKENIZERS[model] = found if is_real else None
    return _TOKENIZERS[model]


def _of_native(model: Transformer) -> View:
    modules = all_modules(model)
    if model.is_stock(modules):
        description = stock_description(model)
    else:
        settings = model.config, _flags(model.cfg)
        description = checked_description(model, model, modules, describe_native, settings=settings)

    def with_weights(weights: Weights, edits: BakedEdits) -> Transformer:
        is_changed = model.history.is_changed or bool(weights)
        history = replace(model.history, edits=edits, is_changed=is_changed)
        if description.is_trusted:
            own = {**model.copy_weights(), **weights}
            return Transformer(model.config, model.kg, weights=own, history=history)
        copy: Any = independent_copy(model, weights, shared=[model.kg])
        copy.history = history
        inherit_descriptions(copy, model)
        return copy

    d_vocab, n_ctx = description.d_vocab, model.config.n_ctx
    task = TextTask(None, d_vocab, n_ctx) if model.kg is None else GraphTask(model.kg, n_ctx)
    return View(model, description, task, is_observed(modules), model.history.edits, with_weights)


def _of_hugging_face(model: Any, tokenizer: Any, rewrap: Callable[[Any], Model]) -> View:
    modules = all_modules(model)
    if all(weight.is_meta for weight in model.parameters()):
        raise ValueError("This model's weights are not loaded. In nnsight, pass dispatch=True.")
    description = checked_description(
        model, model, modules, describe_hugging_face, settings=repr(vars(model.config))
    )
    if not description.is_causal:
        raise ValueError(
            f"{type(model).__name__} is not causal: its tokens see later ones. `looped` takes "
            "masked language models."
        )

    def with_weights(weights: Weights, edits: BakedEdits) -> Model:
        copy = _baked_copy(model, model, weights, edits)
        if model in _TOKENIZERS:
            _TOKENIZERS[copy] = _TOKENIZERS[model]
        return rewrap(copy)

    task = TextTask(
        tokenizer, description.d_vocab, description.most_tokens, stop_tokens=_stop_tokens(model)
    )
    return View(model, description, task, is_observed(modules), _baked_edits(model), with_weights)


def _of_bridge(bridge: Any) -> View:
    root = root_of_bridge(bridge)
    modules = all_modules(root)
    settings = bridge.compatibility_mode, _flags(bridge.cfg)
    description = checked_description(bridge, root, modules, describe_bridge, settings=settings)
    observed = is_observed(modules)

    def with_weights(weights: Weights, edits: BakedEdits) -> Model:
        if observed:
            raise ValueError("A copy of this bridge would keep its hooks. Remove them first.")
        return _baked_copy(bridge, root, weights, edits, part="bridge")

    task = TextTask(
        bridge.tokenizer,
        description.d_vocab,
        description.most_tokens,
        encode=partial(encode_as_bridge, bridge),
        stop_tokens=_stop_tokens(bridge.original_model),
    )
    return View(root, description, task, observed, _baked_edits(bridge), with_weights)


def _of_looped(looped: Looped) -> View:
    model, modules = looped.model, all_modules(looped.model)
    describe = partial(describe_looped, repeating=looped.repeating, readout=looped.readout)
    description = checked_description(
        model, model, modules, describe, reading=(looped.repeating, looped.readout)
    )

    def with_weights(weights: Weights, edits: BakedEdits) -> Looped:
        return replace(looped, model=_baked_copy(model, model, weights, edits))

    task = TextTask(
        looped.tokenizer,
        description.d_vocab,
        description.most_tokens,
        answers_at_mask=True,
    )
    return View(model, description, task, is_observed(modules), _baked_edits(model), with_weights)


def _within_nnsight(envoy: Any) -> Model:
    if envoy._edits:
        raise ValueError("This nnsight model has edits, which act only in its own traces.")
    tokenizer = vars(envoy).get("tokenizer")
    return envoy._module if tokenizer is None else Wrapped(envoy._module, tokenizer)


def _stop_tokens(model: Any) -> list[int | None]:
    """A chat model may end its turn with another token than its tokenizer's."""
    stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return stops if isinstance(stops, list) else [stops]


def _flags(cfg: Any) -> dict[str, Any]:
    """The switches with which TransformerLens turns further hook points on."""
    return {name: value for name, value in vars(cfg).items() if name.startswith("use_")}


def remember_edits(model: nn.Module, edits: BakedEdits) -> None:
    """Note on a model that the library has made or loaded which edits its weights hold."""
    vars(model)[_BAKED_EDITS] = edits


def _baked_edits(model: nn.Module) -> BakedEdits:
    return vars(model).get(_BAKED_EDITS, ())


def _baked_copy(
    model: nn.Module, root: nn.Module, weights: Weights, edits: BakedEdits, part: str = ""
) -> nn.Module:
    copy = module_at(independent_copy(root, weights), part)
    remember_edits(copy, edits)
    inherit_descriptions(copy, model)
    return copy
