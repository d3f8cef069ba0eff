"""Embeddings, projections, layer norm and the MLP, with TransformerLens's names."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.kernels import affine
from lmc_interp.architectures.watching import HookPoint, watched

Residual = Float[Tensor, "batch pos d_model"]

LAYER_NORM_EPS = 1e-5


def blank(*shape: int) -> nn.Parameter:
    """A parameter whose values are yet to be drawn or loaded."""
    return nn.Parameter(torch.empty(shape))


def gelu(x: Float[Tensor, "*shape"], config: Config) -> Float[Tensor, "*shape"]:
    """The config's activation function."""
    return F.gelu(x, approximate="tanh" if config.activation == "gelu_new" else "none")


class Linear(nn.Module):
    """An affine map, stored [d_in, d_out] as in TransformerLens and GPT-2."""

    def __init__(self, d_in: int, d_out: int, bias: bool) -> None:
        super().__init__()
        self.weight = blank(d_in, d_out)
        self.bias = blank(d_out) if bias else None

    def forward(self, x: Float[Tensor, "*batch d_in"]) -> Float[Tensor, "*batch d_out"]:
        return affine(x, self.weight.T, self.bias)

    @property
    def bias_or_zeros(self) -> Float[Tensor, " d_out"]:
        """The bias, for tools that expect every projection to have one."""
        return self.weight.new_zeros(self.weight.shape[1]) if self.bias is None else self.bias


class Embed(nn.Module):
    """A table of vectors."""

    def __init__(self, size: int, d_model: int) -> None:
        super().__init__()
        self.weight = blank(size, d_model)

    def forward(self, ids: Int[Tensor, "*batch"]) -> Float[Tensor, "*batch d_model"]:
        return F.embedding(ids, self.weight)


class Unembed(Embed):
    """Dot products with a table of vectors."""

    def forward(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_vocab"]:
        return affine(x, self.weight)


class LayerNorm(nn.Module):
    """Layer norm. `hook_normalized` comes before the gain and the bias."""

    def __init__(self, d_model: int) -> None:
        super().__init__()
        self.weight = blank(d_model)
        self.bias = blank(d_model)
        self.hook_scale = HookPoint()
        self.hook_normalized = HookPoint()

    def forward(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        if not watched(self.hook_scale, self.hook_normalized):
            return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, LAYER_NORM_EPS)
        # Squares overflow half precision.
        centred = x.to(torch.promote_types(x.dtype, torch.float32))
        centred = centred - centred.mean(dim=-1, keepdim=True)
        scale = (centred.square().mean(dim=-1, keepdim=True) + LAYER_NORM_EPS).sqrt()
        scale = self.hook_scale(scale.to(x.dtype))
        return self.hook_normalized((centred / scale).to(x.dtype)) * self.weight + self.bias


class MLP(nn.Module):
    """Two projections around a GELU. Row j of `W_out` is what the paper calls value column j."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.keys = Linear(config.d_model, config.d_mlp, config.bias)
        self.hook_pre = HookPoint()
        self.hook_post = HookPoint()
        self.values = Linear(config.d_mlp, config.d_model, config.bias)

    def forward(self, x: Residual) -> Residual:
        return self.values(self.hook_post(gelu(self.hook_pre(self.keys(x)), self.config)))

    @property
    def W_in(self) -> Float[Tensor, "d_model d_mlp"]:
        return self.keys.weight

    @property
    def W_out(self) -> Float[Tensor, "d_mlp d_model"]:
        return self.values.weight

    @property
    def b_in(self) -> Float[Tensor, " d_mlp"]:
        return self.keys.bias_or_zeros

    @property
    def b_out(self) -> Float[Tensor, " d_model"]:
        return self.values.bias_or_zeros
