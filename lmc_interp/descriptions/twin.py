"""A stand-in for a model, which takes our hooks and changed weights so that the model need not.

A twin has modules of its own and the model's tensors, so it costs no memory to speak of. Since
nothing is ever put on the user's model, there is nothing to take off again: no exception, Ctrl-C
or other thread can catch it in a changed state.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from lmc_interp.descriptions.observers import HOOK_DICTS, is_foreign
from lmc_interp.descriptions.rebinding import Rebinder
from lmc_interp.modules import all_modules, home_device, module_at, weight_at

_CONTAINERS = frozenset([dict, OrderedDict, list, set])
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))


class Twin:
    """A copy of a model's modules that shares its parameters.

    Args:
        model: The model, which is only read.
        weights: Tensors to use in place of some parameters, by name.
        uses: For a model in which each module is reached from its one parent and in no other way:
            every name of each parameter. Then only the modules that are changed need a copy,
            with their ancestors.
        without_users_hooks: Otherwise those act as ever, and are handed their own modules.
        in_eval_mode: Otherwise each module keeps its mode.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, Tensor] | None = None,
        *,
        uses: Mapping[str, Sequence[str]] | None = None,
        without_users_hooks: bool = False,
        in_eval_mode: bool = True,
    ) -> None:
        self._without_users_hooks, self._in_eval_mode = without_users_hooks, in_eval_mode
        self._is_whole = without_users_hooks or uses is None
        self._copies: dict[int, Any] = {
            id(weight_at(model, name)): weight for name, weight in (weights or {}).items()
        }
        self._own: set[nn.Module] = set()
        self.device = home_device(model)
        self._copy(all_modules(model) if self._is_whole else [model])
        self.root: nn.Module = self._copies[id(model)]
        if uses is not None and not self._is_whole:
            for name, weight in (weights or {}).items():
                for path, _, key in (use.rpartition(".") for use in uses[name]):
                    vars(self[path])["_parameters"][key] = weight

    def __getitem__(self, path: str) -> nn.Module:
        """The twin's own module at a path, which is safe to change."""
        module: Any = self.root
        for name in path.split(".") if path else ():
            child = module._modules[name]
            if child not in self._own:
                self._copy([child])
                child = module._modules[name] = self._copies[id(child)]
            module = child
        return module

    def to_call(self, path: str) -> Any:
        """The module at a path, which may be the model's own and must not be changed."""
        return module_at(self.root, path)

    def wrapping(self, path: str, wrapper: Callable[..., Any]) -> ExitStack:
        """Make a module's `forward` be `wrapper(its_own_forward, *arguments)`, until this exits."""
        module, undo = self[path], ExitStack()
        undo.callback(vars(module).update, forward=module.forward)
        vars(module)["forward"] = partial(wrapper, module.forward)
        return undo

    def discard(self) -> None:
        """Free its changed weights now. Modules form cycles, which are seldom collected."""
        for module in self._own:
            vars(module).clear()

    def _copy(self, modules: list[nn.Module]) -> None:
        for module in modules:
            self._copies[id(module)] = blank = object.__new__(type(module))
            self._own.add(blank)
        rebind = Rebinder(self._copies)
        for module in modules:
            state = vars(self._copies[id(module)])
            for name, value in vars(module).copy().items():
                if name not in _TORCHS_ATTRIBUTES and (self._is_whole or callable(value)):
                    value = rebind(value)
                # Libraries add hooks and handles as they run, and those must not reach the model.
                state[name] = value.copy() if type(value) in _CONTAINERS else value
            for kept in (state["_modules"], state["_parameters"]) if self._is_whole else ():
                for key, item in kept.items():
                    kept[key] = self._copies.get(id(item), item)
            for hooks in (state[name] for name in HOOK_DICTS if state[name]):
                self._adopt(module, hooks, rebind)
            state.pop("_compiled_call_impl", None)  # It is bound to the original.
            state["training"] = module.training and not self._in_eval_mode

    def _adopt(self, module: nn.Module, hooks: dict[int, Any], rebind: Rebinder) -> None:
        for key, hook in list(hooks.items()):
            if not is_foreign(module, key, hook):
                hooks[key] = rebind(hook)
            elif self._without_users_hooks:
                del hooks[key]
            else:
                hooks[key] = partial(_with_original, hook, module)


def _with_original(hook: Callable[..., Any], original: nn.Module, _: nn.Module, *call: Any) -> Any:
    """Users' hooks often look their module up in a dict, or keep a result on it."""
    return hook(original, *call)


def independent_copy(
    model: nn.Module, weights: Mapping[str, Tensor], shared: Iterable[Any] = ()
) -> nn.Module:
    """A deep copy without the user's hooks, and with some parameters replaced."""
    source = Twin(model, without_users_hooks=True, in_eval_mode=False).root
    copies: dict[int, Any] = {id(thing): thing for thing in shared}
    for name, weight in weights.items():
        replaced = weight_at(model, name)
        copies[id(replaced)] = nn.Parameter(weight.contiguous(), replaced.requires_grad)
    copied = copy.deepcopy(source, copies)
    rebind = Rebinder(copies)  # `deepcopy` leaves closures as they are.
    for module in all_modules(copied):
        state = vars(module)
        state.update({name: rebind(value) for name, value in state.items() if callable(value)})
        for hooks in (state[name] for name in HOOK_DICTS):
            hooks.update({key: rebind(hook) for key, hook in hooks.items()})
    return copied
