# %% [markdown]
# # Training a model until it groks
#
# Some facts of the graph are out of distribution (OOD): the model sees each alone, and never in a
# 2-hop query, or *composition*. It has *grokked* when it composes them all the same. The `quick`
# recipe is a small LMC on 64 entities, and we cut it short. It takes one to four minutes.

# %%
from tempfile import mkdtemp

import lmc_interp as li

run = mkdtemp()
model = li.train("quick", run, steps=1600, eval_every=100, snapshot_every=400, progress=False)
model

# %% [markdown]
# The facts are learnt first, and compositions of familiar facts next. OOD compositions come last.

# %%
print("first above 0.1 at step", model.history.onset)
li.plot.trend(li.studies.curve(model), "step", title="Accuracy by split")

# %% [markdown]
# The run was saved at every evaluation, so the same call would resume it if it were interrupted.
# Its snapshots let us ask when edits begin to propagate: well before OOD accuracy is high.

# %%
table = li.studies.editability(run)
table.pivot(index="step", columns="measure", values="value").round(2)

# %% [markdown]
# ## The shipped runs
#
# These had 14,000 steps on a graph of 128 entities, with the learning rate decaying over the
# second half. Each line is a seed. The models with a memory cross the dotted line early, Loop
# during the decay, and Dense not at all.

# %%
names = ("dense", "loop", "dense-mem", "lmc")
zoo = {name: [li.load(name, seed) for seed in range(5)] for name in names}
li.plot.curves(li.studies.across(li.studies.curve, zoo))
