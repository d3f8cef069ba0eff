"""Training beside Hugging Face's GPT-2."""

import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2Model

import lmc_interp as li
from lmc_interp.architectures.gpt2 import our_name
from lmc_interp.training.batches import Batches, Packing
from lmc_interp.training.objective import Objective
from lmc_interp.training.optimizers import Optimizers
from tests.benchmarks.timing import compare


def training(size):
    kg, device = size.model.kg, size.model.device
    model = li.build(li.get_config(size.dense, bias=True), kg).to(device)
    recipe = li.Recipe(precision="bfloat16", model=size.dense, steps=10**6, warmup_steps=0)
    batches = Batches(kg, Packing(), recipe.seed, device)
    steps = [batches[step] for step in range(10 if size.is_trained else 2)]
    unpacked = [_unpacked(batch) for batch in steps]
    gpt2 = _as_gpt2(model)
    objective, optimizers = Objective(model, recipe), Optimizers(model, recipe)
    groups = [
        {"params": [p for p in gpt2.parameters() if p.ndim > 1]},
        {"params": [p for p in gpt2.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(
        groups, recipe.lr, recipe.betas, weight_decay=recipe.weight_decay, fused=True
    )

    def ours():
        losses = []
        for step, batch in enumerate(steps):
            losses.append(objective(batch))
            losses[-1].backward()
            optimizers.step(step)
        return torch.tensor([loss.item() for loss in losses])

    def theirs():
        losses = []
        for (tokens, last), batch in zip(unpacked, steps, strict=True):
            with torch.autocast(device.type, torch.bfloat16):
                states = gpt2(tokens, use_cache=False).last_hidden_state
                logits = states[torch.arange(len(tokens)), last] @ gpt2.wte.weight.T
                losses.append(F.cross_entropy(logits, batch.answers))
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(gpt2.parameters(), recipe.clip, foreach=True)
            adamw.step()
            adamw.zero_grad()
        return torch.tensor([loss.item() for loss in losses])

    def check(ours, theirs):
        torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0)

    n_targets = sum(len(batch.answers) for batch in steps)
    rows = compare(
        f"{n_targets:,} targets, bfloat16",
        {"lmc_interp": ours, "GPT2Model": theirs},
        size.repeats or 1,
        check,
    )
    return [row | {"targets/s": round(n_targets / row["seconds"])} for row in rows]


def _unpacked(batch):
    """One row per query, with the position of its answer. What follows that does not matter."""
    queries = slice(-len(batch.answers), None)
    return batch.tokens[0, batch.layout.context[queries]], batch.layout.positions[0, queries]


def _as_gpt2(model):
    config = model.config
    gpt2 = GPT2Model(
        GPT2Config(
            vocab_size=model.cfg.d_vocab,
            n_positions=config.n_ctx,
            n_embd=config.d_model,
            n_layer=config.n_layers,
            n_head=config.n_heads,
            activation_function=config.activation,
            resid_pdrop=0,
            embd_pdrop=0,
            attn_pdrop=0,
            bos_token_id=None,
            eos_token_id=None,
            # The faster of the two in bfloat16 on the CPU.
            attn_implementation="eager" if model.device.type == "cpu" else "sdpa",
        )
    )
    weights = model.copy_weights()
    gpt2.load_state_dict({name: weights[our_name(name)] for name, _ in gpt2.named_parameters()})
    return gpt2.to(model.device).train()
