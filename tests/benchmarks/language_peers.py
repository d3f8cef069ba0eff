"""The peers' side on language models: no gradients, whole batches, only the last token's logits."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import nnsight
import pyvene
import torch
from transformer_lens import patching

from lmc_interp.descriptions.twin import Twin

PATHS = {"gpt2": ("transformer.h", "attn.c_proj")}


@dataclass
class Prompts:
    tokens: torch.Tensor
    donors: torch.Tensor
    names: torch.Tensor

    def gaps(self, logits):
        return -logits[:, -1].gather(1, self.names).diff()[:, 0]


def _layout(network):
    """The path of the layers, that of attention's output projection, and each head's columns."""
    config = network.config
    heads = torch.arange(config.hidden_size).view(config.num_attention_heads, -1).tolist()
    return *PATHS.get(config.model_type, ("model.layers", "self_attn.o_proj")), heads


def _own_modules(network):
    """The peers leave hooks on a model. This one has the same weights."""
    return Twin(network).root


@torch.no_grad()
def lens_grid(bridge, prompts, axis, layers):
    name = "resid_pre" if axis == "pos" else "z"
    wanted = [f"blocks.{n}.{'hook_resid_pre' if axis == 'pos' else 'attn.hook_z'}" for n in layers]
    _, cache = bridge.run_with_cache(prompts.donors, names_filter=wanted)
    setters = {
        "pos": patching.layer_pos_patch_setter,
        "head": patching.layer_head_vector_patch_setter,
    }
    return patching.generic_activation_patch(
        bridge,
        prompts.tokens,
        cache,
        prompts.gaps,
        setters[axis],
        name,
        ("layer", axis),
        reduce="none",
    ).values


def nnsight_grid(network, prompts, axis, depths):
    path, projection, heads = _layout(network)
    traced = nnsight.NNsight(_own_modules(network))
    ending = "" if axis == "pos" else f".{projection}"
    modules = [traced.get(f"{path}.{depth}{ending}") for depth in depths]
    by_head = [(..., slice(own[0], own[-1] + 1)) for own in heads]
    cells = [(slice(None), p) for p in range(prompts.tokens.shape[1])] if axis == "pos" else by_head

    @torch.no_grad()
    def grid():
        donated, gaps = [], []
        with traced.trace(prompts.donors, logits_to_keep=1):
            for module in modules:
                donated.append(module.input)
        for (module, values), where in product(zip(modules, donated, strict=True), cells):
            with traced.trace(prompts.tokens, logits_to_keep=1):
                module.input[where] = values[where]
                gaps.append(prompts.gaps(traced.output.logits))
        return torch.stack(gaps).unflatten(0, (len(modules), -1))

    return grid


def pyvene_grid(network, prompts, axis, depths):
    path, projection, heads = _layout(network)
    network, (n_queries, width) = _own_modules(network), prompts.tokens.shape
    ending = "input" if axis == "pos" else f"{projection}.input"
    components = [f"{path}[{depth}].{ending}" for depth in depths]
    d_model, everywhere = network.config.hidden_size, list(range(width))

    def intervenable(names, kind):
        listed = [
            {"component": name, "intervention": kind(embed_dim=d_model, keep_last_dim=True)}
            for name in names
        ]
        return pyvene.IntervenableModel(listed, model=network)

    @torch.no_grad()
    def grid():
        (_, collected), _ = intervenable(components, pyvene.CollectIntervention)(
            {"input_ids": prompts.donors, "logits_to_keep": 1},
            unit_locations={"base": [[everywhere] * n_queries] * len(components)},
        )
        donated, gaps = torch.stack(collected).view(-1, n_queries, width, d_model), []
        for component, values in zip(components, donated, strict=True):
            patcher = intervenable([component], pyvene.VanillaIntervention)
            for cell in everywhere if axis == "pos" else heads:
                positions = [cell] if axis == "pos" else everywhere
                _, output = patcher(
                    {"input_ids": prompts.tokens, "logits_to_keep": 1},
                    unit_locations={"base": [[positions] * n_queries]},
                    source_representations=values[:, positions],
                    subspaces=None if axis == "pos" else cell,
                )
                gaps.append(prompts.gaps(output.logits))
        return torch.stack(gaps).unflatten(0, (len(components), -1))

    return grid


@torch.no_grad()
def lens_lens(bridge, prompts):
    """As in its exploratory analysis demo, but with each layer's own norm, as the lens has it."""
    _, cache = bridge.run_with_cache(prompts.tokens, names_filter=lambda n: "resid_post" in n)
    right, wrong = prompts.names.T
    directions = bridge.W_U.T[right] - bridge.W_U.T[wrong]
    normed = bridge.ln_final(cache.stack_activation("resid_post").flatten(end_dim=1))
    gaps = normed.unflatten(0, (-1, len(right))) @ directions[..., None]
    return gaps[..., 0].mT + bridge.b_U[right] - bridge.b_U[wrong]


