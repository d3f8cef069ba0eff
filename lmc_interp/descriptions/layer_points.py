"""The points of one layer of a model that has no hook points of its own."""

from collections.abc import Mapping
from typing import Any

import torch

from lmc_interp.descriptions.description import Point
from lmc_interp.descriptions.tracing import Called

Roles = Mapping[str, Called]

NO_VALUES = "its MLP has no single output projection, as in a mixture of experts"
_ADDED = {"hook_attn_out": "attn_out", "hook_mlp_out": "mlp_out"}


def layer_points(
    number: int, layer: Called, roles: Roles, n_heads: int | None, during: tuple[str, int] | None
) -> tuple[dict[str, Point], dict[str, str]]:
    """The points that a layer's parts give, and why those that one would expect are missing."""
    points: dict[str, Point] = {}
    resid = {"d_model": layer.d_out}

    def add(kind: str, call: Called, axes: Mapping[str, int], **options: Any) -> None:
        name = f"blocks.{number}.{kind}"
        points[name] = Point(name, call.path, axes, number, during=during, **options)

    add("hook_resid_pre", layer, resid, side="input")
    add("hook_resid_post", layer, resid)
    for kind, role in _ADDED.items():
        if role in roles:  # Granite scales what its sublayers add.
            add(kind, roles[role], resid, scale=getattr(layer.module, "residual_multiplier", 1.0))
    if "mid" in roles:
        add("hook_resid_mid", roles["mid"], resid, side="input", in_place=True)
    if "values" in roles:
        add("mlp.hook_post", roles["values"], {"neuron": roles["values"].d_in}, side="input")
    if n_heads and "attn" in roles:
        add("attn.hook_attn_scores", roles["attn"], {"head": n_heads, "key": 0}, side="scores")
        add("attn.hook_pattern", roles["attn"], {"head": n_heads, "key": 0}, side="pattern")
    if n_heads and "o" in roles and roles["o"].d_in % n_heads == 0:
        d_head = roles["o"].d_in // n_heads
        add("attn.hook_z", roles["o"], {"head": n_heads, "d_head": d_head}, side="input")
        for role, (call, columns) in _projections(roles, n_heads, d_head).items():
            heads = (call.d_out if columns is None else len(columns)) // d_head
            add(f"attn.hook_{role}", call, {"head": heads, "d_head": d_head}, columns=columns)
    return points, _missing(number, roles, points)


def _projections(
    roles: Roles, n_heads: int, d_head: int
) -> dict[str, tuple[Called, tuple[int, ...] | None]]:
    """The module, and if it is fused the columns, of the queries, the keys and the values."""
    if "qkv" not in roles:
        found = {role: (roles[role], None) for role in "qkv" if role in roles}
        return {r: each for r, each in found.items() if n_heads * d_head % each[0].d_out == 0}
    fused, z = roles["qkv"], roles["o"].input
    n_groups = (fused.d_out // d_head - n_heads) // 2
    if z is None or n_groups < 1 or fused.d_out != (n_heads + 2 * n_groups) * d_head:
        return {}
    heads = torch.arange(fused.d_out).view(-1, d_head)
    one_after_another = heads.split([n_heads, n_groups, n_groups])
    group_by_group = heads.view(n_groups, -1, d_head).split([n_heads // n_groups, 1, 1], dim=1)
    for layout in (one_after_another, group_by_group):
        # The first token attends only to itself, so each head's output there is its value.
        values = fused.output.flatten(end_dim=-2)[0, layout[2].reshape(n_groups, d_head)]
        expected = values.repeat_interleave(n_heads // n_groups, dim=0).flatten()
        if (z.flatten(end_dim=-2)[0] - expected).norm() <= 0.02 * expected.norm():
            columns = (tuple(part.flatten().tolist()) for part in layout)
            return {role: (fused, own) for role, own in zip("qkv", columns, strict=True)}
    return {}


def _missing(number: int, roles: Roles, points: Mapping[str, Point]) -> dict[str, str]:
    reasons: dict[str, str] = {}
    if "attn" in roles:
        layout = "the layout of its attention's projections is not one that we know"
        reasons |= {f"attn.hook_{role}": layout for role in "qkv"}
    if "attn" in roles and "mlp_out" in roles:
        reasons["hook_resid_mid"] = "its attention and its MLP read the same residual"
    if "mlp" in roles:
        reasons["mlp.hook_post"] = NO_VALUES
    names = {f"blocks.{number}.{kind}": reason for kind, reason in reasons.items()}
    return {n: f"This model has no {n}: {why}." for n, why in names.items() if n not in points}
