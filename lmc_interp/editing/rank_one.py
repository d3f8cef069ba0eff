"""A rank-one edit that spares other facts."""

from collections.abc import Iterable
from typing import overload

from lmc_interp.data.facts import Fact
from lmc_interp.data.queries import QueriesLike
from lmc_interp.descriptions.views import Model
from lmc_interp.editing.background import Background
from lmc_interp.editing.edit import Edit, Edits
from lmc_interp.editing.request import Request, Tails
from lmc_interp.editing.strength import Strength, alternatives
from lmc_interp.editing.whitening import moments_to_spare, whitened
from lmc_interp.sites import Site


@overload
def edit_whitened(
    model: Model,
    facts: Fact,
    to: str,
    *,
    key_at: Site | str | None = None,
    preserve: QueriesLike | None = None,
    strength: Strength = None,
    overshoot: float = 2.0,
) -> Edit: ...
@overload
def edit_whitened(
    model: Model,
    facts: Iterable[Fact],
    to: Tails,
    *,
    key_at: Site | str | None = None,
    preserve: QueriesLike | None = None,
    strength: Strength = None,
    overshoot: float = 2.0,
) -> Edits: ...
def edit_whitened(
    model: Model,
    facts: Fact | Iterable[Fact],
    to: Tails,
    *,
    key_at: Site | str | None = None,
    preserve: QueriesLike | None = None,
    strength: Strength = None,
    overshoot: float = 2.0,
) -> Edit | Edits:
    """Give a fact a new tail by a write that steers around other facts.

    It adds α C⁻¹h dᵀ / (hᵀC⁻¹h) to an expert's or an MLP's values. Here h is the fact's key and d
    is Eq. 4's direction. C is the second moment of the keys of the queries in `preserve`, by
    default every atomic fact, or text that the model writes. The other arguments are `edit_row`'s.

    Returns:
        An `Edit` for one fact. For many, `Edits`: alternatives, each made as if it were alone.
    """
    request = Request.of_changes(model, facts, to)
    keys = request.keys(key_at)
    moments = moments_to_spare(request.view, keys, preserve, Background())
    write_keys = whitened(keys.hidden[:, None], keys.layers, keys.experts, moments)
    return alternatives(request, keys, write_keys, strength, overshoot, facts)
