"""The matrix products of the forward pass, each by the fastest of torch's kernels for it."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

# Torch sends float32 products to MKL, which leaves AVX-512 unused on AMD's processors. oneDNN,
# which torch ships too, is twice as fast there, but has no gradient and must prepare each shape.
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_LEAST_ONEDNN_WORK = 2**23


def affine(
    x: Float[Tensor, "*batch d_in"],
    weight: Float[Tensor, "d_out d_in"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "*batch d_out"]:
    """`torch.nn.functional.linear`."""
    if (
        _HAS_ONEDNN
        and not torch.is_grad_enabled()
        and x.numel() * weight.shape[0] >= _LEAST_ONEDNN_WORK
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and torch.backends.mkldnn.enabled
        and not torch.is_autocast_enabled("cpu")
    ):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def grouped_matmul(
    x: Float[Tensor, "row d_in"],
    weight: Float[Tensor, "expert d_in d_out"],
    counts: Int[Tensor, " expert"],
) -> Float[Tensor, "row d_out"]:
    """Consecutive groups of rows, each times its own matrix."""
    # Torch's kernel takes no doubles, and only rows that are a multiple of 16 bytes.
    if weight.dtype == torch.float64 or weight.shape[1] % 8 or weight.shape[2] % 8:
        groups = zip(x.split(counts.tolist()), weight.unbind(), strict=True)
        return torch.cat([rows @ matrix for rows, matrix in groups])
    return F.grouped_mm(x.to(weight.dtype), weight, offs=counts.cumsum(0, dtype=torch.int32))
