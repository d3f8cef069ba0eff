"""The paper's edit: a sparse write to the most active value rows."""

from collections.abc import Iterable
from typing import overload

import torch
import torch.nn.functional as F

from lmc_interp.data.facts import Fact
from lmc_interp.descriptions.views import Model
from lmc_interp.editing.edit import Edit, Edits
from lmc_interp.editing.request import Request, Tails
from lmc_interp.editing.strength import Strength, alternatives
from lmc_interp.localization.keys import Choice
from lmc_interp.sites import Site


@overload
def edit_row(
    model: Model,
    facts: Fact,
    to: str,
    *,
    m: int | None = None,
    key_at: Site | str | None = None,
    choose: Choice = "first",
    strength: Strength = None,
    overshoot: float = 2.0,
) -> Edit: ...
@overload
def edit_row(
    model: Model,
    facts: Iterable[Fact],
    to: Tails,
    *,
    m: int | None = None,
    key_at: Site | str | None = None,
    choose: Choice = "first",
    strength: Strength = None,
    overshoot: float = 2.0,
) -> Edits: ...
def edit_row(
    model: Model,
    facts: Fact | Iterable[Fact],
    to: Tails,
    *,
    m: int | None = None,
    key_at: Site | str | None = None,
    choose: Choice = "first",
    strength: Strength = None,
    overshoot: float = 2.0,
) -> Edit | Edits:
    """Give a fact a new tail by changing its most active rows, as the paper does (Eq. 5 and 6).

    The model is untouched.

    Args:
        model: The model.
        facts: A fact of its graph, or many.
        to: The new tail, or one for each fact. In text, a list in place of one is a tail and its
            aliases. The write is toward its first token that is not the old tail's.
        m: How many rows to write; by default 1 in an expert and 4 in an MLP.
        key_at: Where the key is taken, and so which matrix is edited, as `at` in `locate`. With
            `layer=per_query(layers)`, each fact has its own.
        choose: Which of that site's layers, "first" or "largest", as in `locate`.
        strength: α. By default the first that makes the direct query give the new tail is
            searched for. A list is searched in its place; a number is used as it is.
        overshoot: Go up to this many times past the α that was found, as long as the direct
            answer holds and no more of some other queries move. The paper's protocol is 1.

    Returns:
        An `Edit` for one fact. For many, `Edits`: alternatives, each made as if it were alone.
    """
    request = Request.of_changes(model, facts, to)
    keys = request.keys(key_at, choose=choose, m=m)
    rows = keys.top_rows(m)
    active = torch.zeros_like(keys.hidden).scatter(1, rows, keys.hidden.gather(1, rows))
    write_keys = F.normalize(active, dim=1)
    if keys.component == "mlp":  # Eq. 6 divides by the squared length, Eq. 5 by the length.
        write_keys = write_keys / active.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return alternatives(request, keys, write_keys, strength, overshoot, facts)
