"""Putting hooks on a twin, so that each sees its point's activation in the standard shape."""

import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import prod
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lmc_interp.descriptions.description import Point
from lmc_interp.descriptions.mixtures import with_experts_hooked, with_router_hooked
from lmc_interp.descriptions.softmax import Change, with_softmax_hooked
from lmc_interp.descriptions.summands import Summands
from lmc_interp.descriptions.twin import Twin

# Ranks that come after the id of any hook of torch's.
READS_FIRST, CHANGES, READS = range(sys.maxsize - 3, sys.maxsize)
# How each side that lies within a module's `forward` is reached.
_WRAPPERS: dict[str, Any] = {
    **dict.fromkeys(("scores", "pattern"), with_softmax_hooked),
    **dict.fromkeys(("logits", "ids"), with_router_hooked),
    **dict.fromkeys(("gates", "hidden"), with_experts_hooked),
}


@dataclass(frozen=True, eq=False)
class Hook:
    """A function that gives a point's new activation, or None to leave it.

    It sees [batch, pos, *axes], or [batch, head, pos, key], on the model's first device. It must
    not write in place.

    Attributes:
        rank: Hooks at one point act by rank. A user's hook has its torch handle's id as rank.
    """

    point: Point
    function: Callable[[Tensor], Tensor | None]
    rank: int = CHANGES


class WrongShape(ValueError):
    """A module's tensor is not the activation that its point describes."""

    def __init__(self, point: Point, tensor: Tensor, expected: list[int]) -> None:
        super().__init__(
            f"{point.name} has the shape {list(tensor.shape)}, where {expected} was expected, so "
            "it cannot be a site."
        )
        self.point = point


def attach(
    stack: ExitStack, twin: Twin, hooks: Sequence[Hook], batch: Sequence[int]
) -> Counter[Hook]:
    """Hooks for a call on [batch, pos] tokens, until the stack exits. Counts their firings."""
    fired, first_id = Counter[Hook](), next_rank()
    running: dict[str, int | None] = {}
    within: dict[tuple[str, Any], dict[str, list[Change]]] = {}
    stands_for = _at_real_points(twin, hooks)

    def changed(hook: Hook, tensor: Tensor) -> Tensor:
        point = hook.point
        if point.during is not None and running[point.during[0]] != point.during[1]:
            return tensor
        fired[stands_for[hook]] += 1
        new = hook.function(_activation(point, tensor, tuple(batch)).to(twin.device))
        return tensor if new is None else _written(point, tensor, new.to(tensor.device))

    # One module may give both a matrix's product and a sublayer's output. The product is first.
    for hook in sorted(stands_for, key=lambda h: (not h.point.name.endswith(".values"), h.rank)):
        point, change = hook.point, partial(changed, hook)
        if wrapper := _WRAPPERS.get(point.side):
            within.setdefault((point.module, wrapper), {}).setdefault(point.side, []).append(change)
        else:
            stack.enter_context(_register(twin[point.module], hook, change, first_id))
    for (path, wrapper), changes in within.items():
        stack.enter_context(twin.wrapping(path, partial(wrapper, changes, twin[path])))
    for path in {hook.point.during[0] for hook in hooks if hook.point.during is not None}:
        _follow_calls(stack, twin[path], path, running)
    return fired


def first_of(output: Any) -> Any:
    """What a module gives, or the first of several things."""
    return output if isinstance(output, Tensor) else output[0]


def with_first(output: Any, new: Tensor) -> Any:
    """A module's output with `first_of` it replaced."""
    if isinstance(output, Tensor):
        return new
    if new is output[0]:
        return output
    return [new, *output[1:]] if isinstance(output, list) else (new, *output[1:])


def next_rank() -> int:
    """A rank above that of every torch hook so far, and below that of every later one."""
    return RemovableHandle(OrderedDict()).id


