"""Each model's checked description, kept for as long as the model keeps its structure."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from lmc_interp.architectures.hook_names import FLAGS
from lmc_interp.architectures.transformer import Transformer
from lmc_interp.descriptions.checks import checked
from lmc_interp.descriptions.description import Description
from lmc_interp.descriptions.native import describe_native
from lmc_interp.descriptions.trial import checking
from lmc_interp.modules import home_device

_BY_MODEL: WeakKeyDictionary[Any, dict[Hashable, tuple[Any, Description]]] = WeakKeyDictionary()
_STOCK: dict[Hashable, Description] = {}


def stock_description(model: Transformer) -> Description:
    """That of a model that is all the library's own code, which its tests have checked."""
    key = (model.config, model.cfg.d_vocab, *(getattr(model.cfg, flag) for flag in FLAGS.values()))
    if key not in _STOCK:
        _STOCK[key] = describe_native(model)
    return _STOCK[key]


def checked_description(
    owner: nn.Module,
    root: nn.Module,
    modules: Sequence[nn.Module],
    describe: Callable[[Any], Description],
    *,
    reading: Hashable = None,
    settings: Any = None,
) -> Description:
    """Describe and check a model, unless that was done since its structure last changed.

    Args:
        owner: The object whose life the description shares.
        reading: Tells apart several descriptions of one model.
        settings: Whatever else the description depends on.
    """
    structure = (
        settings,
        [type(module) for module in modules],
        [
            (p.shape, p.dtype, p.device)
            for m in modules
            for p in m._parameters.values()
            if p is not None
        ],
    )
    known = _BY_MODEL.setdefault(owner, {})
    if reading not in known or known[reading][0] != structure:
        with checking(home_device(root)):
            known[reading] = structure, checked(root, describe(root))
    return known[reading][1]


def inherit_descriptions(copy: nn.Module, original: nn.Module) -> None:
    """Spare a copy with other weights the checks that the original has passed."""
    _BY_MODEL[copy] = dict(_BY_MODEL.get(original, {}))


def forget_descriptions(model: nn.Module) -> None:
    """Have a model described again when it is next used."""
    _BY_MODEL.pop(model, None)
