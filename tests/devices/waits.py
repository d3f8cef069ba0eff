"""How often some work waits for the simulated device."""

from functools import partial

import torch

import lmc_interp as li
from lmc_interp import Site
from lmc_interp.training.batches import Batches, Packing
from lmc_interp.training.objective import Objective
from lmc_interp.training.optimizers import Optimizers
from tests.devices import fake_device
from tests.families import tiny_model
from tests.helpers import RECIPE, lively, tiny_config, tiny_graph


def on_a_graph(n):
    config = tiny_config("lmc", n_experts=2 * n, layers_per_step=1, n_steps=3)
    model = lively(config, tiny_graph()).float().to("fake")
    pairs, (facts, tails) = model.kg.bridge_pairs(4), li.sample_edits(model.kg, n)
    batches = Batches(model.kg, Packing(groups=4), 0, model.device)
    recipe = RECIPE.model_copy(update={"precision": "float32", "optimizer": "muon"})
    objective, optimizers = Objective(model, recipe), Optimizers(model, recipe)

    def swept(intervention, axis):
        over, metric = {axis: range(n)}, li.logit_diff(pairs.donor)
        return lambda: li.sweep(model, pairs.recipient, intervention, over=over, metric=metric)

    def edit_study():
        edits = li.edit_row(model, facts, tails, strength=2)
        li.propagation(model, edits, unrelated=3, only_correct=False, only_direct=False)

    def training_step():
        objective(batches[0]).backward()
        optimizers.step(0)

    return {
        "patch neurons": swept(li.patch(Site("neuron", layer=1), pairs.donor), "neuron"),
        "add noise": swept(li.patch(Site("resid", layer=1), li.noise(1)), "seed"),
        "suppress experts": swept(li.suppress(0), "expert"),
        "route around experts": swept(li.suppress(0, reroute=True), "expert"),
        "edit study": edit_study,
        "training step": training_step,
        "control": lambda: [model.W_E[0, 0].item() for _ in range(n)],
    }


def on_text(n):
    model, site = tiny_model("llama").to("fake"), Site("neuron", layer=1)
    tokens, donors = torch.tensor([[5, 6, 7]]), torch.tensor([[5, 9, 7]])
    sweep = partial(li.sweep, model, tokens, over={"neuron": range(n)}, metric=li.probability(3))
    return {"patch a Llama's neurons": partial(sweep, li.patch(site, donors))}


def waits_in(work):
    work()  # A model is checked on first use.
    fake_device.waits.clear()
    work()
    return len(fake_device.waits)


def counted_waits():
    """For each kind of work, on few cells and experts and then on many."""
    few, many = (on_a_graph(n) | on_text(n) for n in (2, 12))
    return {name: [waits_in(few[name]), waits_in(many[name])] for name in few}
