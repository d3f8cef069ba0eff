"""The engine's view of a TransformerLens `TransformerBridge`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.hook_names import flag_for, position_axis, unknown_hook
from lmc_interp.architectures.watching import watched
from lmc_interp.architectures.weights import Weights
from lmc_interp.backends.base import BakedEdits, CallListener, Hook, Model
from lmc_interp.backends.bridge_weights import Holder, holders, value_projection
from lmc_interp.backends.resolve import axes_by_name
from lmc_interp.backends.text import TextBackend, evaluating
from lmc_interp.data.queries import Queries


class BridgeBackend(TextBackend):
    """Stage 2L + 1 is block L, and stage 2L + 2 is the residual that leaves it."""

    kind = "a TransformerBridge"

    def __init__(self, model: Model) -> None:
        # The wrapped model is not among the bridge's own modules.
        super().__init__(model, nn.ModuleList([model, model.original_model]), model.tokenizer)
        if not hasattr(model, "blocks") or not hasattr(model, "unembed"):
            raise ValueError("Only a bridge with one stack of `blocks` and an `unembed` will do.")
        self.cfg, self.d_vocab = model.cfg, model.cfg.d_vocab
        self.most_tokens = self.cfg.n_ctx
        self.config = Config(
            d_model=self.cfg.d_model, n_heads=1, layers_per_step=1, n_steps=len(model.blocks)
        )

    def encode(self, text: str) -> list[int]:
        tokens = self.model.to_tokens(text, truncate=False, move_to_device=False)[0].tolist()
        # A chat template brings a BOS of its own.
        doubled = tokens[:2] == [self.tokenizer.bos_token_id] * 2
        return tokens[doubled:]

    @cached_property
    def hook_names(self) -> Collection[str]:
        return self._points

    def hook_name(self, name: str) -> str:
        if name not in self._points:
            raise unknown_hook(name, self._points)
        # The classic alias says what an activation is; "hook_in" and "hook_out" do not.
        name = self._aliases.get(self._points[name], name)
        if (flag := flag_for(name)) and not getattr(self.cfg, flag, False):
            raise ValueError(f"{name} is off. Call `model.set_{flag}(True)` first.")
        return name

    def axes_of(self, hook: str) -> dict[str, int]:
        axes = axes_by_name(hook, self.cfg)
        # The config's d_mlp is a guess for some architectures, and layers may differ.
        values = (
            self.weights.get(hook.rpartition(".")[0] + ".values.weight")
            if "neuron" in axes
            else None
        )
        return axes if values is None else {"neuron": len(values)}

    def stage_of(self, module: str) -> int:
        if not module.startswith("blocks."):
            return 0 if "embed" in module and "unembed" not in module else 2 * len(self.blocks) + 1
        return 2 * int(module.split(".")[1]) + 1 + module.endswith("hook_resid_post")

    @cached_property
    def blocks(self) -> list[Any]:
        """The bridge's blocks."""
        return list(self.model.blocks)

    @property
    def can_resume(self) -> bool:
        """Whether blocks pass on nothing but the residual, and no token sees a later one."""
        shares_keys = getattr(self.model.original_model.config, "num_kv_shared_layers", 0)
        is_causal = self.cfg.attention_dir == "causal" and self.model.adapter.supports_causal_loss
        return is_causal and not shares_keys

    @cached_property
    def is_watched(self) -> bool:
        return any(_has_foreign_hook(module) for module in self.module.modules() if watched(module))

    def forward(
        self, queries: Queries, hooks: Sequence[tuple[str, Hook]], last_stage: int | None = None
    ) -> Float[Tensor, "row d_vocab"] | None:
        is_token, fired = queries.is_token, Counter[int]()

        def checked(number: int, module: nn.Module, inputs: Any, output: Tensor) -> Any:
            name, hook = hooks[number]
            fired[number] += 1
            self._check_shape(name, output, queries)
            return hook(module, inputs, output)

        hidden = not self.is_watched
        # Without a mask, an outer `applied` would take a prompt's final EOS for padding.
        plain = hidden and is_token.all()
        options: dict[str, Any] = {} if plain else {"attention_mask": is_token.long()}
        if hidden and last_stage is not None and last_stage <= 2 * len(self.blocks):
            options["stop_at_layer"] = (last_stage + 1) // 2
        with ExitStack() as stack:
            stack.enter_context(evaluating(self.module))
            self._attach(stack, [(n, partial(checked, i)) for i, (n, _) in enumerate(hooks)])
            if hidden and not any("unembed" in name for name, _ in hooks):
                last_only = self.model.unembed.register_forward_pre_hook(lambda _, x: x[0][:, -1:])
                stack.enter_context(last_only)
            output = self.model(queries.tokens.clamp(min=0), **options)
        for number, (name, _) in enumerate(hooks):
            if fired[number] != 1:
                advice = " For a model that loops, use `looped`." if fired[number] else ""
                raise ValueError(f"{name} fired {fired[number]} times in this model.{advice}")
        return None if "stop_at_layer" in options else output[:, -1].clone()

    def numbers_per_token(self, width: int) -> int:
        cfg = self.cfg
        widest = max(3 * (cfg.d_mlp or 0), 6 * cfg.d_model + 3 * cfg.n_heads * width)
        return max(widest, self.d_vocab * self.is_watched) + 4 * cfg.d_model

    @contextmanager
    def following(
        self, listener: CallListener, hooks: Iterable[tuple[str, Hook]]
    ) -> Iterator[None]:
        def tell(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            tokens = kwargs.get("input_ids", args[0] if args else None)
            if tokens is None:
                raise ValueError("Under `applied`, call the model with text or token ids.")
            mask, past = kwargs.get("attention_mask"), kwargs.get("past_key_values")
            continues = past is not None and past.get_seq_length() > 0
            if mask is not None:
                is_token = mask[:, -tokens.shape[1] :].bool()
            else:
                is_token = torch.ones_like(tokens).bool() if continues else self.is_token(tokens)
            listener(tokens, is_token, continues)

        with ExitStack() as stack:
            inner = self.model.original_model
            stack.enter_context(inner.register_forward_pre_hook(tell, with_kwargs=True))
            self._attach(stack, hooks)
            yield

    @cached_property
    def weights(self) -> Weights:
        return {name: holder.weight for name, holder in self._parameters.items()}

    @contextmanager
    def substituted(self, weights: Weights) -> Iterator[None]:
        with ExitStack() as stack:
            for name, weight in weights.items():
                holder = self._parameters[name]
                stack.callback(setattr, holder.module, holder.attribute, holder.parameter)
                holder.install(weight)
            yield

    def rebuilt(self, weights: Weights, edits: BakedEdits) -> Model:
        if self.is_watched:
            raise ValueError("A copy of this bridge would keep its hooks. Remove them first.")
        copy = BridgeBackend(deepcopy(self.model))
        for name, weight in weights.items():
            copy._parameters[name].install(weight)
        return copy.model

    @property
    def embedding(self) -> Float[Tensor, "d_vocab d_model"]:
        return self.model.embed.original_component.weight.detach()

    @property
    def unembedding(self) -> Float[Tensor, "d_vocab d_model"]:
        return self.model.unembed.original_component.weight.detach()

    def lens(self, resid: Float[Tensor, "row d_model"]) -> Float[Tensor, "row d_vocab"]:
        if hasattr(self.model, "ln_final"):
            resid = self.model.ln_final.original_component(resid)
        logits = self.model.unembed.original_component(resid)
        cap = getattr(self.cfg, "output_logits_soft_cap", None) or 0
        return cap * (logits / cap).tanh() if cap > 0 else logits

    @cached_property
    def _points(self) -> dict[str, HookPoint]:
        return self.model.hook_dict

    @cached_property
    def _aliases(self) -> dict[HookPoint, str]:
        classic = (
            item for item in self._points.items() if not item[0].endswith(("hook_in", "hook_out"))
        )
        return {point: name for name, point in reversed(list(classic))}

    @cached_property
    def _parameters(self) -> dict[str, Holder]:
        return holders(self.blocks)

    def _attach(self, stack: ExitStack, hooks: Iterable[tuple[str, Hook]]) -> None:
        for name, hook in hooks:
            if name.endswith(".mlp.values"):
                block = self.blocks[self.stage_of(name) // 2]
                module = value_projection(block)
                if module is None:
                    raise self.unsupported("Edits of an MLP without one output projection")
                point = block.mlp.out.hook_out
            else:
                module = point = self._points[name]
            converting = partial(_converting, name, hook, point.hook_conversion)
            stack.enter_context(module.register_forward_hook(converting))

    def _check_shape(self, name: str, output: Tensor, queries: Queries) -> None:
        rows, width = queries.tokens.shape
        expected = [rows, width, *(size or width for size in self.axes_of(name).values())]
        if list(output.movedim(position_axis(name), 1).shape) != expected:
            raise ValueError(
                f"{name} has the shape {list(output.shape)}, where {expected} was expected, so it "
                "cannot be a site."
            )


def _converting(
    name: str, hook: Hook, conversion: Any, module: nn.Module, inputs: Any, output: Tensor
) -> Tensor | None:
    """Calls a hook on the shapes that TransformerLens's own hooks see."""
    seen = [x if conversion is None else conversion.convert(x) for x in (inputs[0], output)]
    new = hook(module, (seen[0],), seen[1])
    if new is None:
        return None
    new = new if conversion is None else conversion.revert(new)
    # That point is the input of the second norm: only a write in place reaches the residual.
    return output.copy_(new) if name.endswith("hook_resid_mid") else new


def _has_foreign_hook(module: nn.Module) -> bool:
    """Whether a watched module has more than the hooks that the bridge itself works by."""
    functions: list[Any] = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    functions += [module.__dict__["forward"]] if "forward" in module.__dict__ else []
    own: tuple[str, ...] = ("transformer_lens.", "transformers.")
    if isinstance(module, HookPoint):
        if len(functions) != len(module.fwd_hooks) or module.bwd_hooks:
            return True
        # TransformerLens's caching and patching hooks are the user's too.
        functions = [handle.user_hook for handle in module.fwd_hooks]
        own = ("transformer_lens.model_bridge.component_setup",)
    origins = [getattr(getattr(f, "func", f), "__module__", None) or "" for f in functions]
    return not functions or not all(origin.startswith(own) for origin in origins)
