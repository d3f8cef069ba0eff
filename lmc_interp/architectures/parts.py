"""The two parts of a model that a user can write: its memory and its loop."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from torch import nn

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.layers import Residual
from lmc_interp.architectures.watching import HookPoint, watched

Step = Callable[[Residual], Residual]


class Memory(nn.Module):
    """The base of a memory: subclass it, write `read`, and `register` the class.

    Each read gets an instance of its own, and so its own hook points. The model ties their
    parameters and buffers.

    Attributes:
        value_matrix: The name of the parameter whose rows are added to the residual, such as
            "values.weight". Without it, facts cannot be located or edited in this memory.
    """

    value_matrix: ClassVar[str | None] = None

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.hook_in = HookPoint()
        self.hook_out = HookPoint()

    def forward(self, resid: Residual) -> Residual:
        # Without the copy, an in-place write by a hook would change the residual too.
        resid = self.hook_in(resid.clone()) if watched(self.hook_in) else resid
        return self.hook_out(self.read(resid))

    def read(self, resid: Residual) -> Residual:
        """What to add to the residual, [batch, pos, d_model]. Each token is read on its own."""
        raise NotImplementedError(f"{type(self).__name__} needs a `read` method.")


class Loop(nn.Module):
    """The base of a loop: subclass it, write `forward` or `weights_of`, and `register` it."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config

    def forward(self, resid: Residual, steps: Sequence[Step]) -> Residual:
        """From the embeddings to the last residual. Call each step once, and in order."""
        for step in steps:
            resid = step(resid)
        return resid

    def weights_of(self, step: int) -> int:
        """A number for a step's layers. Steps with the same number share their weights."""
        return 0 if self.config.looped else step
