"""A plain forward pass of one query, written from the paper's equations alone."""

import math

import torch
import torch.nn.functional as F


def no_hook(name, activation, expert_ids=None):
    return activation


def first_use(config, layer):
    """The first layer with this one's weights."""
    step, within = divmod(layer, config.layers_per_step)
    if config.loop == "injected":  # A prelude, a core that repeats, and a coda.
        return layer if step in (0, config.n_steps - 1) else config.layers_per_step + within
    return within if config.looped else layer


def reference_logits(config, weights, tokens, hook=no_hook, value_matrix=None):
    """The answer logits of a list of token ids.

    `hook(name, activation, expert_ids)` sees activations as [pos, ...], and
    `value_matrix(layer, component, pos, matrix)` may swap a value matrix for one of its uses.
    """
    value_matrix = value_matrix or (lambda layer, component, pos, matrix: matrix)
    n = len(tokens)

    def norm(x, name):
        centred = x - x.mean(-1, keepdim=True)
        scale = (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()
        return centred / scale * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def affine(x, name):
        return x @ weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)

    def gelu(x):
        return F.gelu(x, approximate="tanh" if config.activation == "gelu_new" else "none")

    def read_product_keys(h, layer, own):
        """By scoring every pair of keys."""
        at = f"blocks.{layer}.memory"
        x = norm(hook(f"{at}.hook_in", h), f"{own}.norm")
        halves = x @ weights[f"{own}.router.weight"].T + weights[f"{own}.router.bias"]
        first, second = halves.chunk(2, dim=-1)
        best = (first[:, :, None] + second[:, None]).flatten(1).topk(config.top_k)
        ids = hook(f"{at}.hook_expert_ids", best.indices)
        gates = hook(f"{at}.hook_expert_weights", best.values.softmax(-1), ids)
        table = weights[f"{own}.values.weight"][:, None]
        out = [gates[p] @ value_matrix(layer, "memory", p, table)[ids[p], 0] for p in range(n)]
        return hook(f"{at}.hook_out", torch.stack(out))

    def read_memory(h, layer, own):
        at = f"blocks.{layer}.memory"
        x = norm(hook(f"{at}.hook_in", h), f"{own}.ln")
        scores = hook(f"{at}.hook_router_logits", affine(x, f"{own}.router"))
        ids = scores.argsort(dim=-1, descending=True, stable=True)[:, : config.top_k]
        ids = hook(f"{at}.hook_expert_ids", ids)
        gates = hook(f"{at}.hook_expert_weights", scores.gather(1, ids).softmax(-1), ids)
        keys, key_bias = weights[f"{own}.keys.weight"], weights[f"{own}.keys.bias"]
        hidden = gelu(torch.einsum("pd,pkdh->pkh", x, keys[ids]) + key_bias[ids])
        hidden = hook(f"{at}.hook_hidden", hidden, ids)
        out = torch.zeros_like(h)
        for pos in range(n):
            values = value_matrix(layer, "memory", pos, weights[f"{own}.values.weight"])
            for expert, gate, key in zip(ids[pos], gates[pos], hidden[pos], strict=True):
                out[pos] += gate * (key @ values[expert] + weights[f"{own}.values.bias"][expert])
        return hook(f"{at}.hook_out", out)

    x = hook("hook_embed", weights["embed.weight"][tokens]) + weights["pos_embed.weight"][:n]
    for layer in range(config.n_layers):
        at = f"blocks.{layer}"
        own = f"blocks.{first_use(config, layer)}"
        if config.loop == "injected" and layer % config.layers_per_step == 0:
            step = config.step_of(layer)
            if step <= 1:
                injected = x
            x = x + injected @ weights["loop.mix.weight"].T * (0 < step < config.n_steps - 1)
        x = hook(f"{at}.hook_resid_pre", x)
        qkv = affine(norm(x, f"{own}.ln1"), f"{own}.attn.qkv").view(n, 3, config.n_heads, -1)
        q, k, v = (hook(f"{at}.attn.hook_{part}", qkv[:, i]) for i, part in enumerate("qkv"))
        scores = torch.einsum("qhd,khd->qhk", q, k) / math.sqrt(config.d_head)
        future = torch.ones(n, n).triu(1).bool()[:, None]
        pattern = hook(f"{at}.attn.hook_pattern", scores.masked_fill(future, -math.inf).softmax(-1))
        z = hook(f"{at}.attn.hook_z", torch.einsum("qhk,khd->qhd", pattern, v))
        x = x + hook(f"{at}.hook_attn_out", affine(z.reshape(n, -1), f"{own}.attn.out"))
        x = hook(f"{at}.hook_resid_mid", x)
        hidden = hook(f"{at}.mlp.hook_post", gelu(affine(norm(x, f"{own}.ln2"), f"{own}.mlp.keys")))
        values = weights[f"{own}.mlp.values.weight"]
        out = torch.stack([hidden[p] @ value_matrix(layer, "mlp", p, values) for p in range(n)])
        x = x + hook(f"{at}.hook_mlp_out", out + weights.get(f"{own}.mlp.values.bias", 0))
        if layer in config.memory_layers:
            x = hook(f"{at}.hook_resid_pre_memory", x)
            first = config.memory_layers[0] if config.shared_memory else layer
            x = x + (read_product_keys if config.memory else read_memory)(
                x, layer, f"blocks.{first}.memory"
            )
        x = hook(f"{at}.hook_resid_post", x)
    return norm(x, "ln_final")[-1] @ weights["embed.weight"].T