def nnsight_lens(network, prompts, whole):
    """Its tutorial unembeds each layer whole. A careful user takes only the two names' rows."""
    traced = nnsight.NNsight(_own_modules(network))
    names = prompts.names[:, None].expand(-1, prompts.tokens.shape[1], -1)

    @torch.no_grad()
    def grid():
        outputs = []
        with traced.trace(prompts.tokens, logits_to_keep=1):
            for layer in traced.transformer.h:
                outputs.append(layer.output)
        normed, head = map(network.transformer.ln_f, outputs), network.lm_head
        if whole:
            logits = [head(each).gather(2, names) for each in normed]
        else:
            logits = [each @ head.weight[prompts.names].mT for each in normed]
        return -torch.stack(logits).diff()[..., 0].mT

    return grid


def nnsight_paths(network, prompts):
    """One run per head, with every head and MLP held. The logits need no further run."""
    *_, heads = _layout(network)
    traced = nnsight.NNsight(_own_modules(network))
    layers = traced.transformer.h

    def recorded(tokens):
        mixed, mlps = [], []
        with traced.trace(tokens, logits_to_keep=1):
            for layer in layers:
                mixed.append(layer.attn.c_proj.input)
                mlps.append(layer.mlp.output)
        return mixed, mlps

    @torch.no_grad()
    def grid():
        (donated, _), (mixed, mlps), gaps = recorded(prompts.donors), recorded(prompts.tokens), []
        for depth, head in product(range(len(mixed)), heads):
            held = [each.clone() for each in mixed]
            held[depth][..., head] = donated[depth][..., head]
            with traced.trace(prompts.tokens, logits_to_keep=1):
                for layer, z, mlp in zip(layers, held, mlps, strict=True):
                    layer.attn.c_proj.input = z
                    layer.mlp.output = mlp
                gaps.append(prompts.gaps(traced.output.logits))
        return torch.stack(gaps).unflatten(0, (len(mixed), -1))

    return grid


@torch.no_grad()
def rome_trace(model, fact, noisy_embeddings):
    """As Meng et al. do it: a batch of one clean row and the noisy ones, once for each cell."""
    network, [answer] = model.model, model.tokenizer(f" {fact.tail}").input_ids
    tokens = model.tokenizer(fact.query, return_tensors="pt").input_ids.to(network.device)
    embedded = torch.cat([network.transformer.wte(tokens), noisy_embeddings])

    def restore(pos, _, inputs, output):
        output[1:, pos] = output[0, pos]

    chances = []
    for layer, pos in product(network.transformer.h, range(tokens.shape[1])):
        with layer.register_forward_hook(partial(restore, pos)):
            logits = network(inputs_embeds=embedded, logits_to_keep=1, use_cache=False).logits
        chances.append(logits[1:, -1].softmax(dim=1)[:, answer].mean())
    return torch.stack(chances).cpu()
