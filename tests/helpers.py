"""Tiny models and the checks that many tests share."""

import hashlib
from contextlib import contextmanager
from unittest import mock

import torch
from hypothesis import strategies as st

import lmc_interp as li
from lmc_interp.architectures.watching import watched

CELLS = ("dense", "loop", "dense-mem", "lmc")
TINY = {"d_model": 16, "n_heads": 2, "d_expert": 8}
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = li.Recipe(
    model="lmc",
    config=TINY | {"n_experts": 4, "layers_per_step": 1},
    graph={"entities": 24, "relations": 10, "degree": 6, "phi": 3, "min_ood_queries": 12},
    steps=12,
    lr=0.01,
    warmup_steps=2,
    decay_fraction=0.5,
    balance=0.01,
    groups=8,
    eval_every=4,
)


def tiny_graph(seed=0):
    return li.generate_graph(24, 10, 6, phi=3, min_ood_queries=12, seed=seed)


def tiny_config(cell, **changes):
    experts = {"n_experts": 5} if li.get_config(cell).n_experts else {}
    return li.get_config(cell, **TINY | experts | changes)


def lively(config, kg, seed=0):
    """A float64 model whose weights are large enough for every part to matter."""
    model = li.build(config, kg).double()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        drawn = 0.3 * torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_(drawn + (parameter.ndim == 1 and name.endswith("weight")))
    return model


def close(actual, expected, atol=1e-8):
    torch.testing.assert_close(
        torch.as_tensor(actual), torch.as_tensor(expected), atol=atol, rtol=0, check_dtype=False
    )


def differ(first, second, by=1e-3):
    assert (torch.as_tensor(first) - torch.as_tensor(second)).abs().max() > by


def weights_hash(model):
    content = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    return hashlib.sha256(content).hexdigest()


def is_hooked(model):
    return watched(*model.modules())


def last_logits(model, queries):
    with torch.no_grad():
        return model(queries)[:, -1]


@contextmanager
def drawn_planning(data):
    """Passes that are cut up or not, and resumed or not, as Hypothesis draws."""
    least_work = data.draw(st.sampled_from([0, 0, 2**60]))
    with (
        li.memory_budget(data.draw(st.sampled_from([0.005, 0.3, 256]))),
        mock.patch("lmc_interp.engine.running.LEAST_RESUMED_WORK", least_work),
        mock.patch(
            "lmc_interp.engine.resumed_pass.ENOUGH_TOKENS", data.draw(st.sampled_from([1, 256]))
        ),
    ):
        yield
