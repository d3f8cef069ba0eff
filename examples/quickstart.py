# %% [markdown]
# # Quickstart
#
# Four small transformers have learnt the same list of made-up facts, their *graph*. A fact such as
# "e42 r40 e100" is like "Taj Mahal, country, India". A *2-hop* query such as "e42 r40 r7" is like
# "Taj Mahal, country, capital".
#
# We find where one model keeps a fact, and watch it reason over two hops. Then we edit facts in all
# four, to see whether that reasoning follows.

# %%
from pathlib import Path

import lmc_interp as li
from lmc_interp import Site, edit_row, patch

models = {name: li.load(name) for name in ("dense", "loop", "dense-mem", "lmc")}
model = models["lmc"]
kg = model.kg
print(kg)

# %% [markdown]
# ## Where a fact lives
#
# Two of the models have a memory, which is made of small MLPs called *experts*. There, `locate`
# gives the expert that a fact uses, and its most active row of weights. In the other two, it gives
# the four most active units of an MLP.

# %%
fact = kg.facts[0]
for name, each in models.items():
    print(f"{name:>10}  {li.locate(each, fact)}")

# %% [markdown]
# If the memory's read holds the fact, then the read of another fact should change the answer to
# that fact's. The control patches the read at the entity's position, before the relation is known.

# %%
other = kg.facts[100]
for pos in (-1, 0):
    swap = patch(Site("memory", pos=pos), source=other.query)
    [answer] = li.run(model, fact.query, swap).names
    print(f"'{fact}' with the reads of '{other}' at position {pos}: {answer}")

# %% [markdown]
# ## When each hop happens
#
# A 2-hop query passes through an entity that it never names, the *bridge*: India, in our example.
# We copy one activation from a query with another bridge, the *donor*, into our query, the
# *recipient*. If the answer flips to the donor's, that activation carried what decides it.

# %%
pairs = kg.bridge_pairs(120, seed=0)
grid = li.sweep(
    model,
    pairs.recipient,
    patch("resid", source=pairs.donor),
    over={"step": li.ALL, "pos": li.ALL},
    metric=li.flips_to(pairs.donor),
)
heatmap = li.plot.heatmap(grid, title="LMC: answers that flip to the donor's")
heatmap

# %% [markdown]
# ## Does an edit carry through two hops?
#
# All models get the same 200 edits, each judged alone, at the first strength that changes the
# direct answer. `strong` counts the 2-hop queries that give the answer which the edit implies.

# %%
facts, tails = li.sample_edits(kg, 200, seed=0)
reports = {}
for name, each in models.items():
    edits = edit_row(each, facts, to=tails, overshoot=1)
    reports[name] = report = li.propagation(each, edits, shared_with=models.values())
    print(
        f"{name:>10}  direct {report.direct}  strong {report.strong}  "
        f"unrelated facts moved {report.unrelated_1hop}"
    )
bars = li.plot.propagation(reports, title="200 edits in each model")
bars

# %% [markdown]
# The edit carries through in Loop, Dense+Mem and LMC, and mostly not in Dense. Run as a script,
# this tutorial leaves both figures in a page that works offline.

# %%
page = Path("quickstart.html")
figures = bars.to_html(full_html=False) + heatmap.to_html(full_html=False, include_plotlyjs=False)
page.write_text(
    f"<!doctype html><meta charset='utf-8'><title>lmc_interp quickstart</title>{figures}",
    encoding="utf-8",
)
print(f"Wrote {page}")
