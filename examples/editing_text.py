# %% [markdown]
# # From a spreadsheet to an edited GPT-2
#
# We start from a spreadsheet of facts to change, and end with a folder that `transformers` opens.
# The first run downloads GPT-2.
#
# Each row is a *case*: a fact, its new answer, and prompts that test the edit. A *paraphrase* asks
# the same in other words, so it should change too. A *neighbour* asks about another subject with
# the old answer, so it should stay.

# %%
from pathlib import Path
from tempfile import mkdtemp

from transformers import pipeline

import lmc_interp as li

folder = Path(mkdtemp())
rows = """subject,prompt,answer,new_answer,paraphrase,neighbour
Osaka,{} is a city in the country of,Japan,Spain,To visit {} you travel to,Kyoto is a city in
The Taj Mahal,{} is in the country of,India,France,{} draws visitors to,Mumbai is a city in
Tom Brady,{} plays the sport of,football,tennis,{} is a star of,Peyton Manning plays
"""
(folder / "cases.csv").write_text(rows, encoding="utf-8")

gpt2 = li.load("openai-community/gpt2")
cases = li.read_cases(folder / "cases.csv")
li.generate(gpt2, cases.facts, max_new_tokens=3)

# %% [markdown]
# ## Make the edit
#
# `edit_jointly` finds one change of weights that holds all the new answers. To learn what it must
# spare, it first has the model write some ordinary text. We cut that to 1,000 tokens to be quick.
# For real work leave `corpus_tokens` out: it then takes a few minutes, once for each model.

# %%
edit = li.edit_jointly(gpt2, cases.facts, to=cases.tails, corpus_tokens=1000)
li.generate(gpt2, cases.facts, edit, max_new_tokens=3)

# %% [markdown]
# ## Measure it
#
# The model itself is as it was, so `propagation` can ask everything with and without the edit.
# The *margin* is by how much the new answer is likelier than the old, in log probability. It
# should turn positive on the facts and their paraphrases, and stay negative on the neighbours.

# %%
report = li.propagation(gpt2, edit, probes=cases, text_tokens=0)
report.table[["kind", "query", "margin_before", "margin_after"]].round(1)

# %% [markdown]
# The report sums those rows up in the measures that papers on editing use.

# %%
for measure in ("efficacy", "paraphrase", "neighbourhood"):
    print(f"{measure:>13}: {report.rate(measure)}, before {report.rate(measure, before=True)}")

# %% [markdown]
# ## Export it
#
# `bake` makes a copy of the model whose weights hold the edit. Its folder is an ordinary Hugging
# Face one, and needs nothing of this library.

# %%
li.save(li.bake(gpt2, edit), folder / "edited")

writer = pipeline("text-generation", model=str(folder / "edited"), device="cpu")
writer(cases.facts[0].query, max_new_tokens=3, do_sample=False)

# %% [markdown]
# From a shell, `lmc-interp edit openai-community/gpt2 cases.csv --out edited` does all of this.
