"""A model from elsewhere, with what the library needs to know beside it."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lmc_interp.descriptions.traced import Readout


@dataclass(frozen=True, eq=False)
class Wrapped:
    """A Hugging Face causal model and its tokenizer. Made by `wrap` and `load`.

    Calling it calls the model.

    Attributes:
        model: The model itself, which the library never changes.
        tokenizer: Its tokenizer; None if it takes only token ids.
    """

    model: nn.Module
    tokenizer: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def __repr__(self) -> str:
        size = sum(parameter.numel() for parameter in self.model.parameters())
        return f"{type(self).__name__}({type(self.model).__name__}, {size:,} parameters)"


@dataclass(frozen=True, eq=False, repr=False)
class Looped(Wrapped):
    """A model and its repeating module. Made by `looped`."""

    repeating: str
    readout: Readout | None = field(repr=False)
    n_steps: int
