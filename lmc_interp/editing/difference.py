"""Anybody's edited copy of a model, as an edit."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from lmc_interp.data.facts import Fact, listed_facts
from lmc_interp.descriptions.views import Model, view_of
from lmc_interp.editing.edit import Edit
from lmc_interp.editing.request import Request, Tails, tails_for
from lmc_interp.interventions.deltas import Terms


@torch.no_grad()
def difference(model: Model, edited: Model, facts: Fact | Iterable[Fact], to: Tails) -> Edit:
    """Measure a copy of a model that another library has changed, as if it were our edit.

    It holds the difference of every parameter that differs.

    Args:
        model: The original.
        edited: The copy, with the same parameters by name and shape. Merge any adapters first.
        facts: The facts that were edited.
        to: Their new tails.

    Returns:
        An `Edit` that turns the model into the copy.
    """
    view, listed = view_of(model), listed_facts(facts)
    other = view_of(edited)
    for each in (view, other):
        each.description.require("weights")
    if other.root is view.root:
        raise ValueError("These are one model. If it was edited in place, load the original again.")
    own, theirs = (dict(each.root.named_parameters()) for each in (view, other))
    for name in own.keys() | theirs.keys():
        if name not in own or name not in theirs or own[name].shape != theirs[name].shape:
            raise ValueError(f"These are no copies of one model: they do not share {name}.")
    dense, precise = {}, torch.promote_types(view.dtype, torch.float32)
    for name, weight in own.items():
        if (added := theirs[name].to("cpu", precise) - weight.to("cpu", precise)).any():
            dense[name] = added
    request = Request.of(view, listed, tails_for(listed, to)).distinct()
    unknown = torch.full((len(request.facts),), torch.nan)
    edit = replace(request.edit(Terms.joined([]), unknown), dense=dense)
    return replace(edit, succeeded=request.succeeds(edit))
