"""The paper's tables and figures, composed from the primitives.

A study is a function from one model to a tidy table: its own keys, then "measure" and "value",
with "hits" and "total" for a rate.
"""

from lmc_interp.studies.chains import chain_map
from lmc_interp.studies.damage import deletion, lesions
from lmc_interp.studies.depth import timing
from lmc_interp.studies.edit_sites import edit_map, equal_collateral
from lmc_interp.studies.edits import editability, hops, leakage, precision, propagation
from lmc_interp.studies.learning import curve, latents, onset, training
from lmc_interp.studies.mechanism import bridge, interchange, knockout, reuse, routing
from lmc_interp.studies.pipeline import record, reproduce
from lmc_interp.studies.tidy import across

__all__ = [
    "across",
    "bridge",
    "chain_map",
    "curve",
    "deletion",
    "edit_map",
    "editability",
    "equal_collateral",
    "hops",
    "interchange",
    "knockout",
    "latents",
    "leakage",
    "lesions",
    "onset",
    "precision",
    "propagation",
    "record",
    "reproduce",
    "reuse",
    "routing",
    "timing",
    "training",
]
