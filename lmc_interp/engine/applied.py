"""Interventions that act on the user's own calls, for the length of a `with` block.

The model gets no hook and no other weight. Its `forward` is given a detour, which sends the calls
of a thread that has a block open to a twin, and all others on their usual way.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from inspect import signature
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lmc_interp.descriptions.attaching import attach
from lmc_interp.descriptions.observers import EARLIER_FORWARD
from lmc_interp.descriptions.view import View
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.engine.blocks import OPEN, AppliedBlock, blocks_on, entrances_of
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.planner import check_outer_edits, run_donors
from lmc_interp.engine.variant import Variant, joined_masks, masked_weights
from lmc_interp.modules import weight_at
from lmc_interp.tasks.task import Task

_CHANGING_DETOURS = threading.RLock()


@contextmanager
def applied(model: Model, *interventions: Intervention) -> Iterator[Model]:
    """Make interventions act on every call of the model that this thread makes within the block.

    That includes `generate`, TransformerLens's hook calls, nnsight traces and `run`, and gradients
    flow. Donors run once, on entry. The model's weights stay as they are, so `save` and other
    tools that read them see neither edits nor lesions.
    """
    view = view_of(model)
    variant = Variant.bind(view, interventions)
    check_outer_edits(view, variant)
    for action in variant.actions:
        if (donors := action.donors) is not None:
            action.place.check(donors, int(donors.lengths.min()))
    block, entrances = AppliedBlock(view, variant, run_donors(view, [variant])), entrances_of(view)
    try:
        OPEN[block] = entrances
        for entrance in entrances:
            _add_detour(entrance)
        yield model
    finally:
        OPEN.pop(block, None)  # First: without its block a detour does nothing, whatever follows.
        for entrance in entrances:
            _remove_detour(entrance)


def _add_detour(module: nn.Module) -> None:
    # A bound method: nnsight and twins then call it with the module that they mean.
    @wraps(type(module).forward)  # `generate` reads the signature.
    def detour(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if blocks := blocks_on(module):
            return _call_twin(module, blocks, args, kwargs)
        return _usual_forward(module)(*args, **kwargs)

    with _CHANGING_DETOURS:
        state = vars(module)
        if EARLIER_FORWARD not in state:
            state |= {EARLIER_FORWARD: state.get("forward"), "forward": MethodType(detour, module)}


def _remove_detour(module: nn.Module) -> None:
    with _CHANGING_DETOURS:
        state = vars(module)
        # One that something else has wrapped since then stays, and does nothing.
        is_outermost = getattr(state.get("forward"), "__globals__", None) is globals()
        if is_outermost and not any(module in ways for ways in OPEN.copy().values()):
            if state[EARLIER_FORWARD] is None:
                del state["forward"]
            else:
                state["forward"] = state[EARLIER_FORWARD]
            del state[EARLIER_FORWARD]


def _usual_forward(module: nn.Module) -> Callable[..., Any]:
    return vars(module).get(EARLIER_FORWARD) or MethodType(type(module).forward, module)


def _call_twin(
    module: nn.Module, blocks: list[AppliedBlock], args: Any, kwargs: dict[str, Any]
) -> Any:
    view, hooks, batch = blocks[0].view, [], torch.Size()
    if any(block.variant.actions for block in blocks):
        given = signature(type(module).forward).bind_partial(module, *args, **kwargs).arguments
        tokens, is_token, continues = _read_call(view.task, given | kwargs, view.device)
        hooks = [hook for block in blocks for hook in block.hooks(tokens, is_token, continues)]
        batch = tokens.shape
    twin = view.twin(_lesioned_weights(view, blocks), in_eval_mode=False)
    # The hooks are never taken off: with gradient checkpointing, `backward` runs the twin again.
    attach(ExitStack(), twin, hooks, batch)
    path = view.description.entrances[entrances_of(view).index(module)]
    try:
        return _usual_forward(twin[path])(*args, **kwargs)
    finally:
        for entrance in view.description.entrances:  # Or a cycle would keep its weights alive.
            _remove_detour(twin[entrance])


def _lesioned_weights(view: View, blocks: list[AppliedBlock]) -> dict[str, Tensor]:
    """Made anew for gradients or once the weights change, but not for each token generated."""
    masks = joined_masks(block.variant.masks for block in blocks)
    if torch.is_grad_enabled():
        return masked_weights(view, masks)
    memo, weights = blocks[-1].view.memo, [weight_at(view.root, name) for name in masks]
    state = [(w.data_ptr(), w.is_inference() or w._version) for w in weights]
    if memo.get("lesioned", (None,))[0] != state:
        memo["lesioned"] = state, masked_weights(view, masks)
    return memo["lesioned"][1]


def _read_call(
    task: Task, arguments: dict[str, Any], device: torch.device
) -> tuple[Tensor, Tensor, bool]:
    """A call's tokens, which of them are not padding, and whether earlier ones are cached."""
    _, first, *_ = (*arguments.values(), None)
    given = arguments.get("input_ids", first)
    if arguments.get("start_at_layer") is not None and isinstance(given, Tensor):
        given = given.new_zeros(given.shape[:2], dtype=torch.long)
    if arguments.get("inputs_embeds") is not None or given is None:
        raise ValueError("Under `applied`, call the model with text or token ids.")
    tokens = torch.atleast_2d(given if isinstance(given, Tensor) else task.queries(given).tokens)
    tokens = tokens.to(device)
    past = arguments.get("past_key_values")
    continues = past is not None and past.get_seq_length() > 0
    if (mask := arguments.get("attention_mask")) is None:
        is_token = torch.ones_like(tokens).bool() if continues else task.is_token(tokens)
    elif isinstance(mask, Tensor) and mask.ndim == 2:
        is_token = mask[:, -tokens.shape[1] :].to(device).bool() & (tokens != task.vocabulary.pad)
    else:
        raise ValueError("Under `applied`, the attention mask must be [batch, pos].")
    return tokens, is_token, continues
