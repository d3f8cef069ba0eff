"""Runs of a model on a few tokens, for checking its description."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from lmc_interp.descriptions.attaching import READS, Hook, attach, first_of
from lmc_interp.descriptions.calling import Stop, running_layers
from lmc_interp.descriptions.description import Description, Point
from lmc_interp.descriptions.twin import Twin
from lmc_interp.modules import all_modules, is_norm

TRIAL_TOKENS = 5
_CHECKING = threading.RLock()


def trial_tokens(description: Description, device: torch.device) -> Int[Tensor, "2 pos"]:
    """Two fixed rows, from a part of the vocabulary where special tokens are rare."""
    width = min(TRIAL_TOKENS, description.most_tokens or TRIAL_TOKENS)
    low = description.d_vocab // 8
    ids = low + torch.arange(2 * width) * 7 % max(description.d_vocab // 2 - low, 1)
    return ids.view(2, width).to(device)


@contextmanager
def checking(device: torch.device) -> Iterator[None]:
    """The setting for checks. Their verdicts are kept, so the caller's autocast must not count.

    They do on purpose what TransformerLens warns of. Python's warning filters are global, so
    threads take turns.
    """
    with _CHECKING, warnings.catch_warnings(action="ignore"), torch.no_grad(), ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def holds(check: Callable[[], bool]) -> bool:
    """Whether a check passes. A model may fail one by raising anything, but for lack of memory."""
    try:
        return check()
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two sets of logits differ by no more than rounding could make them."""
    eps, first, second = torch.finfo(first.dtype).eps, first.float(), second.float()
    spread = (second - second.mean(dim=-1, keepdim=True)).norm()
    # The floor leaves room for TF32, and for models that compute their norms in float32. The last
    # term is the logits' own rounding: GPT-2's lie near -100.
    allowed = max(eps**0.5, 2e-3) * spread + eps / 2 * second.norm()
    return first.shape == second.shape and bool((first - second).norm() <= allowed)


@dataclass
class Observed:
    """What one run showed.

    Attributes:
        fired: How often each recorded point was reached.
        streams: For each layer, every tensor that may be a state of the residual: what its norms
            got and gave, and what it gave itself.
    """

    values: dict[str, Tensor] = field(default_factory=dict)
    fired: Counter[str] = field(default_factory=Counter)
    streams: dict[int, list[Tensor]] = field(default_factory=dict)
    logits: Tensor | None = None


class Trial:
    """A twin without the user's hooks, and some tokens."""

    def __init__(
        self, root: nn.Module, description: Description, weights: Mapping[str, Tensor] | None = None
    ) -> None:
        self.root, self.description = root, description
        self.twin = Twin(root, weights, without_users_hooks=True)
        self.tokens = trial_tokens(description, self.twin.device)

    def logits(self, tokens: Tensor | None = None, is_token: Tensor | None = None) -> Tensor:
        """A plain call, by default on the trial's tokens."""
        tokens = self.tokens if tokens is None else tokens
        return self.description.forward(self.twin.root, tokens, is_token)

    def observe(
        self,
        record: Iterable[Point],
        writes: Mapping[Point, Callable[[Tensor], Tensor]] | None = None,
        *,
        until: Point | None = None,
        with_streams: bool = False,
    ) -> Observed:
        """Record points, after any writes. The run ends at `until`, which is recorded too."""
        seen = Observed()

        def keep(point: Point, activation: Tensor) -> None:
            seen.values[point.name] = activation.clone()
            seen.fired[point.name] += 1
            if point is until:
                raise Stop

        hooks = [Hook(point, write) for point, write in (writes or {}).items()]
        hooks += [Hook(p, partial(keep, p), READS) for p in (*record, until) if p is not None]
        with ExitStack() as stack, suppress(Stop):
            attach(stack, self.twin, hooks, self.tokens.shape)
            if with_streams:
                self._follow_streams(stack, seen.streams)
            seen.logits = self.logits()
        return seen

    def _follow_streams(self, stack: ExitStack, streams: dict[int, list[Tensor]]) -> None:
        shape = (*self.tokens.shape, self.description.d_model)

        def keep(*tensors: Any) -> None:
            for x in tensors if streams else ():
                if isinstance(x, Tensor) and x.numel() == torch.Size(shape).numel():
                    streams[max(streams)].append(x.reshape(shape).to(self.twin.device, copy=True))

        def run_layer(layer: int, run: Callable[[], Any]) -> Any:
            streams[layer] = []
            output = run()
            keep(first_of(output))
            return output

        stack.enter_context(running_layers(self.twin, self.description, run_layer))
        for norm in filter(is_norm, all_modules(self.twin.root)):
            stack.enter_context(norm.register_forward_hook(lambda _, x, y: keep(*x[:1], y)))