def _at_real_points(twin: Twin, hooks: Sequence[Hook]) -> dict[Hook, Hook]:
    """The hooks to attach, each with the one that it stands for. Summands need several."""
    real = {hook: hook for hook in hooks if hook.point.summands_of is None}
    for point in {hook.point for hook in hooks if hook not in real}:
        summands = Summands(twin.root, point)
        if any(hook.point is summands.matrix.output for hook in real.values()):
            raise ValueError(
                "The site 'expert' does not see an edit of those experts. Bake the edit first."
            )
        readers = [Hook(each, function, READS) for each, function in summands.readers()]
        real |= zip(readers, readers, strict=True)
        for hook in (hook for hook in hooks if hook.point is point):
            function = partial(summands.at_the_product, hook.function)
            real[Hook(summands.matrix.output, function, hook.rank)] = hook
    return real


def _register(module: Any, hook: Hook, change: Change, first_id: int) -> Any:
    """One torch hook, and its handle. Hooks with an id below `first_id` are not ours."""
    if hook.point.side == "lens":
        handle = module.add_hook(lambda tensor, hook: _unless_same(change(tensor), tensor)).hook
    elif hook.point.side == "input":
        handle = module.register_forward_pre_hook(partial(_on_input, change), with_kwargs=True)
    else:
        handle = module.register_forward_hook(
            lambda _, __, output: with_first(output, change(first_of(output)))
        )
    if hook.rank < CHANGES:
        neighbours = handle.hooks_dict_ref()
        for key in [key for key in neighbours if hook.rank < key < first_id]:
            neighbours.move_to_end(key)
    return handle


def _unless_same(new: Tensor, old: Tensor) -> Tensor | None:
    """TransformerLens takes whatever a hook returns as an edit."""
    return None if new is old else new


def _on_input(change: Change, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args:
        return (change(args[0]), *args[1:]), kwargs
    name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
    return args, kwargs | {name: change(kwargs[name])}


def _follow_calls(
    stack: ExitStack, module: nn.Module, path: str, running: dict[str, int | None]
) -> None:
    """Keep in `running[path]` which call of the module is under way, around all its hooks."""
    calls = count()
    running[path] = None
    stack.enter_context(
        module.register_forward_pre_hook(
            lambda *_: running.update({path: next(calls)}), prepend=True
        )
    )
    stack.enter_context(module.register_forward_hook(lambda *_: running.update({path: None})))


def _activation(point: Point, tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    """A module's tensor in the standard shape. Models merge heads, or batch and position."""
    rows, width = batch
    x = tensor if point.columns is None else tensor[..., list(point.columns)]
    sizes = tuple(point.axes.values())
    if "key" in point.axes:
        x = x.unflatten(0, (rows, -1)) if x.ndim == 3 and len(x) == rows * sizes[0] else x
        if width == 1 and x.shape[1:-1].numel() == sizes[0]:
            x = x.reshape(len(x), sizes[0], 1, -1)  # One token's grouped heads lie as positions.
        if x.shape[:-1] != (rows, sizes[0], width) or x.shape[-1] < width:
            raise WrongShape(point, x, [rows, sizes[0], width, width])
        return x
    if x.shape != (rows, width, *sizes):
        if x.shape[:2] in ((1, width), (width, prod(sizes))) and x.numel() == width * prod(sizes):
            x = x.reshape(1, width, *sizes).expand(rows, width, *sizes)  # The same in every row.
        elif x.numel() == rows * width * prod(sizes) and (
            x.shape[:2] == batch or x.shape[0] == rows * width
        ):
            x = x.reshape(rows, width, *sizes)
        else:
            raise WrongShape(point, x, [rows, width, *sizes])
    return x if point.scale == 1 else x * point.scale


def _written(point: Point, tensor: Tensor, new: Tensor) -> Tensor:
    """The inverse of `_activation`."""
    new = new if point.scale == 1 else new / point.scale
    if point.columns is not None:
        whole = tensor.clone()
        whole[..., list(point.columns)] = new.reshape(*tensor.shape[:-1], -1)
        return whole
    if new.numel() == tensor.numel():
        new = new.reshape(tensor.shape).contiguous()  # The model may take a `view` of it.
    return tensor.copy_(new) if point.in_place else new
