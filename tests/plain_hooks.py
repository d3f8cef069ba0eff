"""A Hugging Face model under plain torch hooks, one query at a time. It uses no lmc_interp."""

from contextlib import ExitStack
from unittest import mock

import torch
import torch.nn.functional as F

from tests.families import FAMILIES, N_HEADS, tiny_model

SITES = ("embed", "resid_pre", "q", "k", "v", "pattern", "head", "attn", "resid_mid")
SITES += ("neuron", "mlp", "resid")
D_HEAD = 8


class Plain:
    """A family's model, built anew so that the library has never seen it."""

    def __init__(self, name, embeds_late=False):
        self.embeds_late = embeds_late
        self.family, self.model = FAMILIES[name], tiny_model(name, "eager")
        stacks = (self.model.get_submodule(path) for path in self.family.layers.split())
        self.layers = []  # One entry for each call.
        with ExitStack() as hooks:
            for layer in (layer for stack in stacks for layer in stack):
                hooks.enter_context(
                    layer.register_forward_hook(lambda m, *_: self.layers.append(m))
                )
            self.logits([4])

    @torch.no_grad()
    def logits(self, tokens, changes=()):
        """Every position's logits. A change is (component, layer, function of [pos, ...])."""
        with ExitStack() as hooks:
            for component, layer, function in changes:
                self._hook(hooks, component, layer, function)
            return self.model(torch.tensor([tokens]), use_cache=False).logits[0]

    def log_probability(self, prompt, answer, changes=()):
        """Of a whole answer after a prompt."""
        logits = self.logits(prompt + answer[:-1], changes)[len(prompt) - 1 :]
        return logits.log_softmax(dim=1)[range(len(answer)), answer].sum()

    def greedy(self, prompt, count, changes=()):
        """The next tokens, each from a whole pass."""
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens, changes)[-1].argmax()))
        return tokens[len(prompt) :]

    def read(self, tokens, component, layer):
        kept = []
        self.logits(tokens, [(component, layer, lambda x: kept.append(x.clone()) or x)])
        [activation] = kept
        return activation

    def _hook(self, hooks, component, number, function):
        family, layer = self.family, self.layers[number or 0]
        wanted, calls = self.layers[: number or 0].count(layer), []
        attn_out, mlp_out = family.added or (family.o, family.values)

        def once(x):
            calls.append(None)
            return function(x) if len(calls) == wanted + 1 else x

        def by_token(x, *features):
            return once(x.reshape(-1, *features or x.shape[-1:]).clone()).reshape(x.shape)

        def on_output(path, change, owner=layer, prepend=False):
            def hook(module, args, output):
                if isinstance(output, tuple):
                    return (change(output[0]), *output[1:])
                return change(output)

            hooks.enter_context(
                owner.get_submodule(path).register_forward_hook(hook, prepend=prepend)
            )

        def on_input(path, change):
            hook = lambda module, args: (change(args[0]), *args[1:])  # noqa: E731
            hooks.enter_context(layer.get_submodule(path).register_forward_pre_hook(hook))

        match component:
            case "embed":
                on_output("", by_token, self.model.get_input_embeddings())
            case "resid_pre":
                on_input("", by_token)
            case "resid":
                on_output("", by_token)
            case "resid_mid":  # The layer has kept this very tensor as its residual.
                on_input(family.mid, lambda x: x.copy_(by_token(x)))
            case "attn" | "mlp":
                path = attn_out if component == "attn" else mlp_out
                on_output(path, lambda x: by_token(x * family.scale) / family.scale)
            case "neuron":
                on_input(family.values, by_token)
            case "product":  # Before anything else that acts on that module's output.
                on_output(family.values, by_token, prepend=True)
            case "product's input":  # After everything that acts on it.
                values = layer.get_submodule(family.values)
                hooks.enter_context(
                    values.register_forward_hook(
                        lambda _, x, __: function(x[0].flatten(end_dim=-2)), prepend=True
                    )
                )
            case "head":
                on_input(family.o, lambda x: by_token(x, N_HEADS, D_HEAD))
            case "q" | "k" | "v" if len(family.qkv) == 3:
                path = family.qkv["qkv".index(component)]
                on_output(path, lambda x: by_token(x, x.shape[-1] // D_HEAD, D_HEAD))
            case "q" | "k" | "v":
                on_output(family.qkv[0], lambda x: self._in_fused(x.clone(), component, once))
            case "pattern":
                self._on_softmax(hooks, layer.get_submodule(family.attn), once)

    def _in_fused(self, fused, component, change):
        heads = fused[0].unflatten(-1, (-1, D_HEAD))
        groups = (heads.shape[1] - N_HEADS) // 2
        if self.family.qkv[1] == "stacked":
            parts = heads.split([N_HEADS, groups, groups], dim=1)
        else:
            parts = heads.unflatten(1, (groups, -1)).split([N_HEADS // groups, 1, 1], dim=2)
        part = parts[("qvk" if self.family.qkv[1] == "values first" else "qkv").index(component)]
        part.copy_(change(part.reshape(len(part), -1, D_HEAD).clone()).view(part.shape))
        return fused

    def _on_softmax(self, hooks, attention, change):
        softmax, forward = F.softmax, attention.forward

        def changed(scores, *args, **kwargs):
            pattern = softmax(scores, *args, **kwargs)
            by_head = pattern.reshape(N_HEADS, *pattern.shape[-2:])
            return (
                change(by_head.transpose(0, 1).clone())
                .transpose(0, 1)
                .contiguous()
                .view(pattern.shape)
            )

        def watched(*args, **kwargs):
            with mock.patch.object(F, "softmax", changed):
                return forward(*args, **kwargs)

        hooks.enter_context(mock.patch.object(attention, "forward", watched))

    def parameters_of(self, paths):
        """The parameters under these paths of every layer, but for those of norms."""
        modules = (
            m for layer in self.layers for p in paths for m in layer.get_submodule(p).modules()
        )
        kept = (m for m in modules if "Norm" not in type(m).__name__)
        return list(dict.fromkeys(p for module in kept for p in module.parameters(recurse=False)))

    def value_matrix(self, layer):
        """A view of an MLP's second matrix, as [d_mlp, d_model]."""
        projection = self.layers[layer].get_submodule(self.family.values)
        weight = projection.weight.data
        return weight.T if isinstance(projection, torch.nn.Linear) else weight


def set_at(where, values):
    """A change that writes values to a part of an activation."""

    def change(x):
        x[where] = values
        return x

    return change
