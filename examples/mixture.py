# %% [markdown]
# # A mixture of experts
#
# In a mixture of experts, each layer has many small MLPs, and a *router* picks a few for each
# token. Does a fact then live in one expert? Pretrained mixtures are large, so we train a tiny
# Mixtral on 120 made-up facts. The calls that follow are the same on a real one.

# %%
import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import MixtralConfig, MixtralForCausalLM, PreTrainedTokenizerFast

import lmc_interp as li

random.seed(0)
torch.manual_seed(0)
people, things = [f"person{n}" for n in range(40)], [f"thing{n}" for n in range(20)]
verbs = ["likes", "owns", "sells"]
facts = [li.Fact(who, f"{{}} {verb}", random.choice(things)) for who in people for verb in verbs]

words = {word: number for number, word in enumerate(["?", *people, *verbs, *things])}
by_word = Tokenizer(models.WordLevel(words, unk_token="?"))
by_word.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=by_word)

sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
attention = {"num_attention_heads": 4, "num_key_value_heads": 4}
mixtral = MixtralForCausalLM(MixtralConfig(vocab_size=len(words), **sizes, **attention))

tokens = torch.tensor(tokenizer([f"{fact.query} {fact.tail}" for fact in facts]).input_ids)
optimizer = torch.optim.AdamW(mixtral.parameters(), lr=3e-3)
for _ in range(200):
    mixtral(tokens, labels=tokens, output_router_logits=True).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

model = li.wrap(mixtral.eval(), tokenizer)
li.accuracy(model, facts)

# %% [markdown]
# ## Where a fact is routed
#
# Each layer has eight experts of its own, and uses two for a token. The one with the larger weight
# is the *dominant* expert, and the other the *runner-up*. In a mixture, a "step" is a layer.

# %%
li.routing(model, facts[:3]).round(2)

# %% [markdown]
# ## Is that expert needed?
#
# `expert_knockout` silences each fact's dominant experts, and counts the facts that survive. Its
# controls silence the runner-up, a random expert or a random attention head instead.

# %%
survivors = li.rates(li.expert_knockout(model, facts))
survivors.round(2)

# %% [markdown]
# The dominant expert matters far more than any control, but many facts survive without it. A sweep
# asks the same of every expert in turn.

# %%
grid = li.sweep(model, facts, li.suppress(0), over={"expert": li.ALL, "step": li.ALL})
li.plot.heatmap(grid, title="Facts recalled without one expert")

# %% [markdown]
# ## Edit one row of one expert
#
# An edit of one expert can only move what is routed there. We give 20 facts another answer, each
# on its own, and watch the other 100.

# %%
edited, others = facts[:20], facts[20:]
tails = [random.choice([thing for thing in things if thing != fact.tail]) for fact in edited]
edits = li.edit_row(model, edited, to=tails, overshoot=1)
report = li.propagation(model, edits, unrelated=others, new_tokens=0)
print("edits that take:", report.direct)
print("other facts moved:", report.unrelated_1hop)
