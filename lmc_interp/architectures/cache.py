"""An `ActivationCache` that knows step aliases and the memory's share of the residual."""

from typing import Any

import torch
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import get_act_name

from lmc_interp.architectures.hook_names import unknown_hook


class Cache(ActivationCache):
    """Activations by hook name. Decompositions have an `L_mem_out` row for each memory read."""

    model: Any

    @classmethod
    def of(cls, plain: ActivationCache, model: Any) -> Cache:
        """The same activations as TransformerLens's own cache holds."""
        cache = cls(plain.cache_dict, model, plain.has_batch_dim)
        cache.input_ids = plain.input_ids
        return cache

    def __getitem__(self, key: Any) -> Tensor:
        if not isinstance(key, str):
            return super().__getitem__(key)
        name = self._own_name(key)
        if name in self.cache_dict:
            return self.cache_dict[name]
        if name in self.model.hook_dict:
            raise KeyError(f"{key} is not in this cache: the run left it out.")
        raise KeyError(str(unknown_hook(key, [*self.model.hook_dict, *self.model.hook_aliases])))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._own_name(key) in self.cache_dict

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> Cache:
        return Cache.of(super().apply_slice_to_batch_dim(batch_slice), self.model)

    def get_full_resid_decomposition(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        expand_neurons: bool = True,
        apply_ln: bool = False,
        pos_slice: Any = None,
        return_labels: bool = False,
        project_output_onto: Tensor | None = None,
    ) -> Any:
        stack, labels = super().get_full_resid_decomposition(
            layer, mlp_input, expand_neurons, apply_ln, pos_slice, True, project_output_onto
        )
        reads, read_labels = self.decompose_resid(
            layer,
            mlp_input,
            mode="memory",  # type: ignore[arg-type]
            pos_slice=pos_slice,
            incl_embeds=False,
            return_labels=True,
        )
        if apply_ln:
            reads = self.apply_ln_to_stack(
                reads, layer, mlp_input, pos_slice, has_batch_dim=self.has_batch_dim
            )
        if project_output_onto is not None:
            reads = reads @ project_output_onto
        stack = torch.cat([stack, reads])
        return (stack, labels + read_labels) if return_labels else stack

    def _resid_component_plan(
        self, layer: int, mode: Any = "all", mlp_input: bool = False, incl_embeds: bool = True
    ) -> Any:
        if (loop := self.model.config.loop) is not None:
            raise NotImplementedError(
                f"The loop {loop!r} may change the residual between steps, so the layers' outputs "
                "need not add up to it."
            )
        reads = {
            f"{read}_mlp_out": (
                [f"{read}_mem_out"],
                lambda read=read: [self[f"blocks.{read}.memory.hook_out"]],
            )
            for read in self.model.config.memory_layers
            if read < layer and mode in ("all", "memory")
        }
        plan = []
        for labels, rows in super()._resid_component_plan(layer, mode, mlp_input, incl_embeds):
            if mode != "memory" or labels[0].endswith("embed"):
                plan.append((labels, rows))
            if labels[0] in reads:
                plan.append(reads[labels[0]])
        return plan

    def _own_name(self, key: str) -> str:
        name = key.removesuffix("_grad")
        return self.model.hook_aliases.get(name, get_act_name(name)) + key[len(name) :]
