# %% [markdown]
# # Your own graph
#
# Any table of (head, relation, tail) will do. Ours is a made-up railway, saved as a spreadsheet
# would save it: with a title, semicolons and names that hold spaces. Each line leads from a
# station to one other, but a station can have several shops.

# %%
import random
from pathlib import Path
from tempfile import mkdtemp

import lmc_interp as li

random.seed(0)
places = "Bridge, Park, Market, Harbour, Castle, Mill, Gate, Square".split(", ")
stations = [f"{side} {p}" for side in ("North", "South", "East", "West", "Old") for p in places]
colours = "red, blue, green, gold, grey, pink, teal, plum, lime, navy, rust, jade".split(", ")

lines = ["Railway map", "Subject;Predicate;Object"]
for station in stations:
    lines += [f"{station};{colour} line;{random.choice(stations)}" for colour in colours]
    shops = random.sample(["bakery", "café", "florist"], 2)
    lines += [f"{station};has shop;{shop}" for shop in shops]

file = Path(mkdtemp(), "railway.csv")
file.write_text("\n".join(lines), encoding="utf-8")
kg = li.KnowledgeGraph.from_file(file)
kg

# %% [markdown]
# 2-hop queries are made of the facts that have just one tail. The more of them a model trains on,
# the sooner it learns to compose. φ is their number for each fact, and this graph cannot supply
# the paper's 12.6. Training would warn if it were under 3.

# %%
model = li.train("quick", kg=kg, steps=900, progress=False)
model

# %% [markdown]
# ## Asking it
#
# A query is a tuple of names. Any of a station's shops counts as right.

# %%
queries = [
    ("Old Mill", "red line"),
    ("Old Mill", "red line", "blue line"),
    ("Old Mill", "has shop"),
]
result = li.run(model, queries)
list(zip(result.queries.text, result.names, result.correct.tolist(), strict=True))

# %% [markdown]
# ## Rerouting a line
#
# Every primitive works as it does on the shipped models. We send one line elsewhere, and the
# journeys that begin with it follow.

# %%
facts, tails = li.sample_edits(kg, 50)
edits = li.edit_row(model, facts, to=tails)
print("strong propagation:", li.propagation(model, edits).strong)
li.plot.edit_graph(model, edits[0])

# %% [markdown]
# From a shell, the same is `lmc-interp train quick --graph railway.csv --steps 900`.
