"""Bringing a model from elsewhere, and asking what any model has."""

from dataclasses import replace
from typing import Any

import pandas as pd
from torch import Tensor, nn

from lmc_interp.data.queries import Queries, QueriesLike
from lmc_interp.descriptions.known import forget_descriptions
from lmc_interp.descriptions.traced import Readout
from lmc_interp.descriptions.views import Model, is_instance, own_tokenizer, view_of
from lmc_interp.descriptions.wrapped import Looped, Wrapped
from lmc_interp.errors import unknown
from lmc_interp.site_listing import list_sites


def wrap(model: nn.Module, tokenizer: Any = None) -> Wrapped:
    """Pair a Hugging Face causal model with its tokenizer, so that queries can be text.

    The model is not changed or copied. It is run on a few tokens, to check which sites it has.

    Args:
        model: Such as `AutoModelForCausalLM` gives.
        tokenizer: By default the one that lies where the model came from, if there is one.

    Returns:
        A model for any function here, with `.model` and `.tokenizer`.
    """
    if not is_instance(model, "transformers", "PreTrainedModel"):
        raise TypeError(
            f"`wrap` takes a Hugging Face causal model, not {type(model).__name__}. For any other "
            "module, name its layer with `looped`."
        )
    wrapped = Wrapped(model, own_tokenizer(model) if tokenizer is None else tokenizer)
    view_of(wrapped)
    return wrapped


def looped(
    model: nn.Module, repeating: str, *, tokenizer: Any = None, readout: Readout | None = None
) -> Looped:
    """Give each call of a model's repeating module its own sites.

    `Site("resid_pre", step=s)` is what call `s` gets, and `Site("resid", step=s)` what it gives.

    Args:
        model: Takes token ids [batch, pos], and an `attention_mask` if lengths are to differ.
        repeating: The module's name, as in `model.named_modules()`. Its first argument and its
            (first) output are [batch, pos, d_model].
        tokenizer: For text prompts. The answer is read at a prompt's mask token if it has one,
            and else at its last token.
        readout: From the model's output to [batch, pos, d_vocab]; by default its `logits`, or
            its first element.

    Returns:
        A model for any function here, with the original as `.model`.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    if repeating not in modules:
        raise unknown("module", repeating, modules)
    forget_descriptions(model)  # Its number of steps may have been changed.
    draft = Looped(model, tokenizer, repeating, readout, n_steps=0)
    return replace(draft, n_steps=view_of(draft).description.n_steps)


def queries(model: Model, source: QueriesLike, *, mask: Tensor | None = None) -> Queries:
    """Tokenise prompts or facts as a model would, to see their tokens or to pair them.

    Args:
        model: The model.
        source: As for `run`.
        mask: For a language model's token ids, 0 at their padding.

    Returns:
        `Queries`.
    """
    if mask is not None:
        source = {"input_ids": source, "attention_mask": mask}
    return view_of(model).task.queries(source)


def site_table(model: Model) -> pd.DataFrame:
    """List the sites that a model has.

    Returns:
        A row for each component, with its hook name, layers, steps and further axes.
    """
    description = view_of(model).description
    axes = {name: point.axes for name, point in description.points.items()}
    return list_sites(axes, description.n_layers, description.layers_per_step)
