"""One application of a layer, as a chain of stages that a run can be resumed at."""

from collections.abc import Callable

from einops import repeat
from torch import nn
from transformer_lens import TransformerBridgeConfig

from lmc_interp.architectures.attention import Attention, PerHeadResidual
from lmc_interp.architectures.config import Config
from lmc_interp.architectures.experts import Experts
from lmc_interp.architectures.graph_tools import lacks_nodes, missing_node
from lmc_interp.architectures.layers import MLP, LayerNorm, Residual
from lmc_interp.architectures.layout import Layout
from lmc_interp.architectures.parts import Memory
from lmc_interp.architectures.registry import get_part
from lmc_interp.architectures.watching import HookPoint, watched

Stage = Callable[[Residual, Layout], Residual]


class Block(nn.Module):
    """Attention, an MLP and perhaps a memory read, each added to the residual.

    Applications of a looped layer share parameters but no module, so each has its own hooks.
    """

    hook_out_is_single_residual_stream = True

    def __init__(self, config: Config, cfg: TransformerBridgeConfig, reads_memory: bool) -> None:
        super().__init__()
        self.cfg = cfg
        self.lacks_nodes = lacks_nodes(config)
        self.hook_resid_pre = HookPoint()
        self.ln1 = LayerNorm(config.d_model)
        self.attn = Attention(config, cfg)
        self.hook_attn_out = HookPoint()
        self.hook_resid_mid = HookPoint()
        self.hook_mlp_in = HookPoint()
        self.ln2 = LayerNorm(config.d_model)
        self.mlp = MLP(config)
        self.hook_mlp_out = HookPoint()
        self.reads_memory = reads_memory
        if reads_memory:
            self.hook_resid_pre_memory = HookPoint()
            memory = Experts if config.memory is None else get_part(config.memory, Memory)
            self.memory = memory(config)
        self.hook_resid_post = HookPoint()

    def forward(self, resid: Residual, layout: Layout) -> Residual:
        for stage in self.stages().values():
            resid = stage(resid, layout)
        return resid

    def stages(self) -> dict[str, Stage]:
        """The stages in order, each under the name of the hook point that it starts with."""
        memory = {"hook_resid_pre_memory": self.add_memory} if self.reads_memory else {}
        return {
            "hook_resid_pre": self.add_attention,
            "hook_resid_mid": self.add_mlp,
            **memory,
            "hook_resid_post": self.leave,
        }

    def add_attention(self, resid: Residual, layout: Layout) -> Residual:
        # The previous block's output may be cached, and a hook here may write in place.
        resid = self.hook_resid_pre(resid.clone() if watched(self.hook_resid_pre) else resid)
        x = self._split_inputs(resid) if self.cfg.use_split_qkv_input else self.ln1(resid)
        return resid + self.hook_attn_out(self.attn(x, layout))

    def add_mlp(self, resid: Residual, layout: Layout) -> Residual:
        resid = self.hook_resid_mid(resid)
        x = self.hook_mlp_in(resid.clone()) if self.cfg.use_hook_mlp_in else resid
        return resid + self.hook_mlp_out(self.mlp(self.ln2(x)))

    def add_memory(self, resid: Residual, layout: Layout) -> Residual:
        resid = self.hook_resid_pre_memory(resid)
        return resid + self.memory(resid)

    def leave(self, resid: Residual, layout: Layout) -> Residual:
        return self.hook_resid_post(resid)

    @property
    def submodules(self) -> None:
        """TransformerLens reads this, and only this, before it builds a graph of edges."""
        if self.lacks_nodes:
            raise missing_node()

    def _split_inputs(self, resid: Residual) -> tuple[PerHeadResidual, ...]:
        per_head = repeat(resid, "b p d -> b p head d", head=self.cfg.n_heads)
        hooks = (self.attn.hook_q_input, self.attn.hook_k_input, self.attn.hook_v_input)
        return tuple(self.ln1(hook(per_head.clone())) for hook in hooks)
