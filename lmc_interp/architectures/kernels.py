"""The matrix products of the forward pass, each by the fastest of torch's kernels for it."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from torch.autograd import forward_ad

from lmc_interp.devices import has_fused_experts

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
        and forward_ad._current_level < 0  # Tangents are carried also where gradients are off.
    ):
        bias = None if bias is None else bias.contiguous()  # oneDNN ignores its strides.
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def grouped_matmul(
    x: Float[Tensor, "row d_in"],
    weight: Float[Tensor, "expert d_in d_out"],
    ends: Int[Tensor, " expert"],
) -> Float[Tensor, "row d_out"]:
    """Consecutive groups of rows, each times its own matrix. `ends` says where each group ends."""
    # Torch's kernel takes no doubles, and only rows that are a multiple of 16 bytes.
    if weight.dtype == torch.float64 or weight.shape[1] % 8 or weight.shape[2] % 8:
        groups = zip(x.tensor_split(ends[:-1].tolist()), weight.unbind(), strict=True)
        return torch.cat([rows @ matrix for rows, matrix in groups])
    if x.is_cuda and torch.is_autocast_enabled("cuda") and has_fused_experts(x.device):
        weight = weight.to(torch.get_autocast_dtype("cuda"))  # Autocast itself leaves it alone.
    return F.grouped_mm(x.to(weight.dtype), weight, offs=ends)
