# %% [markdown]
# # A memory of your own
#
# The shipped memory is a set of experts. We put a simpler one in its place: a table of keys and
# values, read by a softmax. Once it is written, it trains, saves and is edited like the other.
#
# A memory needs one method, `read`, which gives what to add to the residual. Two more lines let
# the library find and edit facts in it. `value_matrix` names the weights that an edit may change,
# and `hook_hidden` shows what multiplies them.

# %%
from tempfile import mkdtemp

from torch import nn

import lmc_interp as li

SLOTS = 256


class Table(li.Memory):
    value_matrix = "values.weight"

    def __init__(self, config):
        super().__init__(config)
        self.norm = nn.LayerNorm(config.d_model)
        self.keys = nn.Linear(config.d_model, SLOTS)
        self.hook_hidden = li.HookPoint(neuron=SLOTS)
        self.values = nn.Linear(SLOTS, config.d_model, bias=False)

    def read(self, resid):
        shares = self.keys(self.norm(resid)).softmax(dim=-1)
        return self.values(self.hook_hidden(shares))


li.register("table", Table)

# %% [markdown]
# ## Train it
#
# A config names the memory. The graph is small and the run short, so the model learns its facts
# and little more.

# %%
config = {"memory": "table", "n_experts": 0, "layers_per_step": 1}
graph = {"entities": 32, "relations": 12, "degree": 8, "phi": 3, "min_ood_queries": 20}
model = li.train("quick", config=config, graph=graph, steps=500, progress=False)
direct = model.kg.split("atomic")
li.accuracy(model, direct)

# %% [markdown]
# ## Does the model use it?
#
# A model can learn its facts in its MLPs, and ignore the memory. So we silence each in turn.

# %%
for component in ("memory", "mlp"):
    print(f"without the {component}:", li.accuracy(model, direct, li.ablate(component)))

# %% [markdown]
# This one leans on its MLPs more than on the table. An edit can go into the table all the same.
#
# ## Find a fact, and edit it
#
# `locate` gives the slot that a fact reads most. `edit_row` changes that slot's value.

# %%
facts, tails = li.sample_edits(model.kg, 20)
print(li.locate(model, facts[0]))
edits = li.edit_row(model, facts, to=tails)
report = li.propagation(model, edits)
print("edits that take:", report.direct)
print("other facts moved:", report.unrelated_1hop)

# %% [markdown]
# Other facts that read the slot can move with it. The whitened edit tries to spare them: it
# writes to many slots, in a way that cancels out for other facts.

# %%
whitened = li.propagation(model, li.edit_whitened(model, facts, to=tails))
print("edits that take:", whitened.direct)
print("other facts moved:", whitened.unrelated_1hop)

# %% [markdown]
# ## Save it
#
# A checkpoint holds the memory's name and weights, but no code. So register the class before you
# load one in another process.

# %%
folder = mkdtemp()
li.save(li.bake(model, edits[0]), folder)
print("edited to", tails[0], "and says", *li.run(li.load(folder), facts[0].query).names)
