"""The processes that share a training run: one, or those of `accelerate launch` or torchrun."""

import atexit
import os
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta

import torch
from torch import Tensor, nn
lazy from accelerate import Accelerator, InitProcessGroupKwargs

from lmc_interp.devices import chosen_device


class Team:
    """Each process takes an equal share of every batch, and gradients are averaged."""

    def __init__(self, device: str | torch.device) -> None:
        self.device, self.rank, self.size = chosen_device(device), 0, 1
        # An Accelerator is global state, which a notebook's own may not agree with.
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            # The others wait while the leader tokenises a corpus, which can take hours.
            patience = InitProcessGroupKwargs(timeout=timedelta(days=1))
            self._accelerator = Accelerator(
                cpu=self.device.type == "cpu", mixed_precision="no", kwargs_handlers=[patience]
            )
            self.device, self.size = self._accelerator.device, self._accelerator.num_processes
            self.rank = self._accelerator.process_index
            # Left open, the group's threads can abort the process as it exits.
            atexit.register(self._accelerator.end_training)

    @property
    def is_leader(self) -> bool:
        """Whether this is the process that saves and reports."""
        return self.rank == 0

    def share(self, count: int, name: str) -> slice:
        """This process's part of so many rows."""
        if count % self.size:
            raise ValueError(f"{self.size} processes cannot share {name} = {count} evenly.")
        return slice(self.rank, None, self.size)

    def joined(self, module: nn.Module) -> nn.Module:
        """The module, with its gradients averaged over the processes."""
        return module if self.size == 1 else self._accelerator.prepare_model(module)

    def mean(self, own: Tensor) -> Tensor:
        """The mean over the processes."""
        return own if self.size == 1 else self._accelerator.reduce(own, "mean")

    def any(self, own: bool) -> bool:
        """Whether it is true in any process."""
        return bool(self.mean(torch.tensor(float(own), device=self.device)))

    def wait(self) -> None:
        """Go on when every process has come this far, and has finished what it was sent."""
        if self.size > 1:
            self._accelerator.wait_for_everyone()

    def leader_first(self) -> AbstractContextManager[None]:
        """A block that the others enter once the leader has left it."""
        return nullcontext() if self.size == 1 else self._accelerator.main_process_first()
