# %% [markdown]
# # Quickstart
#
# Four small transformers have learnt the same knowledge graph. We find where one of them keeps a
# fact, watch it reason over two hops, and then edit facts in all four to see whether that
# reasoning follows.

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
# In a model with a memory, a fact is located at an expert and one of its value rows. Without a
# memory, it is located at four columns of an MLP.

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
# Each recipient gets the residual of a donor that has the same second relation but another bridge
# entity. The answer flips to the donor's wherever the residual holds what is still to be used.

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
# direct answer. Propagation is strong if a 2-hop query gives the answer that the edit implies.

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
