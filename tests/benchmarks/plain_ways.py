"""The primitives on every kind of model, beside the same done with torch's own hooks."""

from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count

import torch
from transformer_lens.model_bridge import TransformerBridge

import lmc_interp as li
from lmc_interp import ALL, Site
from tests.benchmarks.networks import small_loop, small_mixture
from tests.benchmarks.plain import Plain
from tests.benchmarks.timing import compare
from tests.helpers import GPT2

NEW_TOKENS = 8


@dataclass
class Kind:
    """A model, and what a user would know of it.

    Attributes:
        logits: From tokens to the last position's logits.
        layers: The modules that give the residual. A looped one runs `depth` times.
        read_out: From a residual to logits.
        attention: Its attention's parameters.
        writes: Whatever has a `generate` in Hugging Face's manner.
    """

    model: object
    logits: Callable
    layers: list
    depth: int
    read_out: Callable
    attention: list
    draw: Callable
    writes: object = None

    @contextmanager
    def hooked(self, change):
        """`change(layer, resid)` may give a new residual."""
        calls = count()
        with ExitStack() as stack:
            for layer in self.layers:
                hook = lambda _, __, resid: change(next(calls) % self.depth, resid)  # noqa: E731
                stack.enter_context(layer.register_forward_hook(hook))
            yield

    def residuals(self, tokens):
        kept = []
        with self.hooked(lambda _, resid: kept.append(resid)):
            return kept, self.logits(tokens)


def _named(module, part):
    return [p for name, p in module.named_parameters() if part in name and "LayerNorm" not in name]


def _words(device):
    return lambda n_rows: torch.randint(1000, 20000, (n_rows, 12)).to(device)


def _causal(network, inner, layers, norm):
    return Kind(
        network,
        lambda tokens: network(tokens, logits_to_keep=1, use_cache=False).logits[:, -1],
        list(layers),
        len(layers),
        lambda resid: network.lm_head(norm(resid)),
        _named(inner, "attn."),
        _words(network.device),
        network,
    )


def kinds(model):
    """Each with the number of rows of its large input."""
    device, plain, chains = model.device, Plain(model), model.kg.split("id").tokens
    yield (
        "LMC",
        1000,
        Kind(
            model,
            plain,
            list(plain.layers),
            12,
            lambda resid: plain.norm(resid) @ plain.embeddings.T,
            _named(model, ".attn."),
            lambda n_rows: chains[torch.randperm(len(chains))[:n_rows]].to(device),
        ),
    )
    gpt2 = li.load(GPT2, device=device).model
    yield "GPT-2", 16, _causal(gpt2, gpt2.transformer, gpt2.transformer.h, gpt2.transformer.ln_f)
    bridge = TransformerBridge.boot_transformers(GPT2, device=device)
    yield (
        "bridge",
        16,
        Kind(
            bridge,
            lambda tokens: bridge(tokens)[:, -1],
            [block.hook_out for block in bridge.blocks],
            12,
            lambda resid: bridge.unembed(bridge.ln_final(resid)),
            [],
            _words(device),
        ),
    )
    mixture = small_mixture().to(device)
    yield "experts", 16, _causal(mixture, mixture.model, mixture.model.layers, mixture.model.norm)
    albert = small_loop().to(device)
    yield (
        "looped",
        16,
        Kind(
            li.looped(albert, "albert.encoder.albert_layer_groups.0"),
            lambda tokens: albert.predictions(albert.albert(tokens).last_hidden_state[:, -1]),
            [albert.albert.encoder.albert_layer_groups[0]],
            12,
            albert.predictions,
            _named(albert, ".attention."),
            _words(device),
        ),
    )


