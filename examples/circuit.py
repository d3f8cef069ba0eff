# %% [markdown]
# # Finding a circuit
#
# GPT-2 goes on from "When John and Mary went to the shops, John gave the bag to" with "Mary".
# Which attention heads decide that? We work backward from the logits, as Wang et al. did (arXiv
# 2211.00593).
#
# Each prompt gets a *donor*, in which the other person gives. We measure the right name's logit
# less the wrong one's.

# %%
import random

import lmc_interp as li
from lmc_interp import ALL, Site

gpt2 = li.load("openai-community/gpt2")


def task(pairs):
    """Prompts, their donors, and the metric."""
    story = "When {0} and {1} went to the shops, {2} gave the bag to"
    givers, receivers = map(list, zip(*pairs, strict=True))
    prompts = [story.format(giver, receiver, giver) for giver, receiver in pairs]
    donors = [story.format(giver, receiver, receiver) for giver, receiver in pairs]
    return prompts, donors, li.logit_diff(receivers, minus=givers)


prompts, donors, gap = task([("John", "Mary"), ("Tom", "James"), ("Amy", "Dan")])
usual = li.score(gpt2, prompts, metric=gap)
usual

# %% [markdown]
# ## Which heads write the answer?
#
# An ordinary patch lets its change flow through everything after it. A *path patch* lets only one
# receiver see it. Here each head in turn gets its donor's output, and only the logits see that.

# %%
heads = {"layer": ALL, "head": ALL}
to_logits = li.patch_path("head", "logits", source=donors)
direct = li.sweep(gpt2, prompts, to_logits, over=heads, metric=gap) - usual.numpy()
li.plot.heatmap(direct, title="Change in the logit difference, by a head's path to the logits")

# %% [markdown]
# A few late heads stand out. Those with the most negative values write the right name, and are
# known as *name movers*.


# %%
def strongest(grid, count):
    return grid.mean("query").to_series().nsmallest(count).index.tolist()


movers = strongest(direct, 3)
movers

# %% [markdown]
# ## Who tells them where to look?
#
# Now the receiver is the name movers' queries, which decide what they attend to.

# %%
to_movers = li.patch_path(Site("head", pos=-1), Site("q", head=movers), source=donors)
indirect = li.sweep(gpt2, prompts, to_movers, over=heads, metric=gap) - usual.numpy()
li.plot.heatmap(indirect, title="The same, by a head's path to the name movers' queries")

# %% [markdown]
# ## Test it on other prompts
#
# If the four strongest of these heads steer the answer, then patching them should turn it around,
# also for names that played no part in finding them. The control is as many heads drawn at random.

# %%
steering = strongest(indirect, 4)
others = sorted(set(indirect.mean("query").to_series().index) - set(steering))
groups = {"found": steering, "random": random.Random(0).sample(others, len(steering))}

prompts, donors, gap = task([("Paul", "Sarah"), ("Kate", "Mark"), ("David", "Anna")])
print("unpatched:", li.score(gpt2, prompts, metric=gap))
for name, group in groups.items():
    swap = li.patch(Site("head", head=group, pos=-1), source=donors)
    print(f"{name} {group}:", li.score(gpt2, prompts, swap, metric=gap))
