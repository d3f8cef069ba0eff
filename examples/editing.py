# %% [markdown]
# # Editing and propagation in the four models
#
# We give a fact a new answer, or *tail*, by changing one row of one expert. Then we ask the 2-hop
# questions that start with that fact, which the edit never saw. Those are its *probes*.

# %%
import lmc_interp as li
from lmc_interp import edit_row

models = {name: li.load(name) for name in ("dense", "loop", "dense-mem", "lmc")}
lmc = models["lmc"]
facts, tails = li.sample_edits(lmc.kg, 100)

edit = edit_row(lmc, facts[0], to=tails[0])
print(edit)
li.plot.edit_graph(lmc, edit)

# %% [markdown]
# ## A hundred facts, in each model
#
# Each edit is judged alone, at the first strength that changes the direct answer. Nearly all take.
# They carry through in every model but Dense, where they also move the most other facts.
# *Strong* counts probes that give the answer which the edit implies, and *weak* any change.

# %%
reports = {}
for name, model in models.items():
    edits = edit_row(model, facts, to=tails, overshoot=1)
    reports[name] = li.propagation(model, edits, shared_with=models.values())
li.plot.propagation(reports, ["direct", "strong", "weak", "unrelated 1-hop"])

# %% [markdown]
# ## The site decides
#
# An edit picks its rows by the fact's hidden vector at one layer, its *key*.
# The paper finds that edits barely propagate in Loop. Layers 2, 5, 8 and 11 of Loop are one
# matrix, and here is the same edit with its key taken at each layer. It propagates if the key
# comes from the first step, where a 2-hop query reads its first fact. In LMC too only some sites
# work, and one of its MLPs does as well as the memory at twice the strength.

# %%
table = li.studies.across(
    lambda model: li.studies.edit_map(model, n_facts=40), {"loop": models["loop"], "lmc": lmc}
)
li.plot.edit_map(table)

# %% [markdown]
# ## What else moves
#
# Facts that share the edited expert, its *co-residents*, can move with it. The closer their hidden
# vectors are to the key, the more of them do. The whitened edit steers around them.

# %%
rows = li.propagation(lmc, edit_row(lmc, facts, to=tails))
whitened = li.propagation(lmc, li.edit_whitened(lmc, facts, to=tails))
print("one row:", rows.co_resident, " whitened:", whitened.co_resident)
li.plot.leakage({"one row": rows, "whitened": whitened})

# %% [markdown]
# ## All of them at once
#
# `edit_jointly` makes one change that holds every edit, and `bake` a model whose weights hold it.

# %%
together = li.edit_jointly(lmc, facts, to=tails)
print(li.bake(lmc, together))
li.propagation(lmc, together)

# %% [markdown]
# To try edits by hand, run `li.explore()` in a notebook.
