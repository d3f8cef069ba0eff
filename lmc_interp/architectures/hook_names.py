"""Hook names: aliases by step, the hooks that a flag turns on, and the axes that they imply."""

from collections.abc import Collection
from typing import Any

from torch import nn

from lmc_interp.architectures.config import Config
from lmc_interp.errors import unknown

FLAGS = {
    "hook_result": "use_attn_result",
    "hook_q_input": "use_split_qkv_input",
    "hook_k_input": "use_split_qkv_input",
    "hook_v_input": "use_split_qkv_input",
    "hook_mlp_in": "use_hook_mlp_in",
}


def step_aliases(config: Config, names: Collection[str]) -> dict[str, str]:
    """The hook point that each `steps.S...` name stands for.

    They are not hook points themselves: TransformerLens reads a name's first integer as the
    layer, and a filter would hook the same point twice.
    """
    aliases = {}
    for step in range(config.n_steps):
        first, last = config.layers_of(step)[0], config.layers_of(step)[-1]
        aliases[f"steps.{step}.hook_in"] = f"blocks.{first}.hook_resid_pre"
        aliases[f"steps.{step}.hook_out"] = f"blocks.{last}.hook_resid_post"
        for name in names:
            if name.startswith(f"blocks.{last}.memory."):
                aliases[f"steps.{step}.{name.split('.', 2)[2]}"] = name
    return aliases


def unknown_hook(name: str, names: Collection[str]) -> ValueError:
    """The error for a name that is no hook, listing its siblings at other layers or steps."""
    ending = name.split(".", 2)[-1]
    siblings = [known for known in names if known.split(".", 2)[-1] == ending]
    return unknown("hook", name, siblings or names)


def why_off(name: str, cfg: Any) -> str | None:
    """The complaint about a hook point that needs a flag of `cfg`, if that flag is off."""
    flag = FLAGS.get(name.rpartition(".")[2])
    if flag is None or getattr(cfg, flag, False):
        return None
    return f"{name} is off. Call `model.set_{flag}(True)` first."


def position_axis(name: str) -> int:
    """The axis of a hook point's activation that runs over (query) positions."""
    return 2 if name.endswith(("hook_pattern", "hook_attn_scores")) else 1


def axes_by_name(hook: str, sizes: Any) -> dict[str, int]:
    """The axes that a TransformerLens hook name implies, with the sizes of a config."""
    match hook.rpartition(".hook_")[2]:
        case "q" | "z":
            return {"head": sizes.n_heads, "d_head": sizes.d_head}
        case "k" | "v":
            heads = getattr(sizes, "n_key_value_heads", None) or sizes.n_heads
            return {"head": heads, "d_head": sizes.d_head}
        case "result" | "q_input" | "k_input" | "v_input":
            return {"head": sizes.n_heads, "d_model": sizes.d_model}
        case "pattern" | "attn_scores":
            return {"head": sizes.n_heads, "key": 0}
        case "pre" | "pre_linear" | "post":
            return {"neuron": sizes.d_mlp}
        case "scale":
            return {"scale": 1}
        case _:
            return {"d_model": sizes.d_model}


def axes_of_own_hook(name: str, point: nn.Module, config: Config) -> dict[str, int]:
    """The axes of a hook point in one of our models: as declared, or else as its name implies."""
    if declared := getattr(point, "axes", None):
        return declared
    match name.rpartition(".hook_")[2]:
        case "router_logits":
            return {"expert": config.n_experts}
        case "expert_ids" | "expert_weights":
            return {"slot": config.top_k}
        case "hidden":
            return {"slot": config.top_k, "neuron": config.d_expert}
        case _:
            return axes_by_name(name, config)
