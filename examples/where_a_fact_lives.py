# %% [markdown]
# # Where a fact lives
#
# The paper says that each of LMC's facts sits in one expert, and that 2-hop reasoning reads it
# there. We check both, each with a control.

# %%
import lmc_interp as li

model = li.load("lmc")
kg = model.kg
known = li.confident_facts(model, 100)
print(li.locate(model, known.facts[0]))

# %% [markdown]
# ## Is that expert needed?
#
# The memory's router picks two experts for each token: the *dominant* one, and the *runner-up*.
# Without its dominant expert at every read, a fact is gone. Without the runner-up, a random
# expert or a random attention head, it is still there.

# %%
li.rates(li.expert_knockout(model, known.queries)).round(2)

# %% [markdown]
# ## What the router keys on
#
# Each column below is a relation. Nearly all of its facts go to one expert, whatever their head.

# %%
li.plot.routing(model, by="relation")

# %% [markdown]
# ## Do compositions read the same place?
#
# At step 1, a 2-hop query goes to the expert of its second fact. But so would any fact with that
# relation: the control is just as high. The most active row tells them apart.

# %%
chains = kg.split("id")[::4]
li.reuse(model, chains).loc[1].round(2)

# %% [markdown]
# ## One query's path
#
# The *logit lens* decodes each layer's residual as if it were the last. It shows the entity between
# the two hops, the *bridge*, at the first relation from the first memory read on. The answer
# appears later, at the second relation.

# %%
query = kg.split("ood")[0]
bridge, answer = kg.vocab.decode([query.bridges, query.answers])
print(f"{query.text[0]}: through {bridge} to {answer}")
li.plot.path(model, query)

# %% [markdown]
# Over many queries, these are the steps at which the lens first reads each hop's result.

# %%
steps = li.hop_steps(model, chains)
steps.value_counts(["first_hop_step", "second_hop_step"], dropna=False).to_frame()
