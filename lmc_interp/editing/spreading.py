"""Many fitted values written at once, by least squares, and spread over several layers.

This is the scheme of MEMIT (Meng et al., arXiv 2210.07229). The residual after the last layer is
to gain each fact's value. Each layer in turn writes its share of what is still missing, with the
change that disturbs the least. `Method` has what our default, MEMIT and AlphaEdit (Fang et al.,
arXiv 2410.02355) do differently.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from lmc_interp.data.facts import Fact
from lmc_interp.data.queries import Queries
from lmc_interp.descriptions.view import View
from lmc_interp.editing.background import Background
from lmc_interp.editing.edit import Edit
from lmc_interp.editing.fitting import MEMIT_OBJECTIVE, Fit, Objective
from lmc_interp.editing.moments import Moment, no_moment, second_moments, with_ridge
from lmc_interp.editing.readings import Reading, read_wordings, typical_sizes
from lmc_interp.editing.request import Request
from lmc_interp.editing.sensitivity import preconditioner
from lmc_interp.editing.strength import raised
from lmc_interp.editing.wordings import Wordings, sampled_prefixes
from lmc_interp.editing.write_sites import (
    ChooseLayers,
    WriteSite,
    five_up_to_a_third,
    four_in_the_first_quarter,
)
from lmc_interp.interventions.deltas import Origin, Terms, WeightDelta
from lmc_interp.sites import Index, per_query

Square = Float[Tensor, "hidden hidden"]

MEMIT_PREFIX_TOKENS = (10,) * 5
# A graph's preserved queries together count as this many keys for each of its facts.
BACKGROUND_KEYS_PER_FACT = 0.25
# AlphaEdit's null space has the directions in which C is below the first. The second is its ridge.
NULL_BELOW, NULL_SPACE_RIDGE = 0.02, 10.0


@dataclass(frozen=True)
class Method:
    """One way to edit many facts.

    Attributes:
        background: λ, the number of keys that the background counts as, for each hidden unit. If
            None, the change is kept within the background's null space instead.
        prefixes: Fixed ones. Each wording's key is then to give the value, and every other token
            of the wordings is spared. If None, prefixes are sampled, and their keys averaged.
        layers: Chooses among a language model's layers, unless it is told which.
        growing_rounds: How often a fact's writes may grow afterwards, while it still fails.
        uses_fisher: Whether values avoid the directions to which ordinary text is sensitive.
        background_grows_between: Over these numbers of facts, λ grows in proportion, up to its
            full size. It shortens every write, and few facts disturb too little to need that.
    """

    objective: Objective
    background: float | None
    layers: ChooseLayers
    growing_rounds: int = 0
    prefixes: tuple[str, ...] | None = None
    uses_fisher: bool = False
    background_grows_between: tuple[int, int] = (1, 1)


METHODS = {
    "default": Method(
        Objective(steps=10, longest=1.2, step=0.25),
        background=2.0,
        layers=four_in_the_first_quarter,
        growing_rounds=2,
        prefixes=("Here is a fact. ",),
        uses_fisher=True,
        background_grows_between=(30, 200),
    ),
    # MEMIT's λ of 15,000 is for GPT-J, which has 16,384 hidden units.
    "memit": Method(MEMIT_OBJECTIVE, background=1.0, layers=five_up_to_a_third),
    "alphaedit": Method(MEMIT_OBJECTIVE, background=None, layers=five_up_to_a_third),
}


@dataclass(frozen=True, eq=False)
class Spared:
    """What an edit is to leave as it is.

    Attributes:
        preserved: The user's queries, with all their tokens.
        earlier: The edits that are in force.
        facts: Their facts, and those that are baked into the model.
    """

    background: Background
    preserved: Queries | None
    earlier: Sequence[Edit]
    facts: Sequence[Fact]


def spread(request: Request, at: WriteSite, method: Method, spared: Spared) -> Edit:
    """The edit, with a term for each fact at each layer."""
    view, in_force = request.view, list[WeightDelta](spared.earlier)
    prefixes = method.prefixes or sampled_prefixes(view, MEMIT_PREFIX_TOKENS)
    wordings = Wordings.of(view, request.facts, at.site, prefixes)
    covariances = covariances_of(view, at, spared)
    kept = _moments_to_keep(view, at, spared, prefixes, all_tokens=method.prefixes is not None)

    def read(layer: int) -> Reading:
        is_ours = method.prefixes is not None
        return read_wordings(
            view, wordings, at.component, layer, at.target, in_force, with_moment=is_ours
        )

    reading = read(at.layers[0])
    n_facts = len(request.facts) + len(spared.facts)
    background = _background_keys(view, method, reading.keys.shape[2], n_facts)
    sizes = at.room * typical_sizes(wordings, reading)
    fit = Fit(request, wordings, at.target, sizes, method.objective, spared.earlier)
    if method.uses_fisher and view.task.vocabulary.kg is None:
        fisher = spared.background.fisher(view, at.component, at.target)
        fit = fit if fisher is None else replace(fit, preconditioner=preconditioner(fisher))
    values = fit.values()
    wanted, written = reading.states + values[:, None], []
    for done, layer in enumerate(at.layers):
        reading = read(layer) if done else reading
        missing = wanted - reading.states
        if method.prefixes is None:  # The reference code looks at the bare prompt alone.
            seen, missing = wordings.averaged(reading.keys, bare_share=0.5), missing[:, 0]
        else:
            seen, missing = reading.keys, missing.mean(dim=1)
        keys = least_squares_keys(
            seen, reading, covariances.pop(layer), kept.pop(layer, None), background
        )
        share = missing / ((len(at.layers) - done) * at.gain)
        written.append(
            Terms(
                at.component, torch.full_like(reading.experts, layer), reading.experts, keys, share
            )
        )
        in_force.append(WeightDelta(origin=Origin.of(view), terms=written[-1]))
    edit = request.edit(Terms.joined(written), values.norm(dim=1))
    return raised(edit, request, spared.earlier, method.growing_rounds)


def _background_keys(view: View, method: Method, width: int, n_facts: int) -> float | None:
    """λ. A graph has far less to keep than a language does."""
    if method.background is None:
        return None
    if (kg := view.task.vocabulary.kg) is not None:
        return BACKGROUND_KEYS_PER_FACT * len(kg.triples)
    least, most = method.background_grows_between
    return method.background * width * min(max(n_facts, least), most) / most


def covariances_of(view: View, at: WriteSite, spared: Spared) -> dict[int, Moment]:
    """C: over the background text, or over all tokens of a graph's preserved queries."""
    if view.task.vocabulary.kg is None:
        return spared.background.covariances(view, at.component, at.layers)
    if not spared.preserved:
        matrices = view.description.matrices[at.component]
        return {layer: no_moment(view, matrices[layer]) for layer in at.layers}
    moments = second_moments(
        view, at.component, at.layers, spared.preserved, *spared.earlier, every_use=True
    )
    return {layer: moment / spared.preserved.lengths.sum() for layer, moment in moments.items()}


