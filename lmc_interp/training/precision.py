"""Which precision trains fastest on a device."""

from typing import Literal

import torch


def fastest_precision(device: torch.device) -> Literal["bfloat16", "float32"]:
    """bfloat16 where the hardware has instructions for it. Emulated, it is many times slower."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if is_native else "float32"
