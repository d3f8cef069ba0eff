"""The paper's claims, each with the figure that it reports and the rule that judges ours.

A range is the paper's over seeds, or its mean plus and minus one standard deviation.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from lmc_interp.studies.summaries import described
from lmc_interp.studies.verdicts import (
    Above,
    Alike,
    Always,
    Exceeds,
    Figure,
    Never,
    Rule,
    Separated,
    Within,
)

# Rates of collateral are near zero, where a tenth would let anything through.
COLLATERAL_MARGIN = 0.02
COLUMNS = ["where", "claim", "paper", "here", "verdict", "evidence"]


@dataclass(frozen=True)
class Claim:
    """What the paper says, where, and with what figure."""

    where: str
    statement: str
    paper: str
    rule: Rule


def _near(
    where: str, statement: str, figure: Figure, low: float, high: float, margin: float = 0.1
) -> Claim:
    paper = f"{low:g}" if low == high else f"{low:g}–{high:g}"
    return Claim(where, statement, paper, Within((figure,), low=low, high=high, margin=margin))


def _onset(runs: str, measure: str = "step") -> Figure:
    return Figure("onset", runs, measure)


def _edit(runs: str, measure: str = "strong") -> Figure:
    return Figure("propagation", runs, measure)


def _lesion(lesion: str, measure: str, run: str = "lmc") -> Figure:
    return Figure("lesions", run, measure, lesion=lesion)


def _knockout(condition: str) -> Figure:
    return Figure("knockout", "lmc", "recall", condition=condition, reading="zeroed")


def _precision(measure: str, rows: str = "1") -> Figure:
    return Figure("precision", "lmc", measure, rows=rows, strength="searched")


def _holdans(run: str) -> Figure:
    return Figure("interchange", run, "best flip", mode="HOLDANS")


def _hops(run: str, measure: str) -> Figure:
    return Figure("hops", f"{run}-3hop", measure)


def _never(run: str) -> Never:
    return Never((_onset(run), _onset(run, "steps run"), _onset("loop dense-mem lmc")))


# fmt: off
CLAIMS = (
    Claim("§3", "Dense never groks", "0 of 5", _never("dense")),
    *(
        Claim("§3", f"{name} groks on every seed", "5 of 5", Always((_onset(run, "crossed"),)))
        for run, name in {
            "loop": "Loop", "dense-mem": "Dense+Mem", "lmc": "LMC",
            "shared-ffn": "The shared-FFN memory", "loop-4x3": "The 4 × 3 loop",
            "loop-iso": "Loop-Iso", "dense-mem-iso": "DenseMem-Iso",
            "lmc-2-reads": "LMC with two reads",
        }.items()
    ),
    Claim("§3", "LMC groks sooner than Loop", "45–65k and 230–245k steps",
          Above((_onset("loop"), _onset("lmc")))),
    Claim("§3.1", "At equal size, Loop groks sooner than Dense+Mem", "146k and 449k steps",
          Above((_onset("dense-mem-iso"), _onset("loop-iso")))),
    Claim("§3.1", "At equal size, LMC and Loop grok about as soon", "166k and 146k steps",
          Alike((_onset("lmc"), _onset("loop-iso")))),
    Claim("§3.1", "With one memory read it never groks", "0 of 5", _never("lmc-1-read")),
    Claim("§3.1", "Two reads grok as soon as three", "165k and 166k steps",
          Alike((_onset("lmc-2-reads"), _onset("lmc")))),
    Claim("§3.2, J", "A loss at every step aligns the first and last latents", "0.82 and 0.47",
          Exceeds(tuple(Figure("latents", run, "cosine") for run in ("lmc-step-loss", "lmc")), 1)),
    Claim("J", "A loss at every step lowers OOD accuracy", "no figure",
          Exceeds(tuple(Figure("training", run, "ood") for run in ("lmc", "lmc-step-loss")), 1)),

    _near("§4", "LMC recalls its facts", _lesion("none", "atomic"), 0.994, 1),
    _near("§4", "LMC answers four in five OOD compositions",
          _lesion("none", "ood"), 0.763, 0.851),
    _near("§4", "Loop recalls its facts", Figure("training", "loop", "atomic"), 0.998, 0.998),
    _near("§4", "A third of the facts survives with the memory off",
          _lesion("memory off", "atomic"), 0.21, 0.45),
    _near("§4", "Recall collapses without the experts", _lesion("experts", "atomic"), 0.012, 0.028),
    _near("§4", "Recall collapses without the router", _lesion("router", "atomic"), 0.008, 0.018),
    _near("§4", "Some recall survives without the MLPs", _lesion("mlp", "atomic"), 0.009, 0.624),
    _near("§4", "Composition is lost without the MLPs", _lesion("mlp", "ood"), 0, 0.002),
    _near("§4", "Recall is lost without attention", _lesion("attention", "atomic"), 0, 0),
    _near("§4", "Recall survives the loss of 25% of expert parameters",
          _lesion("25% of experts", "atomic"), 0.993, 1),
    _near("§4", "That loss leaves OOD accuracy at a half",
          _lesion("25% of experts", "ood"), 0.49, 0.558),
    _near("§4", "Most recall survives the loss of 50%",
          _lesion("50% of experts", "atomic"), 0.634, 0.948),
    _near("§4", "That loss ends composition", _lesion("50% of experts", "ood"), 0.012, 0.028),
    Claim("§4", "Recall outlasts composition at 50%", "0.79 and 0.02",
          Above((_lesion("50% of experts", "atomic"), _lesion("50% of experts", "ood")))),
    _near("K", "Dense's recall survives the loss of 3.8% of its blocks",
          Figure("deletion", "dense", "atomic", share=0.038), 0.993, 0.997),
    _near("K", "Dense's recall has mostly gone at 17%",
          Figure("deletion", "dense", "atomic", share=0.169), 0.015, 0.432),

    _near("§5", "One expert carries nearly all of a fact's routing weight",
          Figure("routing", "lmc", "dominant weight"), 0.93, 0.98),
    _near("§5, I", "Without its expert at every read, a fact is lost",
          _knockout("every read"), 0.02, 0.46),
    _near("§5, I", "Without it at the first read only, it often survives",
          _knockout("first read"), 0.38, 0.939),
    _near("§5, I", "Suppressing a wrong expert does no harm", _knockout("wrong expert"), 1, 1),
    _near("§5, I", "Suppressing a random site does no harm", _knockout("random site"), 0.98, 1),
    _near("§5", "The second hop uses its fact's own expert at step 1",
          Figure("reuse", "lmc", "match", step=1, level="expert", reference="fact"), 1, 1),
    _near("§5, I", "The donor's residual after step 0 does not flip the answer",
          Figure("interchange", "lmc", "flipped", mode="FULL", step=0), 0, 0),
    _near("§5, I", "After step 1 it does",
          Figure("interchange", "lmc", "flipped", mode="FULL", step=1), 1, 1),
    _near("§5, I", "The donor's bridge flips the answer",
          Figure("bridge", "lmc", "best flip", reading="bridge token"), 0.921, 0.995),

    _near("§6.1, E", "Edits propagate strongly in LMC", _edit("lmc"), 0.778, 0.919),
    _near("§6.1, E", "Edits propagate strongly in Dense+Mem", _edit("dense-mem"), 0.713, 0.955),
    _near("§6.1, E", "Edits propagate weakly in Loop", _edit("loop"), 0.039, 0.297),
    _near("§6.1, E", "Edits do not propagate in Dense", _edit("dense"), 0, 0.033),
    Claim("§6.1", "Every seed with a memory exceeds every seed without", "0.713 and 0.297",
          Separated((_edit("lmc dense-mem"), _edit("loop dense")))),
    Claim("§6.1", "LMC propagates more than Loop", "U = 25/25, p = 0.0079",
          Above((_edit("lmc"), _edit("loop")))),
    Claim("§6.1", "LMC propagates more than Dense", "U = 25/25, p = 0.0079",
          Above((_edit("lmc"), _edit("dense")))),
    Claim("§6.1", "Loop propagates more than Dense", "0.129 and 0.014",
          Above((_edit("loop"), _edit("dense")))),
    Claim("§6.1", "LMC and Dense+Mem do not differ", "U = 16/25, p = 0.55",
          Alike((_edit("lmc"), _edit("dense-mem")))),
    _near("§6.1, E", "Edits take in LMC", _edit("lmc", "direct"), 0.745, 1),
    _near("§6.1, E", "Edits take in Loop and Dense", _edit("loop dense", "direct"), 1, 1),
    _near("F", "Few 2-hop answers change at all in Loop", _edit("loop", "weak"), 0.104, 0.382),
    _near("F", "Few 2-hop answers change at all in Dense", _edit("dense", "weak"), 0.004, 0.326),
    *(
        _near("F", f"Unrelated facts stay in {name}", _edit(run, "unrelated 1-hop"),
              low, high, COLLATERAL_MARGIN)
        for run, name, low, high in (
            ("lmc", "LMC", 0.013, 0.017), ("loop", "Loop", 0, 0), ("dense", "Dense", 0, 0),
            ("lmc-coarse", "the coarse LMC", 0.008, 0.086),
        )
    ),
    _near("§6.2", "One row gives direct success on confident facts", _precision("direct"), 1, 1),
    _near("§6.2", "One row propagates on confident facts", _precision("strong"), 0.979, 0.995),
    _near("§6.2", "One row leaves random facts alone", _precision("unrelated 1-hop"),
          0, 0.0014, COLLATERAL_MARGIN),
    _near("G.1", "One row moves a minority of co-resident facts",
          _precision("co-resident"), 0.063, 0.3),
    Claim("G.1", "All rows move more co-resident facts than one", "0.78–0.92 and 0.06–0.30",
          Above((_precision("co-resident", "all"), _precision("co-resident")))),
    Claim("G.2", "Leakage rises with the cosine of hidden vectors", "0.50 and 0.05",
          Above(tuple(Figure("leakage", "lmc", "moved", cosine=low) for low in (0.4, 0.0)))),
    _near("D", "HOLDANS flips the answer in LMC", _holdans("lmc"), 1, 1),
    Claim("D", "HOLDANS flips more in LMC than in Loop", "1.00 and 0.26",
          Above((_holdans("lmc"), _holdans("loop")))),
    Claim("D", "HOLDANS flips more in Loop than in Dense", "0.26 and 0.035",
          Above((_holdans("loop"), _holdans("dense")))),

    _near("§8", "Edits take in a coarse memory", _edit("lmc-coarse", "direct"), 0.69, 0.99),
    Claim("§8", "A coarse memory propagates less than a fine one", "0.78 and 0.86",
          Above((_edit("lmc"), _edit("lmc-coarse")))),
    Claim("§8", "Every coarse seed exceeds every seed without a memory", "U = 25/25, p = 0.0079",
          Separated((_edit("lmc-coarse"), _edit("loop dense")))),
    Claim("§8", "From two hops to three, propagation falls more in Loop than in LMC", "predicted",
          Exceeds((_hops("loop", "fall with a third hop"),
                   _hops("lmc", "fall with a third hop")), 1)),
    Claim("§8", "Two added steps recover 3-hop propagation in Loop", "predicted",
          Exceeds((_hops("loop", "strong with two more steps"),
                   _hops("loop", "strong as trained")), 1)),
)
# fmt: on


def claims_table(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Each claim beside our figures, with its verdict and what that rests on."""
    rows = []
    for claim in CLAIMS:
        verdict, evidence = claim.rule.judge(tables)
        shown = claim.rule.figures[: 1 if isinstance(claim.rule, Never) else None]
        ours = " and ".join(described(figure.rows(tables)) for figure in shown)
        rows.append((claim.where, claim.statement, claim.paper, ours, verdict, evidence))
    return pd.DataFrame(rows, columns=COLUMNS)
