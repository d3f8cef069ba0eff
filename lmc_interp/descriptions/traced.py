"""The description of a model that has no hook points, from a trace and the parts of its layers."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from inspect import signature
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
lazy from transformers import DynamicCache

from lmc_interp.descriptions.attaching import first_of
from lmc_interp.descriptions.description import (
    Component,
    Description,
    Forward,
    Layer,
    Matrix,
    Point,
)
from lmc_interp.descriptions.layer_parts import LayerParts
from lmc_interp.descriptions.layer_points import layer_points
from lmc_interp.descriptions.mixtures import Mixture, find_mixture
from lmc_interp.descriptions.tracing import Called, Trace
from lmc_interp.descriptions.weight_groups import weight_groups, weight_of

Readout = Callable[[Any], Float[Tensor, "batch pos d_vocab"]]
PartsOf = Callable[[Called, list[Called]], LayerParts]


def forward_of(model: nn.Module, readout: Readout | None = None) -> Forward:
    """A call in Hugging Face's manner, with those of its keywords that the model takes."""
    accepted = set(signature(type(model).forward).parameters)
    readout = readout or (lambda output: first_of(getattr(output, "logits", output)))

    def forward(
        model: nn.Module,
        tokens: Int[Tensor, "row pos"],
        is_token: Bool[Tensor, "row all"] | None,
        cache: Any = None,
    ) -> Float[Tensor, "row pos d_vocab"]:
        mask = torch.ones_like(tokens) if is_token is None else is_token.long()
        options: dict[str, Any] = {"attention_mask": mask, "use_cache": cache is not None}
        if cache is not None:
            options["past_key_values"] = cache
        if is_token is not None and not is_token[:, 0].all():
            options["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = model(tokens, **{k: v for k, v in options.items() if k in accepted})
        return readout(output).to(tokens.device)

    return forward


def cache_maker(model: Any) -> Callable[[], Any] | None:
    """Hugging Face's cache of keys and values, for a model that takes one."""
    if "past_key_values" not in signature(type(model).forward).parameters:
        return None
    return partial(DynamicCache, config=getattr(model, "config", None))


def describe_traced(
    model: nn.Module, forward: Forward, run: Trace, layer_paths: Collection[str], parts_of: PartsOf
) -> Description:
    """Each call of one of these modules is a layer."""
    found = list(calls_of(run.calls, layer_paths))
    repeats, calls_so_far = len(found) > len({layer.path for layer, _ in found}), Counter[str]()
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    layers, lesioned, matrices, most_heads = [], [], {}, 1
    mixtures: dict[int, Mixture] = {}
    points: dict[str, Point] = {}
    refused: dict[str, str] = {}
    for number, (layer, within) in enumerate(found):
        parts, by_path = parts_of(layer, within), {call.path: call for call in within}
        roles = {role: by_path[path] for role, path in parts.roles.items() if path in by_path}
        during = (layer.path, calls_so_far[layer.path]) if repeats else None
        calls_so_far[layer.path] += 1
        n_heads = _n_heads(roles.get("attn"), config)
        own, missing = layer_points(number, layer, roles, n_heads, during)
        points, refused, most_heads = points | own, refused | missing, max(most_heads, n_heads or 1)
        tokenwise = tuple(roles[role].path for role in ("o", "mlp") if role in roles)
        projections = (roles[role].path for role in ("q", "k", "v", "qkv") if role in roles)
        layers.append(Layer(layer.path, layer.path, tokenwise, tuple(dict.fromkeys(projections))))
        lesioned += [(group, path) for group, path in parts.lesioned if path in by_path]
        if (values := roles.get("values")) and "weight" in values.module._parameters:
            name, axes = f"blocks.{number}.mlp", {"d_model": values.d_out}
            product = Point(f"{name}.values", values.path, axes, number, during=during)
            weight = weight_of(model, f"{values.path}.weight")
            matrices[number] = Matrix(weight, product, own[f"{name}.hook_post"])
        if mixture := find_mixture(number, layer, within, during):
            mixtures[number], points = mixture, {**points, **mixture.points}

    first, last = found[0][0], found[-1][0]
    before, after = run.calls[: run.calls.index(first)], run.calls[run.calls.index(last) + 1 :]
    tables = [call for call in before if isinstance(call.module, nn.Embedding)]
    points |= _embedding_points(tables)
    d_vocab, maps = run.logits.shape[-1], [call for call in after if call.is_projection]
    head = maps[-1] if maps and maps[-1].d_out == d_vocab else None
    reads_the_residual = head and len(maps) == 1 and "weight" in head.module._parameters
    by_component: dict[Component, dict[int, Matrix]] = {
        "mlp": matrices,
        "memory": {number: mixture.matrix for number, mixture in mixtures.items()},
    }
    routed = [part for mixture in mixtures.values() for part in mixture.lesioned]
    widest = widest_within(run, [call for _, within in found for call in within])
    return Description(
        identity=(first.d_out, d_vocab),
        forward=forward,
        entrances=("",),
        d_model=first.d_out,
        d_vocab=d_vocab,
        layers=tuple(layers),
        points=points,
        matrices={component: own for component, own in by_component.items() if own},
        # The experts and the router are part of the MLP's group too.
        groups=weight_groups(model, lesioned) | weight_groups(model, routed),
        widest=max([widest, *(mixture.widest for mixture in mixtures.values())]),
        n_experts=max((mixture.n_experts for mixture in mixtures.values()), default=0),
        memory_is_in_mlp=bool(mixtures),
        n_heads=most_heads,
        most_tokens=getattr(config, "max_position_embeddings", None),
        embedding=f"{tables[0].path}.weight" if tables else None,
        head=head.path if head else None,
        unembedding=f"{head.path}.weight" if head and reads_the_residual else None,
        new_cache=cache_maker(model),
        layer_outputs=last.n_outputs,
        refused=refused,
    )


def calls_of(calls: list[Called], paths: Collection[str]) -> Iterator[tuple[Called, list[Called]]]:
    """Each call of one of these modules, with the calls that it made."""
    since: list[Called] = []
    for call in calls:
        if call.path in paths:
            yield call, [inner for inner in since if inner.is_within(call.path)]
            since = []
        else:
            since.append(call)


def widest_within(run: Trace, calls: list[Called]) -> int:
    """The numbers that a token needs at once: three of the widest tensor, as in a gated MLP."""
    tensors = [x for call in calls for x in (call.input, call.output) if x is not None]
    return 3 * max((x.numel() // run.tokens.numel() for x in tensors), default=0)


def _embedding_points(tables: list[Called]) -> dict[str, Point]:
    """The first table holds the tokens. One for positions is known by its name."""
    by_name = {"hook_embed": tables[0]} if tables else {}
    for table in tables[1:]:
        if "wpe" in table.path or "pos" in table.path:
            by_name["hook_pos_embed"] = table
    return {n: Point(n, call.path, {"d_model": call.d_out}, None) for n, call in by_name.items()}


def _n_heads(attention: Called | None, config: Any) -> int | None:
    owners = (config, attention.module if attention else None)
    names = ("num_attention_heads", "num_heads", "n_heads", "n_head")
    counts = (getattr(owner, name, None) for owner in owners for name in names)
    return next((count for count in counts if isinstance(count, int)), None)
