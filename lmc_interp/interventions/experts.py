"""Taking the memory, or one expert, out of a run, and forcing the choice of an expert."""

from torch import inf

from lmc_interp.interventions.patching import Patch, ablate, patch
from lmc_interp.sites import Index, Site


def memory_off(*, step: Index = None, pos: Index = None) -> Patch:
    """Zero what the memory adds to the residual, at every read or at some.

    Returns:
        An intervention.
    """
    return ablate(Site("memory_out", step=step, pos=pos))


def suppress(
    expert: Index, *, step: Index = None, pos: Index = None, reroute: bool = False
) -> Patch:
    """Silence an expert: the same in all queries, or one in each with `per_query`.

    Args:
        expert: Which expert, or a list of them.
        step: The read to act at; by default all.
        pos: The position to act at; by default all.
        reroute: Bar the router from the expert, so that the next best takes its slot. By default
            the routing stands, and the expert's output is zero.

    Returns:
        An intervention.
    """
    if reroute:
        return patch(Site("router", expert=expert, step=step, pos=pos), -inf)
    return ablate(Site("expert_weights", expert=expert, step=step, pos=pos))


def force(expert: Index, *, step: Index = None, pos: Index = None) -> Patch:
    """Give an expert all the routing weight, or share it evenly among a list of at most top-k.

    Returns:
        An intervention.
    """
    return patch(Site("router", expert=expert, step=step, pos=pos), inf)
