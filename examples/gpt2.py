# %% [markdown]
# # On a TransformerLens model
#
# If you have a TransformerLens `TransformerBridge` already, pass it as it is. This tutorial patches
# and edits GPT-2 that way. The first run downloads the model.

# %%
from transformer_lens.model_bridge import TransformerBridge

import lmc_interp as li
from lmc_interp import ALL, patch

model = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
clean = "After John and Mary went to the store, Mary gave a bottle of milk to"
corrupt = "After John and Mary went to the store, John gave a bottle of milk to"
li.run(model, [clean, corrupt]).names

# %% [markdown]
# ## Patching
#
# We restore one residual of the clean prompt at a time. What decides between the names sits at
# the repeated name in early layers, and at the last position in late ones.

# %%
swap, gap = patch("resid_pre", source=clean), li.logit_diff("John", minus="Mary")
grid = li.sweep(model, corrupt, swap, over={"pos": ALL, "layer": ALL}, metric=gap)
li.plot.heatmap(grid, title="John − Mary, with one residual restored")

# %% [markdown]
# ## ROME
#
# ROME (Meng et al., arXiv 2202.05262) changes one fact by a rank-one change of one MLP. To spare
# everything else, it first looks at that MLP's hidden vectors on ordinary text. GPT-2 writes that
# text itself, once. To be quick, we ask for a tenth of the usual amount.

# %%
fact = li.Fact("Osaka", "{} is a city in the country of", "Japan")
edit = li.edit_rome(model, fact, to="Spain", corpus_tokens=2000)
edit

# %% [markdown]
# The probes are ours to write: other wordings, other cities that should stay in Japan, and a
# question that needs the fact as its first hop.

# %%
probes = li.TextProbes(
    paraphrases=["To visit {}, you must travel to", "The people of {} are citizens of"],
    neighbours=[f"{city} is a city in the country of" for city in ("Kyoto", "Nagoya", "Tokyo")],
    two_hop=[("Most people in {} speak", "Japanese", "Spanish")],
)
report = li.propagation(model, edit, probes=probes, only_correct=False, text_tokens=0)
report.table[["kind", "query", "before", "after", "margin_before", "margin_after"]].round(1)

# %% [markdown]
# A margin is the new answer's logit less the old one's. The edit holds in other wordings, and
# Osaka now speaks Spanish. But it is not local: other Japanese cities move to Spain with it.
