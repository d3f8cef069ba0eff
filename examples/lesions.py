# %% [markdown]
# # Lesions
#
# Does LMC need its memory to recall facts, to compose them, or both? A lesion zeroes parameters
# for the length of a run, and leaves the model as it was. We test *recall* on the direct queries,
# and composing on the out-of-distribution (OOD) 2-hop queries, whose facts were only trained alone.

# %%
import lmc_interp as li

model = li.load("lmc")
atomic, ood = model.kg.split("atomic"), model.kg.split("ood")
for name, queries in {"recall": atomic, "OOD": ood}.items():
    intact, off = li.accuracy(model, queries), li.accuracy(model, queries, li.memory_off())
    print(f"{name:>6}: intact {intact}, memory off {off}")

# %% [markdown]
# Both go. The control is Loop, which has the same backbone, never had a memory, and knows every
# fact: so LMC's backbone could have held them, and does not.

# %%
li.accuracy(li.load("loop"), atomic)

# %% [markdown]
# ## A little at a time
#
# A lesion's settings are axes of a sweep. As more of the experts' parameters are zeroed,
# composition fails before recall does.

# %%
over = {"fraction": [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.75], "seed": [0, 1, 2]}
recall = li.sweep(model, atomic, li.lesion("experts"), over=over)
composition = li.sweep(model, ood, li.lesion("experts"), over=over)
li.plot.lines(recall, title="Recall, with three masks")

# %%
li.plot.lines(composition, title="OOD accuracy, with three masks")

# %% [markdown]
# ## The paper's Figure 3
#
# `li.studies` has the paper's experiments, each as a function from a model to a tidy table. This
# runs the lesion study on all five seeds.

# %%
seeds = [li.load("lmc", seed) for seed in range(5)]
li.plot.lesions(li.studies.across(li.studies.lesions, {"lmc": seeds}))
