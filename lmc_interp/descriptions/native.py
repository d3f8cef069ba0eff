"""The description of one of our transformers, with any parts that a user wrote."""

from dataclasses import asdict
from typing import Any, get_args

from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from lmc_interp.architectures.block import Block
from lmc_interp.architectures.experts import Experts
from lmc_interp.architectures.hook_names import axes_of_own_hook, step_aliases, why_off
from lmc_interp.architectures.transformer import Transformer
from lmc_interp.descriptions.description import Component, Description, Layer, Matrix, Point, Stage
from lmc_interp.descriptions.weight_groups import weight_groups, weight_of
from lmc_interp.modules import weight_at

Modules = dict[str, nn.Module]


def describe_native(model: Transformer) -> Description:
    """Its hook points are modules, and each application of a layer has its own."""
    config, modules = model.config, dict(model.named_modules(remove_duplicate=False))
    stages, stage_of = _stages(model)
    points, refused = {}, {}
    for name, path in _hooked_modules(model, modules).items():
        if complaint := why_off(name, model.cfg):
            refused[name] = complaint
        elif ".ln1." in name and model.cfg.use_split_qkv_input:
            refused[name] = f"{name} fires three times while use_split_qkv_input is on."
        else:
            layer = int(name.split(".")[1]) if name.startswith("blocks.") else None
            child = ".".join(name.split(".")[: 1 if layer is None else 3])
            axes = axes_of_own_hook(name, modules[path], config)
            points[name] = Point(name, path, axes, layer, stage=stage_of.get(child, 0))
    matrices = {
        component: found
        for component in get_args(Component)
        if (found := _matrices(model, modules, points, component))
    }
    if config.has_memory and "memory" not in matrices:
        refused["memory"] = (
            "Facts cannot be located or edited in this memory. It needs a `value_matrix`, and "
            "`hook_hidden`, or `hook_expert_ids` and `hook_expert_weights`, or all three."
        )
    blocks = [f"blocks.{layer}" for layer in range(config.n_layers)]
    in_slots = config.top_k * (4 * config.d_model + 3 * config.d_expert) if config.n_experts else 0
    declared = [2 * size for point in points.values() for size in point.axes.values()]
    aliases = step_aliases(config, points)
    for matrix in matrices.get("memory", {}).values():
        n_experts = len(weight_at(model, matrix.weight.name))
        points |= {point.name: point for point in matrix.summands(n_experts)}
    return Description(
        # Saved edits hold this. A new field must not change it, so has to default to None.
        identity=tuple(
            (name, value)
            for name, value in asdict(config).items()
            if name != "n_steps" and value is not None
        ),
        forward=_forward,
        entrances=("",),
        d_model=config.d_model,
        d_vocab=model.cfg.d_vocab,
        layers=tuple(Layer(b, b, (f"{b}.mlp",) if f"{b}.mlp" in modules else ()) for b in blocks),
        points=points,
        matrices=matrices,
        groups=weight_groups(model, _lesioned_parts(modules, blocks)),
        widest=max(in_slots, model.cfg.d_vocab, *declared),
        layers_per_step=config.layers_per_step,
        n_heads=config.n_heads,
        n_experts=config.n_experts,
        most_tokens=config.n_ctx,
        aliases=aliases,
        embedding="embed.weight",
        head="unembed",
        unembedding="unembed.weight",
        stages=stages if _is_a_chain_of_stages(model) else (),
        is_trusted=model.is_stock(),
        uses=_uses(model) if model.is_stock() else None,
        refused=refused,
    )


def _forward(
    model: Any,
    tokens: Int[Tensor, "row pos"],
    is_token: Bool[Tensor, "row pos"] | None,
    _: Any = None,
) -> Float[Tensor, "row pos d_vocab"]:
    if is_token is None:
        return model(tokens)
    if model.kg is None:
        return model(tokens, attention_mask=is_token)
    return model(tokens.where(is_token, model.kg.vocab.pad))


def _hooked_modules(model: Transformer, modules: Modules) -> dict[str, str]:
    """Each hook name with its module. A memory that was swapped in may have no hook point."""
    hooked = {name: name for name, module in modules.items() if isinstance(module, HookPoint)}
    for path in (f"blocks.{layer}.memory" for layer in model.config.memory_layers):
        if path in modules:
            hooked.setdefault(f"{path}.hook_out", path)
    return hooked


def _uses(model: Transformer) -> dict[str, tuple[str, ...]]:
    names: dict[int, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(weight), []).append(name)
    return {name: tuple(same) for same in names.values() for name in same}


def _is_a_chain_of_stages(model: Transformer) -> bool:
    """Whether the residual just goes from stage to stage, as the token tree needs."""
    return (
        type(model).forward is Transformer.forward
        and model.config.loop is None
        and all(type(block).forward is Block.forward for block in model.blocks)
    )


def _stages(model: Transformer) -> tuple[tuple[Stage, ...], dict[str, int]]:
    """The forward pass up to the unembedding, and the stage that calls each part of it."""
    stages, stage_of = [Stage("", "add_embeddings")], {}
    for layer, block in enumerate(model.blocks):
        path, starts = f"blocks.{layer}", block.stages() if isinstance(block, Block) else {}
        for child in block._modules:  # A block declares its children in the order of their calls.
            if child in starts:
                routes = child == "hook_resid_pre_memory" and type(block.memory) is Experts
                router = f"{path}.memory" if routes else None
                stages.append(
                    Stage(path, starts[child].__name__, child == "hook_resid_pre", router)
                )
            stage_of[f"{path}.{child}"] = len(stages) - 1
    stage_of["ln_final"] = len(stages)
    return (*stages, Stage("", "normalize")), stage_of


def _matrices(
    model: Transformer, modules: Modules, points: dict[str, Point], component: Component
) -> dict[int, Matrix]:
    stored = {id(weight): name for name, weight in model.named_parameters()}
    uses = dict(model.named_parameters(remove_duplicate=False))
    found = {}
    for layer in range(model.config.n_layers):
        path = f"blocks.{layer}.{component}"
        if component == "mlp":
            key, output, side, names = "values.weight", "values", "output", ["post", None, None]
        else:
            key, output, side = getattr(modules.get(path), "value_matrix", ""), "hook_out", "input"
            names = ["hidden", "expert_ids", "expert_weights"]
        hidden, ids, gates = (points.get(f"{path}.hook_{name}") for name in names)
        shown = hidden or gates
        if f"{path}.{key}" not in uses or shown is None or (ids is None) != (gates is None):
            continue
        axes, name = {"d_model": model.config.d_model}, f"{path}.values"
        product = Point(name, f"{path}.{output}", axes, layer, side, stage=shown.stage)  # type: ignore[arg-type]
        weight = weight_of(model, stored[id(uses[f"{path}.{key}"])])
        bias = uses.get(f"{path}.{key.removesuffix('weight')}bias")
        found[layer] = Matrix(weight, product, hidden, ids, gates, stored.get(id(bias)))
    return found


def _lesioned_parts(modules: Modules, blocks: list[str]) -> list[tuple[str, str]]:
    """A memory's `router` is a group of its own, and the rest of it is "experts"."""
    parts = {"attn": "attention", "mlp": "mlp", "memory.router": "router", "memory": "experts"}
    paths = ((group, f"{block}.{part}") for block in blocks for part, group in parts.items())
    return [(group, path) for group, path in paths if path in modules]