def calls(kind, tokens, donors):
    """For each primitive, ours and the plain way."""
    model, middle, gap = kind.model, kind.depth // 2, li.logit_diff(5, 6)
    site, every_layer = Site("resid", layer=middle, pos=-1), Site("resid", pos=-1)
    vector = kind.residuals(donors)[0][middle][0, -1]

    def gaps(logits):
        return logits[..., 5] - logits[..., 6]

    def with_last(layer, new):
        def change(number, resid):
            if number == layer:
                resid[:, -1] = new(resid[:, -1])

        with kind.hooked(change):
            return gaps(kind.logits(tokens))

    def patched(layers):
        donated, _ = kind.residuals(donors)
        return torch.stack([with_last(n, lambda _, n=n: donated[n][:, -1]) for n in layers])

    def lesioned():
        kept = [weight.clone() for weight in kind.attention]
        for weight in kind.attention:
            weight.zero_()
        found = gaps(kind.logits(tokens))
        for weight, values in zip(kind.attention, kept, strict=True):
            weight.copy_(values)
        return found

    @torch.enable_grad()
    def slopes():
        residuals, logits = kind.residuals(tokens)
        found = torch.autograd.grad(gaps(logits).sum(), residuals)
        return (torch.stack(each)[:, :, -1].detach() for each in (found, residuals)), gaps(
            logits
        ).detach()

    def attributed():
        (found, own), baseline = slopes()
        donated = torch.stack(kind.residuals(donors)[0])[:, :, -1]
        return baseline + (found * (donated - own)).sum(dim=2)

    def lens():
        residuals, _ = kind.residuals(tokens)
        return torch.stack([kind.read_out(r).log_softmax(dim=2)[..., 5].T for r in residuals])

    def in_a_block():
        with li.applied(model, li.add(site, vector)):
            return li.score(model, tokens, metric=gap)

    def written():
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
        return kind.writes.generate(tokens, attention_mask=torch.ones_like(tokens), **options)

    swap, layers = li.patch(every_layer, donors), {"layer": ALL}
    found = {
        "run": (lambda: li.run(model, tokens).answer_logits, lambda: kind.logits(tokens)),
        "score": (partial(li.score, model, tokens, metric=gap), lambda: gaps(kind.logits(tokens))),
        "record": (
            lambda: li.run(model, tokens, record="resid")["resid"],
            lambda: torch.stack(kind.residuals(tokens)[0], dim=1),
        ),
        "patch": (
            partial(li.score, model, tokens, swap.at(layer=middle), metric=gap),
            lambda: patched([middle])[0],
        ),
        "add": (
            partial(li.score, model, tokens, li.add(site, vector), metric=gap),
            partial(with_last, middle, vector.add),
        ),
        "applied": (in_a_block, partial(with_last, middle, vector.add)),
        "sweep": (
            lambda: li.sweep(model, tokens, swap, over=layers, metric=gap).data,
            partial(patched, range(kind.depth)),
        ),
        "gradients": (
            lambda: li.gradients(model, tokens, every_layer, metric=gap).transpose(0, 1),
            lambda: next(slopes()[0]),
        ),
        "attribute": (
            lambda: li.attribute(model, tokens, swap, over=layers, metric=gap, steps=1).data,
            attributed,
        ),
        "logit_lens": (
            lambda: li.logit_lens(model, tokens, metric=li.log_probability(5)).data,
            lens,
        ),
    }
    if kind.attention:
        found["lesion"] = (
            partial(li.score, model, tokens, li.lesion("attention"), metric=gap),
            lesioned,
        )
    if kind.writes:
        found["generate"] = partial(li.generate, model, tokens, max_new_tokens=NEW_TOKENS), written
    return found


def _check(ours, theirs):
    if isinstance(ours, list):  # Text, of which only the number of rows can be compared.
        assert len(ours) == len(theirs)
        return
    ours, theirs = (torch.as_tensor(values).cpu().double() for values in (ours, theirs))
    assert ours.shape == theirs.shape, (ours.shape, theirs.shape)
    assert ((ours - theirs).abs() > 2e-3 * theirs.abs().max()).double().mean() <= 0.002


@torch.no_grad()
def plain_ways(size):
    """The plain way's time over ours, on one row and on many."""
    torch.manual_seed(1)
    table = {}
    for name, many, kind in kinds(size.model):
        for n_rows in (1, many):
            for work, (ours, theirs) in calls(kind, kind.draw(n_rows), kind.draw(n_rows)).items():
                repeats = size.repeats if n_rows == 1 or name == "LMC" else 1
                _, row = compare(work, {"ours": ours, "plain": theirs}, repeats, _check)
                table.setdefault(work, {"call": work})[f"{name} {n_rows}"] = row["ratio"]
    return table.values()