def _moments_to_keep(
    view: View, at: WriteSite, spared: Spared, prefixes: Sequence[str], *, all_tokens: bool
) -> dict[int, Moment]:
    """Of the keys that must each give what they give now, as much as an edited one must change."""
    parts: list[tuple[Queries, Index]] = []
    if spared.preserved is not None and spared.preserved.kg is None:
        parts.append((spared.preserved, None))
    if spared.facts:
        earlier = Wordings.of(view, spared.facts, at.site, prefixes)
        parts.append(
            (earlier.queries, None if all_tokens else per_query(earlier.positions.flatten()))
        )
    kept: dict[int, Moment] = {}
    for queries, pos in parts:
        moments = second_moments(
            view, at.component, at.layers, queries, *spared.earlier, pos=pos, every_use=True
        )
        kept = {layer: moment + kept.get(layer, 0) for layer, moment in moments.items()}
    return kept


def least_squares_keys(
    seen: Float[Tensor, "fact key hidden"],
    reading: Reading,
    covariance: Moment,
    kept: Moment | None,
    background_tokens: float | None,
) -> Float[Tensor, "fact hidden"]:
    """(λC + KᵀK)⁻¹k for each fact, where K has all the keys of its expert that count.

    The change is the sum of these times the facts' values. Leaving one fact's term out gives just
    the change that would have spared that fact, which is how an edit is undone.
    """
    keys = torch.zeros_like(seen[:, 0])
    for expert in reading.experts.unique().tolist():
        own = seen[reading.experts == expert].double()
        if reading.moment is None:
            counted = own.flatten(end_dim=1).T @ own.flatten(end_dim=1)
        else:
            counted = reading.moment[expert].cpu().double()
        if kept is not None:
            counted += kept[expert].cpu()
        if background_tokens is None:
            solved = _within_null_space(covariance[expert], counted, own.sum(dim=1).T)
        else:
            counted += background_tokens * with_ridge(covariance[expert])
            solved = torch.linalg.solve(counted, own.sum(dim=1).T)
        keys[reading.experts == expert] = solved.T.to(keys)
    return keys


def _within_null_space(
    covariance: Square, counted: Square, keys: Float[Tensor, "hidden fact"]
) -> Float[Tensor, "hidden fact"]:
    """AlphaEdit's (P KᵀK + ridge)⁻¹ P k, solved in a basis of the space that P projects on."""
    sizes, directions = torch.linalg.eigh(covariance.cpu())
    basis = directions[:, sizes < NULL_BELOW].double()
    if not basis.shape[1]:
        raise ValueError(
            f"AlphaEdit needs directions in which the keys' second moment is below {NULL_BELOW}, "
            "and this matrix has none. Use the default method."
        )
    inner = basis.T @ counted @ basis
    inner.diagonal().add_(NULL_SPACE_RIDGE)
    return basis @ torch.linalg.solve(inner, basis.T @ keys)
