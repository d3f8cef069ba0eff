# %% [markdown]
# # Hooks, with TransformerLens and nnsight
#
# LMC applies three layers four times, and reads one memory between the steps. Every one of those
# applications has hook points of its own, so the tools that you know work on it as they are.
# This tutorial also needs `pip install nnsight`.

# %%
import nnsight
import torch

import lmc_interp as li

model = li.load("lmc").requires_grad_(False)
model.sites

# %% [markdown]
# ## TransformerLens
#
# `run_with_cache` keeps all three memory reads. `steps.1.memory` is another name for
# `blocks.5.memory`.

# %%
queries = model.kg.split("ood")
logits, cache = model.run_with_cache(queries)
for step in range(3):
    print(
        f"step {step}, first query's experts:",
        cache[f"steps.{step}.memory.hook_expert_ids"][0, -1].tolist(),
    )

# %% [markdown]
# The residual's decomposition has a row for each read, so direct logit attribution sees the
# memory. Here are the four parts that write the most toward the answer.

# %%
parts, labels = cache.decompose_resid(pos_slice=-1, apply_ln=True, return_labels=True)
attribution = (parts * model.tokens_to_residual_directions(queries.answers)).sum(-1).mean(-1)
{labels[row]: round(attribution[row].item(), 2) for row in attribution.topk(4).indices}

# %% [markdown]
# ## One experiment, three ways
#
# We silence the memory's first read. In TransformerLens that is a hook function, and in nnsight a
# trace.

# %%
with_hooks = model.run_with_hooks(
    queries, fwd_hooks=[("steps.0.memory.hook_out", lambda read, hook: 0 * read)]
)

traced = nnsight.NNsight(model)
with traced.trace(queries.tokens):
    traced.blocks[2].memory.output[:] = 0
    with_trace = traced.output.save()

# %% [markdown]
# Here it is a value, which `run` is given. All three agree, and most answers are lost.

# %%
result = li.run(model, queries, li.memory_off(step=0))
for theirs in (with_hooks, with_trace):
    torch.testing.assert_close(result.answer_logits, theirs[:, -1], atol=1e-3, rtol=0)
print("accuracy:", li.accuracy(model, queries), "without the first read:", result.accuracy)

# %% [markdown]
# ## Mixing them
#
# Within `applied`, an intervention acts on every call, whoever makes it. This is a TransformerLens
# cache of an edited model, whose weights stay as they were.

# %%
fact = model.kg.facts[0]
with li.applied(model, li.edit_row(model, fact, to="e40")):
    logits, cache = model.run_with_cache(fact.query)
print("edited:", model.to_single_str_token(logits[0, -1].argmax()))
print("afterwards:", *li.run(model, fact.query).names)
