"""The description of a TransformerLens `TransformerBridge`, whose own hook points are used."""

from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from lmc_interp.architectures.hook_names import axes_by_name, why_off
from lmc_interp.descriptions.description import Description, Layer, Matrix, Point
from lmc_interp.descriptions.layer_points import NO_VALUES
from lmc_interp.descriptions.traced import cache_maker, widest_within
from lmc_interp.descriptions.tracing import trace
from lmc_interp.descriptions.weight_groups import weight_groups, weight_of

_WRAPPED = "_original_component"


def root_of_bridge(bridge: Any) -> nn.Module:
    """One tree with all its modules. The model that a bridge wraps is not among its own."""
    return nn.ModuleDict({"bridge": bridge, "model": bridge.original_model})


def describe_bridge(root: Any) -> Description:
    """Each of its `blocks` is a layer."""
    bridge, modules = root["bridge"], dict(root.named_modules())
    if not hasattr(bridge, "blocks") or not hasattr(bridge, "unembed"):
        raise ValueError(
            "Only a bridge with one stack of `blocks` and an `unembed` will do. Pass the Hugging "
            "Face model itself."
        )
    run, paths = trace(root, _forward), {module: path for path, module in modules.items()}
    points, aliases, refused = _hook_points(bridge, paths)
    layers, lesioned, matrices = [], [], {}
    for number, block in enumerate(bridge.blocks):
        attn, mlp = _child(block, "attn"), _child(block, "mlp")
        tokenwise = tuple(paths[part] for part in (_child(attn, "o"), mlp) if part is not None)
        layers.append(Layer(paths[block], paths[_child(block, _WRAPPED)], tokenwise))
        groups = {"attention": attn, "mlp": mlp}
        lesioned += [(group, paths[part]) for group, part in groups.items() if part is not None]
        if mlp is None:
            continue
        # On a mixture of experts, the bridge makes this name an alias of the MLP's output.
        name = f"blocks.{number}.mlp.hook_post"
        points.pop(name, None)
        aliases.pop(name, None)
        if (matrix := _value_matrix(root, mlp, number, paths)) and matrix.hidden:
            matrices[number], points[name] = matrix, matrix.hidden
        else:
            refused[name] = f"This model has no {name}: {NO_VALUES}."

    last = [call for call in run.calls if call.path == layers[-1].body][-1]
    after = run.calls[run.calls.index(last) + 1 :]
    others = [c for c in after if isinstance(c.module, nn.Linear) and c.d_out != bridge.cfg.d_vocab]
    head = paths[bridge.unembed]
    return Description(
        identity=(bridge.cfg.d_model, run.logits.shape[-1]),
        forward=_forward,
        entrances=("model",),
        text_entrances={"bridge": _with_mask_of_texts},
        d_model=bridge.cfg.d_model,
        d_vocab=run.logits.shape[-1],
        layers=tuple(layers),
        points=points,
        matrices={"mlp": matrices} if matrices else {},
        groups=weight_groups(root, lesioned),
        widest=widest_within(run, [call for call in run.calls if call.is_within("bridge.blocks")]),
        n_heads=bridge.cfg.n_heads,
        most_tokens=bridge.cfg.n_ctx,
        aliases=aliases,
        embedding=f"{paths[bridge.embed]}.{_WRAPPED}.weight",
        head=head,
        unembedding=None if others else f"{head}.{_WRAPPED}.weight",
        new_cache=cache_maker(bridge.original_model),
        layer_outputs=last.n_outputs,
        refused=refused,
    )


def encode_as_bridge(bridge: Any, text: str) -> list[int]:
    """A prompt's tokens as TransformerLens makes them."""
    tokens = bridge.to_tokens(text, truncate=False, move_to_device=False)[0].tolist()
    # A chat template brings a BOS of its own.
    is_doubled = tokens[:2] == [bridge.tokenizer.bos_token_id] * 2
    return tokens[1:] if is_doubled else tokens


def _forward(
    root: Any,
    tokens: Int[Tensor, "row pos"],
    is_token: Bool[Tensor, "row all"] | None,
    cache: Any = None,
) -> Float[Tensor, "row pos d_vocab"]:
    mask = None if is_token is None else is_token.long()
    return root["bridge"](tokens, attention_mask=mask, past_key_values=cache)


def _with_mask_of_texts(bridge: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """A bridge pads a list of texts on the right without telling its model. This tells it."""
    texts, side = arguments.get("input"), arguments.get("padding_side")
    if not isinstance(texts, list) or arguments.get("attention_mask") is not None:
        return {}
    if (side or bridge.tokenizer.padding_side) != "right":
        return {}
    each = (bridge.to_tokens(text, prepend_bos=arguments.get("prepend_bos")) for text in texts)
    ones = [torch.ones_like(tokens[0]) for tokens in each]
    return {"attention_mask": nn.utils.rnn.pad_sequence(ones, batch_first=True)}


def _child(module: nn.Module | None, name: str) -> Any:
    return None if module is None else module._modules.get(name)


def _value_matrix(root: Any, mlp: nn.Module, layer: int, paths: dict[Any, str]) -> Matrix | None:
    """In compatibility mode its projection is not called, so hook points stand for it."""
    values = _child(mlp, "out" if "out" in mlp._modules else "dense_out")
    if values is None or "weight" not in _child(values, _WRAPPED)._parameters:
        return None
    weight, name = weight_of(root, f"{paths[values]}.{_WRAPPED}.weight"), f"blocks.{layer}.mlp"
    # The config's d_mlp is a guess for some architectures, and layers may differ.
    d_mlp, d_model = (values.weight.T if weight.is_transposed else values.weight).shape
    hidden = Point(f"{name}.hook_post", paths[values.hook_in], {"neuron": d_mlp}, layer, "lens")
    product = Point(f"{name}.values", paths[values.hook_out], {"d_model": d_model}, layer, "input")
    return Matrix(weight, product, hidden)


def _hook_points(
    bridge: Any, paths: dict[Any, str]
) -> tuple[dict[str, Point], dict[str, str], dict[str, str]]:
    """The points, the aliases and the refusals among a bridge's hook names."""
    by_module: dict[nn.Module, list[str]] = {}
    for name, module in bridge.hook_dict.items():
        by_module.setdefault(module, []).append(name)
    points, refused = {}, {}
    aliases: dict[str, str] = {}
    for module, names in by_module.items():
        # The classic names say what an activation is; "hook_in" and "hook_out" do not.
        classic = [name for name in names if not name.endswith(("hook_in", "hook_out"))]
        classic = classic or names[:1]
        aliases |= {name: classic[0] for name in names if name not in classic}
        for name in classic:
            if complaint := why_off(name, bridge.cfg):
                refused[name] = complaint
            elif module in paths:
                layer = int(name.split(".")[1]) if name.startswith("blocks.") else None
                # That point is the input of the second norm, which only borrows the residual.
                in_place = name.endswith("hook_resid_mid")
                axes = axes_by_name(name, bridge.cfg)
                points[name] = Point(name, paths[module], axes, layer, "lens", in_place=in_place)
    return points, aliases, refused
