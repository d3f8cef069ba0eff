"""Where facts are read, and whether compositions read them there (§5, Appendices D and I)."""

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Int

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.counting import Rate
from lmc_interp.localization import causal
from lmc_interp.localization import routing as router
from lmc_interp.studies.tidy import Row, confident, rate_of, rows, sample, table

FACTS, INTERCHANGE_PAIRS, BRIDGE_PAIRS, CHAINS = 100, 120, 200, 1000


def routing(model: Transformer) -> pd.DataFrame:
    """Measure how concentrated the first read is, and what the router keys on.

    "relation predicts" is how often a fact has the commonest expert of the other facts with its
    relation; likewise for its head and tail. "nothing predicts" is the control: of all others.

    Returns:
        A row for each measure.
    """
    reads = router.routing(model)
    first = reads[reads["step"] == reads["step"].min()]
    experts = first["expert"].to_numpy()
    heads, relations, tails = model.graph.triples.numpy().T
    keys = {"relation": relations, "head": heads, "tail": tails, "nothing": 0 * heads}
    measures = {
        "dominant weight": first["weight"].mean(),
        "fan-out": first["fan_out"].mean(),
        "experts in use": len(np.unique(experts)),
    }
    measures |= {f"{name} predicts": _predicted(experts, key) for name, key in keys.items()}
    return table(rows(measures))


def knockout(model: Transformer) -> pd.DataFrame:
    """Test the recall of 100 confident facts without their expert (Table 19).

    Returns:
        A rate for each condition and control.
    """
    queries, listed = confident(model, FACTS).queries, []
    for reading in ("zeroed", "re-routed"):
        grid = causal.expert_knockout(model, queries, reroute=reading == "re-routed")
        for cell in grid:
            listed += rows(
                {"recall": rate_of(cell)}, reading=reading, condition=cell.condition.item()
            )
    return table(listed)


def reuse(model: Transformer) -> pd.DataFrame:
    """Test whether a second hop reads where its fact's own query does (§5).

    Returns:
        Rates by step, beside the controls.
    """
    found = router.reuse(model, sample(model.graph.split("id"), CHAINS))
    listed = []
    for (step, level, reference), row in zip(found.index, found.itertuples(), strict=True):
        match = Rate(int(row.hits), int(row.total))
        listed += rows({"match": match}, step=step, level=level, reference=reference)
    return table(listed)


def interchange(model: Transformer) -> pd.DataFrame:
    """Swap in a donor's residual after each step, FULL and HOLDANS (Tables 10 and 20).

    The paper does not say whether a step ends before or after its memory read. Both are here.

    Returns:
        How often the answer flips to the donor's.
    """
    pairs = model.graph.bridge_pairs(INTERCHANGE_PAIRS)
    listed = _flips(causal.interchange(model, pairs), "mode")
    if model.config.n_experts:
        earlier = _flips(causal.interchange(model, pairs, "resid_pre_memory"), "mode")
        listed += [row | {"mode": f"{row['mode']}, before the read"} for row in earlier]
    return table(listed)


def bridge(model: Transformer) -> pd.DataFrame:
    """Swap in a donor's bridge (Table 21).

    Returns:
        How often the answer flips to the donor's.
    """
    pairs = model.graph.bridge_pairs(BRIDGE_PAIRS)
    return table(_flips(causal.bridge_substitution(model, pairs), "reading"))


def _flips(grid: xr.DataArray, axis: str) -> list[Row]:
    listed = []
    for label in grid[axis].to_numpy().tolist():
        flips = []
        for step in grid["step"].to_numpy().tolist():
            cells = grid.sel({axis: label, "step": step})
            measures = {cell.metric.item(): rate_of(cell) for cell in cells}
            listed += rows(measures, **{axis: label}, step=step)
            flips.append(measures["flipped"])
        # The paper's own summary. Every step stands beside it.
        listed += rows({"best flip": max(flips, key=lambda rate: rate.hits)}, **{axis: label})
    return listed


def _predicted(experts: Int[np.ndarray, " fact"], keys: Int[np.ndarray, " fact"]) -> Rate:
    counts = np.zeros((keys.max() + 1, experts.max() + 1), dtype=int)
    np.add.at(counts, (keys, experts), 1)
    others = counts[keys]
    others[np.arange(len(keys)), experts] -= 1
    return Rate.of((others.argmax(axis=1) == experts)[others.any(axis=1)])
