"""What differs between the CPU, CUDA cards and Apple's MPS."""

import sys
from functools import cache

import torch
from torch import Tensor


def chosen_device(device: str | torch.device) -> torch.device:
    """The named device, if this machine has it. "auto" is its accelerator, or else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device == "auto":
        return accelerator or torch.device("cpu")
    try:
        named = torch.device(device)
    except RuntimeError:
        raise ValueError(f"{device!r} is no device. Use 'cpu', 'cuda', 'mps' or 'auto'.") from None
    if named.type in ("cuda", "mps") and (accelerator is None or accelerator.type != named.type):
        raise ValueError(f"Torch finds no {named.type.upper()} device here. Use 'cpu' or 'auto'.")
    return named


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on a device, without waiting for the work that is queued there.

    MPS would read the host's memory later, when it may have been freed, so there the copy waits.
    """
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type not in ("cpu", "mps"))


def sent_like(tensor: Tensor, other: Tensor) -> Tensor:
    """`sent` to another tensor's device, in its type."""
    return sent(tensor.to(other.dtype), other.device)


@cache
def finest_dtype(device: torch.device) -> torch.dtype:
    """float64, unless the device refuses it, as MPS does."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return torch.float32
    return torch.float64


def has_fused_experts(device: torch.device) -> bool:
    """Whether `grouped_mm` in bfloat16 is one kernel there, and not a loop over the experts."""
    is_built = sys.platform == "linux" and torch.version.cuda is not None
    return (
        is_built
        and device.type == "cuda"
        and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )


def free_bytes(device: torch.device) -> int:
    """What a CUDA card has left, with what torch holds there but does not use."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused
