"""TransformerLens's hook calls, taught step aliases and to refuse hooks that cannot fire."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from torch import Tensor
from transformer_lens import HookedRootModule, TransformerBridgeConfig
from transformer_lens.hook_points import HookPoint, NamesFilter
from transformer_lens.utilities import Slice

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.graph_tools import refuse_attribution
from lmc_interp.architectures.hook_names import position_axis, unknown_hook, why_off


class AliasedHooks(HookedRootModule):
    """A `HookedRootModule` that takes an alias wherever it takes a hook name."""

    config: Config
    cfg: TransformerBridgeConfig
    hook_aliases: dict[str, str]

    def hook_name(self, name: str) -> str:
        """The name of the hook point that a name or an alias stands for."""
        own_name = self.hook_aliases.get(name, name)
        if own_name not in self.hook_dict:
            raise unknown_hook(name, [*self.hook_dict, *self.hook_aliases])
        if complaint := why_off(own_name, self.cfg):
            raise ValueError(complaint)
        return own_name

    def hook_names(self, names_filter: NamesFilter = None) -> list[str]:
        """The hook points that a name, a list of names or a predicate selects, each once."""
        if isinstance(names_filter, str):
            return [self.hook_name(names_filter)]
        if names_filter is not None and not callable(names_filter):
            return list(dict.fromkeys(map(self.hook_name, names_filter)))
        wanted = names_filter or bool
        # Aliases count only when no real name matches, so that TransformerLens's usual filters
        # select what they would on any other model.
        names = [name for name in self.hook_dict if wanted(name)] or [
            name for alias, name in self.hook_aliases.items() if wanted(alias)
        ]
        return [name for name in names if not why_off(name, self.cfg)]

    def add_hook(self, name: str | Callable[[str], bool], *args: Any, **kwargs: Any) -> None:
        for own_name in self.hook_names(name):
            super().add_hook(own_name, *args, **kwargs)

    def hooks(self, fwd_hooks: Any = (), *args: Any, **kwargs: Any) -> Any:
        refuse_attribution(self.config, fwd_hooks)
        return super().hooks(fwd_hooks, *args, **kwargs)

    def add_caching_hooks(self, names_filter: NamesFilter = None, *args: Any, **kwargs: Any) -> Any:
        return super().add_caching_hooks(self.hook_names(names_filter), *args, **kwargs)

    def get_caching_hooks(
        self, names_filter: NamesFilter = None, *args: Any, pos_slice: Any = None, **kwargs: Any
    ) -> Any:
        cache, *savers = super().get_caching_hooks(self.hook_names(names_filter), *args, **kwargs)
        # TransformerLens guesses the position axis from the name, and would slice the experts'.
        positions = Slice.unwrap(pos_slice)
        forward, backward = (
            [(name, partial(_save_positions, save, positions)) for name, save in hooks]
            for hooks in savers
        )
        return cache, forward, backward

    def _enable_hook(
        self, name: str | Callable[[str], bool], hook: Any, dir: Literal["fwd", "bwd"]
    ) -> None:
        self.add_hook(name, hook, dir=dir, level=self.context_level)


def _save_positions(save: Any, positions: Slice, activation: Tensor, hook: HookPoint) -> None:
    save(positions.apply(activation, dim=position_axis(str(hook.name))), hook=hook)
