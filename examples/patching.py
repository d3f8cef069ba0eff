# %% [markdown]
# # Patching and HOLDANS
#
# A *patch* copies an activation from one query, the *donor*, into another, the *recipient*. Ours
# are 2-hop queries that end in the same relation, but pass through different entities, their
# *bridges*. If the recipient then gives the donor's answer, the activation carried the bridge, or
# already the answer.

# %%
import lmc_interp as li
from lmc_interp import ALL, Site, patch

model = li.load("lmc")
pairs = model.kg.bridge_pairs(120)
print("recipient:", pairs.recipient.text[0], " donor:", pairs.donor.text[0])

swap = patch(Site("resid", step=0, pos=1), source=pairs.donor)
patched = li.run(model, pairs.recipient, swap)
print("flipped:", li.Rate.of(patched.predictions == pairs.donor.answers))

# %% [markdown]
# ## Everywhere at once
#
# `sweep` moves the same patch over layers and positions. What decides the answer sits at the
# first relation (position 1) for a while, and then moves to the last position.

# %%
flips = li.flips_to(pairs.donor)
grid = li.sweep(model, pairs.recipient, swap, over={"layer": ALL, "pos": ALL}, metric=flips)
li.plot.heatmap(grid)

# %% [markdown]
# Attention must do the moving. Patching one head at a time, at the last position, finds the four
# heads of layer 5. Each shifts the logits toward the donor's answer, and none is enough alone.

# %%
heads = patch(Site("head", pos=-1), source=pairs.donor)
gap = li.logit_diff(pairs.donor)
li.plot.heatmap(
    li.sweep(model, pairs.recipient, heads, over={"layer": ALL, "head": ALL}, metric=gap)
)

# %% [markdown]
# ## Bridge or answer?
#
# A late patch may flip the answer simply by copying it. The paper's HOLDANS patch rules that out:
# within the plane $U$ of the two answers' embeddings, the recipient keeps its own value.
#
# $$h = P_U h_\text{recipient} + (I - P_U)\, h_\text{donor}$$
#
# Layer 5's attention brings the bridge to the last position, and the memory read that follows
# turns it into the answer. Between the two, both patches flip the answer. After the read only the
# FULL patch does, so by then it is the answer that is being copied.

# %%
sites = {
    "before layer 5": Site("resid_pre", layer=5, pos=-1),
    "after its attention": Site("resid_mid", layer=5, pos=-1),
    "after its MLP": Site("resid_pre_memory", layer=5, pos=-1),
    "after the read": Site("resid", layer=5, pos=-1),
    "at the end": Site("resid", layer=11, pos=-1),
}
modes = {"FULL": None, "HOLDANS": li.answer_directions(model, pairs)}


def interchange(site, mode):
    return patch(site, source=pairs.donor, hold=mode)


over = {"site": sites, "mode": modes}
li.plot.lines(li.sweep(model, pairs.recipient, interchange, over=over, metric=flips))
