"""Hook names: aliases by step, the hooks that a flag turns on, and where positions lie."""

from collections.abc import Collection

from lmc_interp.architectures.config import Config
from lmc_interp.errors import unknown

_FLAGS = {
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


def flag_for(name: str) -> str | None:
    """The attribute of `cfg` without which a hook point does not fire, if there is one."""
    return _FLAGS.get(name.rpartition(".")[2])


def position_axis(name: str) -> int:
    """The axis of a hook point's activation that runs over (query) positions."""
    return 2 if name.endswith(("hook_pattern", "hook_attn_scores")) else 1
