"""Running a layer's token-by-token modules on only the tokens that matter."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from jaxtyping import Bool
from torch import Tensor

from lmc_interp.descriptions.attaching import first_of, with_first
from lmc_interp.descriptions.description import Point
from lmc_interp.descriptions.view import View
from lmc_interp.devices import sent
from lmc_interp.engine.passes import Pass
from lmc_interp.modules import all_modules, module_at

Wrappers = Mapping[str, Callable[..., Any]]


def run_wrapped(
    job: Pass, layer: int, run: Callable[[], Any], wrappers: Wrappers, hooked: Sequence[Point]
) -> Any:
    """Run a layer with some modules wrapped. One with a hook inside must see every token."""
    hooked = [point for point in hooked if point.layer == layer]
    with ExitStack() as stack:
        for path, wrapper in wrappers.items():
            if not any(is_inside(job.view, point, path) for point in hooked):
                stack.enter_context(job.twin.wrapping(path, wrapper))
        return run()


def is_inside(view: View, point: Point, path: str) -> bool:
    """Whether a point is reached only if the `forward` of the module at a path runs."""
    key = ("modules within", path)
    if key not in view.memo:
        view.memo[key] = set(all_modules(module_at(view.root, path))[1:])
    return module_at(view.root, point.module) in view.memo[key]


def on_some_tokens(
    wanted: Bool[Tensor, "row pos"],
    elsewhere: Tensor | None,
    forward: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A module's output at the wanted tokens. At the others it is `elsewhere`, or zero."""
    if len(args) != 1 or kwargs or args[0].shape[:-1] != wanted.shape or wanted.all():
        return forward(*args, **kwargs)  # Some MLPs are handed the residual too.
    [tokens] = wanted.flatten().nonzero(as_tuple=True)
    if not len(tokens) and elsewhere is not None:
        return elsewhere
    # Even where none is wanted, one shows what form the output has.
    tokens = sent(tokens if len(tokens) else tokens.new_zeros(1), args[0].device)
    output = forward(args[0].flatten(end_dim=1).index_select(0, tokens)[None])
    computed = first_of(output)[0]
    if elsewhere is None:
        elsewhere = computed.new_zeros(*wanted.shape, computed.shape[-1])
    whole = elsewhere.flatten(end_dim=1).index_copy_(0, tokens, computed)
    return with_first(output, whole.view(elsewhere.shape))
