"""The same network in plain PyTorch, as one would write it without this library: no hook points."""

import torch
import torch.nn.functional as F
from torch import nn


class Projection(nn.Module):
    def __init__(self, source, linear):
        super().__init__()
        self.weight, self.bias, self.linear = source.weight, source.bias, linear

    def forward(self, x):
        return self.linear(x, self.weight.T, self.bias)


def layer_norm(source):
    norm = nn.LayerNorm(len(source.weight))
    norm.weight, norm.bias = source.weight, source.bias
    return norm


class Experts(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.norm, self.top_k = layer_norm(source.ln), source.config.top_k
        self.router = source.router.weight
        self.keys, self.key_bias = source.keys.weight, source.keys.bias
        self.values, self.value_bias = source.values.weight, source.values.bias

    def forward(self, resid):
        x = self.norm(resid).flatten(end_dim=1)
        scores, ids = (x @ self.router).topk(self.top_k)
        experts, order = ids.flatten().sort()
        ends = experts.bincount(minlength=self.router.shape[1]).cumsum(0, dtype=torch.int32)
        tokens = order // self.top_k
        hidden = F.grouped_mm(x.index_select(0, tokens), self.keys, offs=ends)
        hidden = F.gelu(hidden + self.key_bias.index_select(0, experts))
        out = F.grouped_mm(hidden, self.values, offs=ends)
        out = (out + self.value_bias.index_select(0, experts)) * scores.softmax(-1).view(-1, 1)[
            order
        ]
        self.routed = experts, order, hidden
        return torch.zeros_like(x).index_add_(0, tokens, out).view_as(resid)


class Layer(nn.Module):
    def __init__(self, block, linear):
        super().__init__()
        self.n_heads = block.cfg.n_heads
        self.ln1, self.ln2 = layer_norm(block.ln1), layer_norm(block.ln2)
        self.qkv, self.out = Projection(block.attn.qkv, linear), Projection(block.attn.out, linear)
        self.up, self.down = (
            Projection(block.mlp.keys, linear),
            Projection(block.mlp.values, linear),
        )
        self.memory = Experts(block.memory) if block.reads_memory else None

    def forward(self, x):
        q, k, v = self.qkv(self.ln1(x)).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(z.transpose(1, 2).flatten(2))
        x = x + self.down(F.gelu(self.up(self.ln2(x))))
        return x if self.memory is None else x + self.memory(x)


class Plain(nn.Module):
    """Shares a model's parameters. `linear` is the kernel of its matrix products."""

    def __init__(self, model, linear=F.linear):
        super().__init__()
        self.embeddings, self.positions, self.linear = model.W_E, model.W_pos, linear
        self.layers = nn.ModuleList(Layer(block, linear) for block in model.blocks)
        self.norm = layer_norm(model.ln_final)

    def forward(self, tokens, positions=-1):
        x = F.embedding(tokens, self.embeddings) + self.positions[: tokens.shape[1]]
        for layer in self.layers:
            x = layer(x)
        return self.linear(self.norm(x[:, positions]), self.embeddings)
