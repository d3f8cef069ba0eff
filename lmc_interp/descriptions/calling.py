"""Calling a twin: whole, up to a point, or with some of its layers left out."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from lmc_interp.descriptions.attaching import Hook, attach
from lmc_interp.descriptions.description import Description
from lmc_interp.descriptions.twin import Twin

# Gets a layer's number and a function that runs it, and gives the layer's output.
LayerRunner = Callable[[int, Callable[[], Any]], Any]


class Stop(Exception):
    """Raised by a hook that has all that it needs, to end the call there."""


def call(
    twin: Twin,
    description: Description,
    tokens: Int[Tensor, "row pos"],
    is_token: Bool[Tensor, "row pos"] | None = None,
    hooks: Sequence[Hook] = (),
    cache: Any = None,
) -> Float[Tensor, "row pos d_vocab"] | None:
    """The model's own forward pass under these hooks. None if one of them stopped it.

    A hook that does not fire exactly once is an error: it would be a wrong result otherwise.
    """
    try:
        with ExitStack() as stack, counting_layers(twin, description):
            fired = attach(stack, twin, hooks, tokens.shape)
            logits = description.forward(twin.root, tokens, is_token, cache)
    except Stop:
        return None
    for hook in hooks:
        if fired[hook] != 1:
            raise ValueError(misfired(hook.point.name, fired[hook]))
    return logits


def misfired(name: str, times: int) -> str:
    """The complaint about a point that does not fire once in a pass."""
    advice = " For a model that loops, use `looped`." if times else ""
    return f"{name} fired {times} times in this model, so it cannot be a site.{advice}"


@contextmanager
def counting_layers(twin: Twin, description: Description) -> Iterator[None]:
    """Refuse a call in which a looped layer ran more or less often than described."""
    expected = Counter(layer.module for layer in description.layers)
    if len(expected) == description.n_layers:
        yield
        return
    calls = Counter[str]()
    with ExitStack() as stack:
        for path in expected:
            note = partial(lambda path, *_: calls.update([path]), path)
            stack.enter_context(twin[path].register_forward_hook(note))
        yield
    for path, times in expected.items():
        if calls[path] != times:
            raise ValueError(
                f"{path} ran {calls[path]} times, and {times} when the model was first seen. Fix "
                "the model's number of steps, then call `looped` again."
            )


@contextmanager
def running_layers(twin: Twin, description: Description, run: LayerRunner) -> Iterator[None]:
    """For one call, leave it to `run` whether each layer's body runs, and what it gives."""
    numbers = count()

    def wrapper(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return run(next(numbers), partial(forward, *args, **kwargs))

    with ExitStack() as stack:
        for path in {layer.body for layer in description.layers}:
            stack.enter_context(twin.wrapping(path, wrapper))
        yield


def read_out(
    twin: Twin,
    description: Description,
    resid: Float[Tensor, "row pos d_model"],
    tokens: Int[Tensor, "row pos"] | None = None,
) -> Float[Tensor, "row pos d_vocab"]:
    """The logit lens: what the model makes of a residual if its last layer gives that.

    What follows the last layer differs by family: a norm, a projection, a scale, a soft cap, a
    whole head. None of that is copied here. The model runs, by default on dummy tokens, with every
    layer handing back the residual instead of running.
    """
    output: Any = resid
    if description.layer_outputs:
        output = (resid, *[None] * (description.layer_outputs - 1))
    if tokens is None:
        tokens = torch.ones(resid.shape[:2], dtype=torch.long, device=resid.device)
    with running_layers(twin, description, lambda layer, run: output):
        return description.forward(twin.root, tokens, None)
