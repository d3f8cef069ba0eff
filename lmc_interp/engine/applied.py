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
from lmc_interp.engine.donors import run_donors
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.planner import check_outer_edits
from lmc_interp.engine.variant import Variant, changed_weights, joined_changes
from lmc_interp.modules import module_at

_CHANGING_DETOURS = threading.RLock()


@contextmanager
def applied(model: Model, *interventions: Intervention) -> Iterator[Model]:
    """Make interventions act on every call of the model that this thread makes within the block.

    That includes `generate`, TransformerLens's hook calls, nnsight traces and `run`, and gradients
    flow. Donors run once, on entry. The model's weights stay as they are, so `save` and other
    tools that read them see neither edits nor lesions.

    Returns:
        A context manager, which gives the model.
    """
    view = view_of(model)
    variant = Variant.bind(view, interventions)
    check_outer_edits(view, variant)
    for donation in (action.donation for action in variant.actions):
        if donation is not None:
            donation.check()
    block, entrances = AppliedBlock(view, variant, run_donors([variant], None)), entrances_of(view)
    entrances += [module_at(view.root, path) for path in view.description.text_entrances]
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
        blocks = blocks_on(module)
        if blocks and module in entrances_of(blocks[0].view):
            return _call_twin(module, blocks, args, kwargs)
        for complete in blocks[0].view.description.text_entrances.values() if blocks else ():
            kwargs |= complete(module, _named(module, args, kwargs))
        return _usual_forward(module)(*args, **kwargs)

    with _CHANGING_DETOURS:
        state = vars(module)
        if EARLIER_FORWARD not in state or "forward" not in state:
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
    arguments = _named(module, args, kwargs)
    continues = _continues_from_a_cache(arguments)
    if any(block.variant.actions for block in blocks):
        tokens, is_token = _tokens_of(view, arguments, continues)
        hooks = [hook for block in blocks for hook in block.hooks(tokens, is_token, continues)]
        batch = tokens.shape
    # The weights may be trained between calls, but need no new copy for each token generated.
    memo = blocks[-1].view.memo
    if not continues or torch.is_grad_enabled() or "lesioned" not in memo:
        memo["lesioned"] = changed_weights(
            view, joined_changes(b.variant.weight_changes for b in blocks)
        )
    twin = view.twin(memo["lesioned"], in_eval_mode=False)
    # The hooks are never taken off: with gradient checkpointing, `backward` runs the twin again.
    attach(ExitStack(), twin, hooks, batch)
    path = view.description.entrances[entrances_of(view).index(module)]
    try:
        return _usual_forward(twin[path])(*args, **kwargs)
    finally:
        for entrance in view.description.entrances:  # Or a cycle would keep its weights alive.
            _remove_detour(twin[entrance])


def _named(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return signature(type(module).forward).bind_partial(module, *args, **kwargs).arguments | kwargs


def _continues_from_a_cache(arguments: dict[str, Any]) -> bool:
    if (past := arguments.get("past_key_values")) is not None:
        return past.get_seq_length() > 0
    # A recurrent model's state has no length, but it is then given one token at a time.
    has_state = any(arguments.get(name) is not None for name in ("cache_params", "state"))
    return has_state and getattr(arguments.get("input_ids"), "shape", (0,))[-1] == 1


def _tokens_of(view: View, arguments: dict[str, Any], continues: bool) -> tuple[Tensor, Tensor]:
    """A call's tokens, and which of them are not padding."""
    _, first, *_ = (*arguments.values(), None)
    task, given = view.task, arguments.get("input_ids", first)
    if arguments.get("start_at_layer") is not None and isinstance(given, Tensor):
        given = given.new_zeros(given.shape[:2], dtype=torch.long)
    if arguments.get("inputs_embeds") is not None or given is None:
        raise ValueError("Under `applied`, call the model with text or token ids.")
    tokens = given if isinstance(given, Tensor) else task.queries(given).tokens
    tokens = torch.atleast_2d(tokens).to(view.device)
    if (mask := arguments.get("attention_mask")) is None:
        return tokens, torch.ones_like(tokens).bool() if continues else task.is_token(tokens)
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise ValueError("Under `applied`, the attention mask must be [batch, pos].")
    return tokens, mask[:, -tokens.shape[1] :].to(view.device).bool() & (
        tokens != task.vocabulary.pad
    )
