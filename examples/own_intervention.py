# %% [markdown]
# # Writing your own intervention
#
# A 2-hop query passes through an entity that it never names, its *bridge*. After the first step,
# LMC holds the bridge in the residual at the first relation. If it holds it as that entity's
# embedding, then adding another entity's embedding should redirect the second hop. We take that
# other entity from a second query, the *donor*, and write an intervention that adds it.

# %%
import torch

import lmc_interp as li
from lmc_interp import ALL, Site

model = li.load("lmc")
pairs = model.kg.bridge_pairs(120)
embeddings = model.W_E.detach()
toward_donor = embeddings[pairs.donor.bridges] - embeddings[pairs.recipient.bridges]

# %% [markdown]
# `intervene` takes a site and a function of the whole activation, [query, pos, d_model]. Only the
# positions that the site selects take the new values.


# %%
def steer(direction, strength=1.0, step=0):
    """Add a direction to the bridge's residual, at a multiple of that residual's length."""
    unit = torch.nn.functional.normalize(direction, dim=-1)[:, None]
    return li.intervene(
        Site("resid", step=step, pos=1),
        lambda resid: resid + strength * resid.norm(dim=-1, keepdim=True) * unit,
    )


steered = li.run(model, pairs.recipient, steer(toward_donor))
print("flipped:", li.Rate.of(steered.predictions == pairs.donor.answers))

# %% [markdown]
# ## Sweep it, with a control
#
# A function of the axes can be swept over any of its arguments. The control pushes just as hard
# in a random direction, and does not lead to the donor's answer.

# %%
random = torch.randn(toward_donor.shape, generator=torch.Generator().manual_seed(0))
random = random.to(toward_donor.device)
over = {
    "strength": [0, 0.25, 0.5, 0.75, 1, 1.5, 2],
    "direction": {"the donor's bridge": toward_donor, "random": random},
}
li.plot.lines(li.sweep(model, pairs.recipient, steer, over=over, metric=li.flips_to(pairs.donor)))

# %% [markdown]
# ## A metric of your own
#
# A metric gets each cell's `Result`, with any sites that you record, and gives a number per
# query. This one asks whether the second hop's read has the donor's most active row. It does if
# we steer after step 0, and not once that read has happened.

# %%
read = Site("expert_hidden", step=1, pos=-1)


def top_row(result):
    return result[read][:, 0].abs().argmax(dim=-1)


donors_row = top_row(li.run(model, pairs.donor, record=read))


def reads_the_donors_row(result):
    return top_row(result) == donors_row


over = {"step": ALL}
grid = li.sweep(
    model, pairs.recipient, steer(toward_donor), over=over, metric=reads_the_donors_row, record=read
)
li.rates(grid).round(2)
