"""Which modules of a layer are its attention, its MLP and their projections.

Whatever is found here is only a claim. `site_checks` tests it against the model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lmc_interp.descriptions.tracing import Called, Trace
from lmc_interp.modules import is_norm, module_at

_NAMES_IN_A_MAP = {
    **{role: f"attn.{role}" for role in ("q", "k", "v", "qkv", "o")},
    **dict.fromkeys(("attn", "attn_out"), "attn"),
    **dict.fromkeys(("mlp", "mlp_out"), "mlp"),
    "values": "mlp.out",
}
_ALIASES_IN_A_MAP = {
    "attn_out": "hook_attn_out",
    "mlp_out": "hook_mlp_out",
    "mid": "hook_resid_mid",
}


@dataclass(frozen=True)
class LayerParts:
    """Modules by their paths from the model.

    Attributes:
        roles: Any of "attn" and "mlp"; the projections "q", "k", "v" (or a fused "qkv"), "o" and
            "values"; "attn_out" and "mlp_out", whose outputs are added to the residual; and
            "mid", whose input is the residual between the two.
        lesioned: Each lesion group with a module whose parameters it covers.
    """

    roles: Mapping[str, str] = field(default_factory=dict)
    lesioned: Sequence[tuple[str, str]] = ()


def mapped_parts(block: Any, layer: str) -> LayerParts:
    """The parts of a layer, from the entry for its stack in a TransformerLens adapter's map."""

    def path_of(lens_name: str) -> str | None:
        component, names = block, [layer]
        for key in lens_name.split("."):
            if (component := component.submodules.get(key)) is None:
                return None
            names += [component.name] if component.name else []  # OPT's MLP has no module.
        return ".".join(names) if component.name else None

    lens_names = dict(_NAMES_IN_A_MAP)
    for role, alias in _ALIASES_IN_A_MAP.items():
        if isinstance(target := block.hook_aliases.get(alias), str):
            lens_names[role] = target.rpartition(".")[0]
    roles = {role: path for role, name in lens_names.items() if (path := path_of(name))}
    if dense := path_of("mlp.dense_out"):  # The dense layers of a mixture of experts.
        roles.setdefault("values", dense)
    groups = {"attn": "attention", "mlp": "mlp", "mlp.in": "mlp", "mlp.out": "mlp"}
    lesioned = [(group, path) for name, group in groups.items() if (path := path_of(name))]
    return LayerParts(roles, lesioned)


def guessed_parts(layer: Called, within: Sequence[Called]) -> LayerParts:
    """The parts of a layer that no adapter maps, from the calls that it makes.

    Attention is the outermost module with a name like "attn". The other projections are the MLP.
    """
    attentions = attention_modules(layer.path, within)
    projections = [call for call in within if call.is_projection]
    inside = [call for call in projections if any(map(call.is_within, attentions))]
    others = [call for call in projections if call not in inside]
    lesioned = [("attention", path) for path in attentions] + [("mlp", c.path) for c in others]
    if len(attentions) > 1:
        return LayerParts({}, lesioned)
    roles = {role: attentions[0] for role in ("attn", "attn_out") if attentions}
    if inside and inside[-1].d_out == layer.d_out:
        roles["o"] = roles["attn_out"] = inside[-1].path
    for role, word in {"q": "query", "k": "key", "v": "value"}.items():
        names = (role, f"{role}_proj", word)
        if named := [call.path for call in inside if call.path.rpartition(".")[2] in names]:
            roles[role] = named[0]
    if len(others) > 1 and others[-1].d_out == layer.d_out:
        roles["values"] = roles["mlp_out"] = others[-1].path
        norms = [call for call in within[: within.index(others[0])] if is_norm(call.module)]
        roles |= {"mid": norms[-1].path} if norms else {}
        parent = others[-1].path.rpartition(".")[0]
        holds_them_all = all(call.is_within(parent) for call in others)
        if holds_them_all and parent != layer.path and not any(c.is_within(parent) for c in inside):
            roles["mlp"] = parent
    return LayerParts(roles, lesioned)


def listed_layers(model: nn.Module, calls: Sequence[Called], run: Trace) -> list[str]:
    """The members of the list of modules that makes the most of these calls."""
    by_list: dict[str, list[str]] = {}
    for call in calls:
        parent = call.path.rpartition(".")[0]
        is_listed = isinstance(module_at(model, parent), nn.ModuleList | nn.Sequential)
        if is_listed and call.output.shape[:-1] == run.tokens.shape:
            by_list.setdefault(parent, []).append(call.path)
    busiest = max(by_list, key=lambda path: sum(c.is_within(path) for c in calls), default=None)
    return [] if busiest is None else by_list[busiest]


def attention_modules(path: str, within: Sequence[Called]) -> list[str]:
    """The outermost modules under a path that are named like attention."""
    named = [
        call
        for call in within
        if call.is_within(path)
        and call.path != path
        and any(word in call.path.rpartition(".")[2].lower() for word in ("attn", "attention"))
        and not is_norm(call.module)
    ]
    paths = dict.fromkeys(call.path for call in named)
    return [own for own in paths if not any(own.startswith(f"{other}.") for other in paths)]
