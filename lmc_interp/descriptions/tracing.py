"""One run on a few tokens, to learn which modules a model calls and with what."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from lmc_interp.descriptions.description import Forward
from lmc_interp.descriptions.twin import Twin
from lmc_interp.modules import home_device


@dataclass(frozen=True, eq=False)
class Called:
    """One call of a module, with the first tensor that it got and gave.

    Attributes:
        n_outputs: The length of the tuple that it gave; 0 for a bare tensor.
    """

    path: str
    module: nn.Module
    input: Tensor | None
    output: Tensor
    n_outputs: int

    @property
    def d_in(self) -> int:
        """The size of its input's last axis."""
        return 0 if self.input is None else self.input.shape[-1]

    @property
    def d_out(self) -> int:
        """The size of its output's last axis."""
        return self.output.shape[-1]

    @property
    def is_projection(self) -> bool:
        """Whether it is a linear map. GPT-2's are of the class `Conv1D`."""
        return hasattr(self.module, "out_features") or type(self.module).__name__ == "Conv1D"

    def is_within(self, path: str) -> bool:
        """Whether its module is at or under a path."""
        return f"{self.path}.".startswith(f"{path}.")


@dataclass(frozen=True, eq=False)
class Trace:
    """Every call that gave a tensor, in the order in which they ended, and the logits."""

    calls: list[Called]
    tokens: Int[Tensor, "row pos"]
    logits: Tensor


def trace(root: nn.Module, forward: Forward) -> Trace:
    """Run a twin of the model, without its user's hooks."""
    twin, calls = Twin(root, without_users_hooks=True), []

    def note(path: str, module: nn.Module, _: Any, args: Any, kwargs: Any, output: Any) -> None:
        outputs = list(output.values()) if isinstance(output, Mapping) else output
        several = isinstance(outputs, list | tuple)
        first = outputs[0] if several and outputs else outputs
        if isinstance(first, Tensor) and first.ndim:
            given = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim)
            count = len(outputs) if several else 0
            calls.append(Called(path, module, next(given, None), first.clone(), count))

    for path, module in root.named_modules():
        twin[path].register_forward_hook(partial(note, path, module), with_kwargs=True)
    tokens = torch.tensor([[1, 0, 1], [0, 1, 1]], device=home_device(root))
    logits = forward(twin.root, tokens, None)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != tokens.shape:
        raise ValueError("The model does not give a tensor of [batch, pos, features].")
    return Trace(calls, tokens, logits)
