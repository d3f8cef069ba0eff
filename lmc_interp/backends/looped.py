"""Any PyTorch model with a module that repeats, through nnsight."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from lmc_interp.architectures.config import Config
from lmc_interp.architectures.hook_names import unknown_hook
from lmc_interp.architectures.watching import watched
from lmc_interp.backends.base import Hook
from lmc_interp.backends.rows import Rows
from lmc_interp.backends.text import TextBackend, evaluating
from lmc_interp.data.queries import Queries
from lmc_interp.errors import unknown

Readout = Callable[[Any], Float[Tensor, "batch pos d_vocab"]]


@dataclass(frozen=True, eq=False)
class Looped:
    """A model and its repeating module. Made by `looped`."""

    module: nn.Module = field(repr=False)
    traced: Any = field(repr=False)
    repeating: str
    n_steps: int
    d_model: int
    d_vocab: int
    tokenizer: Any = field(repr=False)
    readout: Readout = field(repr=False)


def looped(
    model: nn.Module, repeating: str, *, tokenizer: Any = None, readout: Readout | None = None
) -> Looped:
    """Give each call of a model's repeating module a site, for `run`, `patch` and `sweep`.

    `Site("resid_pre", step=s)` is what call `s` gets, and `Site("resid", step=s)` what it gives.
    It needs nnsight: `pip install nnsight`.

    Args:
        model: Takes token ids [batch, pos], and an `attention_mask` if lengths are to differ.
        repeating: The module's name, as in `model.named_modules()`. Its first argument and its
            (first) output are [batch, pos, d_model].
        tokenizer: For text prompts. The answer is read at a prompt's mask token if it has one,
            and else at its last token.
        readout: From the model's output to [batch, pos, d_vocab]; by default its `logits`, or
            its first element.
    """
    import nnsight

    modules = dict(model.named_modules(remove_duplicate=False))
    if repeating not in modules:
        raise unknown("module", repeating, modules)
    readout = readout or (lambda output: _first(getattr(output, "logits", output)))
    outputs: list[Any] = []
    trial = torch.ones(1, 2, dtype=torch.long, device=next(model.parameters()).device)
    counter = modules[repeating].register_forward_hook(lambda *call: outputs.append(call[-1]))
    with counter, torch.no_grad(), evaluating(model):
        logits = readout(model(trial))
    if not outputs:
        raise ValueError(f"The model never calls {repeating!r}. Name a module that has a forward.")
    for what, tensor in ((repeating, _first(outputs[0])), ("The model", logits)):
        if not isinstance(tensor, Tensor) or tensor.shape[:-1] != trial.shape:
            raise ValueError(f"{what} does not give a tensor of [batch, pos, features].")
    sizes = len(outputs), _first(outputs[0]).shape[-1], logits.shape[-1]
    return Looped(model, nnsight.NNsight(model), repeating, *sizes, tokenizer, readout)


class LoopedBackend(TextBackend):
    """Stage 2S is the input of step S, and stage 2S + 1 its output."""

    kind = "a model from `looped`, which has only the sites 'resid' and 'resid_pre'"
    model: Looped

    def __init__(self, model: Looped) -> None:
        super().__init__(model, model.module, model.tokenizer)
        self.d_vocab = model.d_vocab
        self.config = Config(
            d_model=model.d_model, n_heads=1, layers_per_step=1, n_steps=model.n_steps, looped=True
        )

    @cached_property
    def hook_names(self) -> Collection[str]:
        steps = range(self.model.n_steps)
        return [f"blocks.{step}.hook_resid_{side}" for step in steps for side in ("pre", "post")]

    def hook_name(self, name: str) -> str:
        if name not in self.hook_names:
            raise unknown_hook(name, self.hook_names)
        return name

    def axes_of(self, hook: str) -> dict[str, int]:
        return {"d_model": self.model.d_model}

    def stage_of(self, module: str) -> int:
        return list(self.hook_names).index(module)

    @cached_property
    def is_watched(self) -> bool:
        return watched(*self.module.modules())

    def columns(self, rows: Rows) -> Int[Tensor, "row pos"]:
        # With padding on the right, no model needs to be told its positions.
        return torch.arange(rows.width, device=self.device).expand(len(rows), -1)

    def numbers_per_token(self, width: int) -> int:
        return 16 * self.model.d_model + 48 * width + self.d_vocab

    def forward(
        self, queries: Queries, hooks: Sequence[tuple[str, Hook]], last_stage: int | None = None
    ) -> Float[Tensor, "row d_vocab"]:
        rows = Rows(queries, torch.arange(len(queries), device=self.device))
        padded = queries.like(rows.by_position)
        options = {} if padded.is_token.all() else {"attention_mask": padded.is_token.long()}
        if options and "attention_mask" not in signature(self.module.forward).parameters:
            raise ValueError("This model takes no attention_mask, so queries need equal lengths.")
        logits = self.model.readout(self._traced(padded.tokens.clamp(min=0), options, hooks))
        at = rows.lengths - 1
        if (mask := getattr(self.tokenizer, "mask_token_id", None)) is not None:
            found, first = (padded.tokens == mask).max(dim=1)
            at = first.where(found, at)
        return logits[rows.index, at]

    def _traced(self, tokens: Tensor, options: Any, hooks: Sequence[tuple[str, Hook]]) -> Any:
        model, outputs, calls = self.model, [], []
        repeating = model.traced.get(model.repeating)

        def hooked(name: str, value: Any) -> Any:
            tensor = _first(value)
            for hook in (hook for wanted, hook in hooks if wanted == name):
                changed = hook(self.module, (), tensor)
                tensor = tensor if changed is None else changed
            return tensor if isinstance(value, Tensor) else (tensor, *value[1:])

        inner = self.module.get_submodule(model.repeating)
        with evaluating(self.module), inner.register_forward_hook(lambda *_: calls.append(1)):  # noqa: SIM117
            with model.traced.trace(tokens, **options) as tracer:
                for step in tracer.iter[: model.n_steps]:
                    repeating.input = hooked(f"blocks.{step}.hook_resid_pre", repeating.input)
                    repeating.output = hooked(f"blocks.{step}.hook_resid_post", repeating.output)
                outputs.append(tracer.result)
        if len(calls) != model.n_steps:
            raise ValueError(
                f"{model.repeating} ran {len(calls)} times, and {model.n_steps} when `looped` was "
                "called. Fix the model's number of steps, then call `looped` again."
            )
        return outputs[0]


def _first(output: Any) -> Any:
    return output if isinstance(output, Tensor) else output[0]
