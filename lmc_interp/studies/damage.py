"""What survives a lesion (§4, Appendix K)."""

from collections.abc import Sequence

import pandas as pd

from lmc_interp.architectures.transformer import Transformer
from lmc_interp.counting import Rate
from lmc_interp.engine.intervention import Intervention
from lmc_interp.engine.sweep import sweep
from lmc_interp.interventions.experts import memory_off
from lmc_interp.interventions.lesions import lesion
from lmc_interp.studies.tidy import rate_of, rows, sample, table

MOST_QUERIES, MASKS = 4000, 3
# Table 22's counts as shares of the paper's 85M block parameters, and two larger ones.
DELETED_SHARES = (0.0, 0.038, 0.075, 0.094, 0.113, 0.132, 0.151, 0.169, 0.25, 0.5)


def lesions(model: Transformer) -> pd.DataFrame:
    """Measure recall and OOD accuracy under each lesion (Table 3, Figure 3).

    A fraction of the experts' parameters is zeroed with three masks, which are counted together.

    Returns:
        Rates by lesion.
    """
    whole: dict[str, Intervention | None] = {"none": None}
    fractions: tuple[float, ...] = ()
    if model.config.n_experts:
        fractions = (0.25, 0.5, 0.75)
        whole |= {
            "memory off": memory_off(),
            "experts": lesion("experts"),
            "expert weights": lesion("experts", biases=False),
            "router": lesion("router"),
        }
    whole |= {"mlp": lesion("mlp"), "attention": lesion("attention")}
    listed = [
        row for name, each in whole.items() for row in rows(_left(model, [each]), lesion=name)
    ]
    for share in fractions:
        masks = [lesion("experts", fraction=share, seed=seed) for seed in range(MASKS)]
        listed += rows(_left(model, masks), lesion=f"{share:.0%} of experts", fraction=share)
    return table(listed)


def deletion(model: Transformer) -> pd.DataFrame:
    """Zero random shares of the attention and MLP parameters (Table 22).

    Returns:
        Recall and OOD accuracy, by share.
    """
    listed = []
    for share in DELETED_SHARES:
        masks = [lesion("backbone", fraction=share, seed=seed) for seed in range(MASKS)]
        listed += rows(_left(model, masks if share else [None]), share=share)
    return table(listed)


def _left(model: Transformer, masks: Sequence[Intervention | None]) -> dict[str, Rate]:
    atomic, ood = (sample(model.graph.split(name), MOST_QUERIES) for name in ("atomic", "ood"))
    grid = sweep(model, atomic + ood, lambda mask: mask, over={"mask": dict(enumerate(masks))})
    return {"atomic": rate_of(grid[:, : len(atomic)]), "ood": rate_of(grid[:, len(atomic) :])}
