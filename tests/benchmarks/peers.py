"""The peers' side of each study: no gradients, whole batches, only what is needed cached."""

from itertools import product

import nnsight
import pyvene
import torch
import torch.nn.functional as F
from transformer_lens import patching


def _gaps(logits, pairs):
    last = logits if logits.ndim == 2 else logits[:, -1]
    return (last.gather(1, pairs.donor_answers) - last.gather(1, pairs.answers))[:, 0]


@torch.no_grad()
def lens_grid(model, pairs, axis):
    name = "resid_post" if axis == "pos" else "z"
    _, cache = model.run_with_cache(pairs.donors, names_filter=lambda hook: hook.endswith(name))
    setter = (
        patching.layer_pos_patch_setter
        if axis == "pos"
        else patching.layer_head_vector_patch_setter
    )
    return patching.generic_activation_patch(
        model,
        pairs.tokens,
        cache,
        lambda logits: _gaps(logits, pairs),
        setter,
        name,
        ("layer", axis),
        reduce="none",
    ).values


def nnsight_grid(network, pairs, axis, n_heads):
    traced = nnsight.NNsight(network)
    d_head = network.embeddings.shape[1] // n_heads
    cells = range(pairs.tokens.shape[1] if axis == "pos" else n_heads)

    def activation(layer):
        return layer.output if axis == "pos" else layer.out.input

    @torch.no_grad()
    def grid():
        donated, gaps = [], []
        with traced.trace(pairs.donors):
            for layer in traced.layers:
                donated.append(activation(layer))
        for (depth, layer), cell in product(enumerate(traced.layers), cells):
            where = (
                (slice(None), cell)
                if axis == "pos"
                else (..., slice(cell * d_head, (cell + 1) * d_head))
            )
            with traced.trace(pairs.tokens):
                activation(layer)[where] = donated[depth][where]
                gaps.append(_gaps(traced.output, pairs))
        return torch.stack(gaps).unflatten(0, (-1, len(cells)))

    return grid


def pyvene_grid(network, pairs, axis, n_heads):
    network.device, network.config = pairs.tokens.device, None
    n_queries, width = pairs.tokens.shape
    d_model = network.embeddings.shape[1]
    end = "output" if axis == "pos" else "out.input"
    components = [f"layers[{depth}].{end}" for depth in range(len(network.layers))]

    def intervenable(names, kind):
        listed = [
            {"component": name, "intervention": kind(embed_dim=d_model, keep_last_dim=True)}
            for name in names
        ]
        return pyvene.IntervenableModel(listed, model=network)

    collector = intervenable(components, pyvene.CollectIntervention)
    patchers = [intervenable([name], pyvene.VanillaIntervention) for name in components]
    base, everywhere = {"tokens": pairs.tokens}, list(range(width))
    heads = [part.tolist() for part in torch.arange(d_model).chunk(n_heads)]

    @torch.no_grad()
    def grid():
        (_, collected), _ = collector(
            {"tokens": pairs.donors},
            unit_locations={"base": [[everywhere] * n_queries] * len(components)},
        )
        donated = torch.stack(collected).view(len(components), n_queries, width, d_model)
        gaps = []
        for patcher, values in zip(patchers, donated, strict=True):
            for cell in everywhere if axis == "pos" else heads:
                positions = [cell] if axis == "pos" else everywhere
                _, logits = patcher(
                    base,
                    unit_locations={"base": [[positions] * n_queries]},
                    source_representations=values[:, positions],
                    subspaces=None if axis == "pos" else cell,
                )
                gaps.append(_gaps(logits, pairs))
        return torch.stack(gaps).unflatten(0, (len(components), -1))

    return grid


@torch.no_grad()
def edit_run_restore(network, kg, facts, tails, strengths, probes, unrelated):
    """One edit at a time, written into the weights and taken out again.

    Returns each edit's strength, and its answers to its probes and the unrelated queries.
    """
    memory = next(layer.memory for layer in network.layers if layer.memory is not None)
    values, embeddings, n_entities = memory.values, network.embeddings, kg.vocab.n_entities
    device = values.device
    direct = kg.queries([fact.query for fact in facts]).tokens.to(device)

    def answers(tokens):
        """Of queries that are padded on the right, which a causal model needs no mask for."""
        is_atomic = tokens[:, 2] == kg.vocab.pad
        logits = network(tokens, slice(1, None))
        return torch.where(is_atomic, logits[:, 0].argmax(1), logits[:, 1, :n_entities].argmax(1))

    answers(
        torch.cat([F.pad(direct, (0, 1), value=kg.vocab.pad), *probes, unrelated])
    )  # The gates.
    predicted = network(direct).argmax(1).tolist()
    experts, order, hidden = memory.routed
    dominant = order.argsort().view(len(facts), 2, -1)[:, 1, 0]
    found, after = [], []
    for i, (expert, key) in enumerate(zip(experts[dominant], hidden[dominant], strict=True)):
        tail, new = kg.vocab.encode((facts[i].tail, tails[i]))
        old = tail if predicted[i] == new else predicted[i]
        row = key.abs().argmax()
        write = key[row].sign() * F.normalize(embeddings[new] - embeddings[old], dim=0)
        original = values[expert, row].clone()
        found.append(0)
        for strength in strengths:
            values[expert, row] = original + strength * write
            if network(direct[i : i + 1]).argmax() == new:
                found[-1] = strength
                after.append(answers(torch.cat([probes[i], unrelated])))
                break
        values[expert, row] = original
    return found, after
