# %% [markdown]
# # A causal trace
#
# Where in GPT-2 is a fact recalled? A causal trace (Meng et al., arXiv 2202.05262) puts noise on
# the subject, so that the model loses the answer. It then puts back one clean activation at a
# time. Wherever that brings the answer back, the activation carried it.
#
# A trace only makes sense for a fact that the model knows, so we check that first.

# %%
import lmc_interp as li

gpt2 = li.load("openai-community/gpt2")
facts = [
    li.Fact("Osaka", "{} is a city in the country of", "Japan"),
    li.Fact("Beats Music", "{} is owned by", "Apple"),
    li.Fact("Tom Brady", "{} plays the sport of", "football"),
    li.Fact("The Taj Mahal", "{} is in the country of", "India"),
]
chances = li.score(gpt2, facts, metric=li.probability())
for fact, chance in zip(facts, chances, strict=True):
    print(f"{chance:.3f}  {fact}")

# %% [markdown]
# GPT-2 hardly knows who owns Beats Music, so we leave that one out.

# %%
del facts[1]

# %% [markdown]
# ## One fact
#
# The trace is a grid of layers and tokens. It also keeps the answer's probability without noise,
# and with the noise alone.

# %%
one = li.causal_trace(gpt2, facts[0])
print(f"clean {one['clean'].item():.3f}, with noise {one['corrupted'].item():.3f}")
li.plot.trace(one)

# %% [markdown]
# Two places bring the answer back: the subject's last token in early and middle layers, and the
# prompt's last token in late ones. The tokens in between are the control. They are restored in
# just the same way, and do little.
#
# ## Several facts, and which part of a layer
#
# Prompts differ in length, so several facts are lined up by their subjects. One MLP or attention
# layer adds little alone, so we restore three neighbouring ones together.

# %%
parts = li.causal_trace(gpt2, facts, ["mlp", "attn"], window=3)
li.plot.trace(parts)

# %% [markdown]
# The grid keeps each fact's own values. Here is every fact's largest gain at the two places.

# %%
gains = (parts - parts["corrupted"]).sel(pos=["last subject token", "last token"]).max("layer")
gains.to_series().unstack(["site", "pos"]).round(2)

# %% [markdown]
# Three facts and one draw of noise show the method, and are too few for a finding. For that, give
# some dozens of facts and `samples=10`.
