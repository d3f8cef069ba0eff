"""The paper's claims, each with the figure that it reports and the rule that judges ours.

A range is the paper's over seeds, or its mean plus and minus one standard deviation.
"""

from collections.abc import Callable, Mapping

from lmc_interp.plot.depth import PAPER_PROPAGATION
from lmc_interp.studies.judging import Claim, Side, compared, either, near, ruled
from lmc_interp.studies.verdicts import Above, Alike, Always, Exceeds, Figure, Never, Separated

# Where the paper is silent: each reading's name, and how the studies' tables know it.
SITES = {"first readable layer": "", "largest activation": "_largest"}
KNOCKOUTS = {"zeroed": "zeroed", "re-routed": "re-routed"}
STEP_ENDS = {"after the read": "", "before the read": ", before the read"}
BRIDGES = {"bridge token": "bridge token", "memory input": "memory input"}
EXPERTS = {"with biases": "experts", "weights alone": "expert weights"}


def _under(readings: Mapping[str, str], claim: Callable[[str], Claim]) -> Claim:
    return either({name: claim(key) for name, key in readings.items()})


def _onset(runs: str, measure: str = "step") -> Figure:
    return Figure("onset", runs, measure)


def _crossing(name: str, run: str, thousands: int, shown: str | None = None) -> Side:
    return Side(name, _onset(run), 1000 * thousands, shown or f"{thousands}k")


def _never(run: str) -> Never:
    return Never((_onset(run), _onset(run, "steps run"), _onset("loop dense-mem lmc")))


def _lesion(lesion: str, measure: str) -> Figure:
    return Figure("lesions", "lmc", measure, lesion=lesion)


def _knockout(condition: str, reading: str) -> Figure:
    return Figure("knockout", "lmc", "recall", condition=condition, reading=reading)


def _reuse(reference: str) -> Figure:
    return Figure("reuse", "lmc", "match", step=1, level="expert", reference=reference)


def _swap(step: int, end: str) -> Figure:
    return Figure("interchange", "lmc", "flipped", mode=f"FULL{end}", step=step)


def _holdans(run: str, end: str = "") -> Figure:
    return Figure("interchange", run, "best flip", mode=f"HOLDANS{end}")


def _edit(runs: str, measure: str = "strong", site: str = "") -> Figure:
    """The paper names a memory's edit site, so only an MLP's has two readings."""
    return Figure(f"propagation{site}", runs, measure)


def _precision(measure: str, rows: str = "1") -> Figure:
    return Figure("precision", "lmc", measure, rows=rows, strength="searched")


def _hops(run: str, measure: str, site: str = "") -> Figure:
    return Figure(f"hops{site}", f"{run}-3hop", measure)


def _of_an_mlp(
    where: str, statement: str, runs: str, measure: str, low: float, high: float
) -> Claim:
    return _under(SITES, lambda site: near(where, statement, _edit(runs, measure, site), low, high))


# fmt: off
GROKKING = (
    ruled("§3", "Dense never groks", "0 of 5", _never("dense")),
    *(
        ruled("§3", f"{name} groks on every seed", "5 of 5", Always((_onset(run, "crossed"),)))
        for run, name in {
            "loop": "Loop", "dense-mem": "Dense+Mem", "lmc": "LMC",
            "shared-ffn": "The shared-FFN memory", "loop-4x3": "The 4 × 3 loop",
            "loop-iso": "Loop-Iso", "dense-mem-iso": "DenseMem-Iso",
            "lmc-2-reads": "LMC with two reads",
        }.items()
    ),
    compared("§3", "LMC groks sooner than Loop", Above,
             _crossing("LMC", "lmc", 55, "45–65k"), _crossing("Loop", "loop", 238, "230–245k"),
             sooner=True),
    compared("§3.1", "At equal size, Loop groks sooner than Dense+Mem", Above,
             _crossing("Loop-Iso", "loop-iso", 146),
             _crossing("DenseMem-Iso", "dense-mem-iso", 449), sooner=True),
    # The paper's LMC-Iso is another model than its LMC, and its shape is not given. Our LMC has the
    # size of our Loop-Iso, and stands in for it.
    compared("§3.1", "At equal size, LMC and Loop grok about as soon", Alike,
             _crossing("LMC", "lmc", 166, "166k as LMC-Iso"),
             _crossing("Loop-Iso", "loop-iso", 146)),
    ruled("§3.1", "With one memory read it never groks", "0 of 5", _never("lmc-1-read")),
    compared("§3.1", "Two reads grok as soon as three", Alike,
             _crossing("two reads", "lmc-2-reads", 165), _crossing("three reads", "lmc", 166)),
    compared("§3.2, J", "A loss at every step aligns the first and last latents", Exceeds,
             Side("with it", Figure("latents", "lmc-step-loss", "cosine"), 0.82),
             Side("without", Figure("latents", "lmc", "cosine"), 0.47), seeds=1),
    compared("J", "OOD accuracy is higher without a loss at every step", Exceeds,
             Side("without", Figure("training", "lmc", "ood")),
             Side("with it", Figure("training", "lmc-step-loss", "ood")), seeds=1),
)

LESIONS = (
    near("§4", "LMC recalls its facts", _lesion("none", "atomic"), 0.994, 1),
    near("§4", "LMC answers four in five OOD compositions", _lesion("none", "ood"), 0.763, 0.851),
    near("§4", "Loop recalls its facts", Figure("training", "loop", "atomic"), 0.998, 0.998),
    near("§4", "A third of the facts survives with the memory off",
         _lesion("memory off", "atomic"), 0.21, 0.45),
    _under(EXPERTS, lambda experts: near(
        "§4", "Recall collapses without the experts", _lesion(experts, "atomic"), 0.012, 0.028)),
    near("§4", "Recall collapses without the router", _lesion("router", "atomic"), 0.008, 0.018),
    near("§4", "Some recall survives without the MLPs", _lesion("mlp", "atomic"), 0.009, 0.624),
    near("§4", "Composition is lost without the MLPs", _lesion("mlp", "ood"), 0, 0.002),
    near("§4", "Recall is lost without attention", _lesion("attention", "atomic"), 0, 0),
    near("§4", "Recall survives the loss of 25% of expert parameters",
         _lesion("25% of experts", "atomic"), 0.993, 1),
    near("§4", "The loss of 25% leaves OOD accuracy at a half",
         _lesion("25% of experts", "ood"), 0.49, 0.558),
    near("§4", "Most recall survives the loss of 50%",
         _lesion("50% of experts", "atomic"), 0.634, 0.948),
    near("§4", "The loss of 50% ends composition", _lesion("50% of experts", "ood"), 0.012, 0.028),
    compared("§4", "Recall outlasts composition at 50%", Above,
             Side("recall", _lesion("50% of experts", "atomic"), 0.79),
             Side("composition", _lesion("50% of experts", "ood"), 0.02)),
    near("§4", "Little recall survives the loss of 75%",
         _lesion("75% of experts", "atomic"), 0.067, 0.165),
    near("§4", "No composition survives the loss of 75%",
         _lesion("75% of experts", "ood"), 0, 0.002),
    near("K", "Dense's recall survives the loss of 3.8% of its blocks",
         Figure("deletion", "dense", "atomic", share=0.038), 0.993, 0.997),
    near("K", "Dense's recall has mostly gone at 17%",
         Figure("deletion", "dense", "atomic", share=0.169), 0.015, 0.432),
)

LOCALIZATION = (
    near("§5", "One expert carries nearly all of a fact's routing weight",
         Figure("routing", "lmc", "dominant weight"), 0.93, 0.98),
    near("§8", "A fact's fan-out is about one expert",
         Figure("routing", "lmc", "fan-out"), 1.04, 1.04),
    _under(KNOCKOUTS, lambda how: near(
        "§5, I", "Without its expert at every read, a fact is lost",
        _knockout("every read", how), 0.02, 0.46, control=_knockout("runner-up", how))),
    _under(KNOCKOUTS, lambda how: near(
        "§5, I", "Without it at the first read only, it often survives",
        _knockout("first read", how), 0.38, 0.939)),
    _under(KNOCKOUTS, lambda how: near(
        "§5, I", "Suppressing a wrong expert does no harm", _knockout("wrong expert", how), 1, 1)),
    near("§5, I", "Suppressing a random site does no harm",
         _knockout("random site", "zeroed"), 0.98, 1),
    near("§5", "The second hop uses its fact's own expert at step 1",
         _reuse("fact"), 1, 1, control=_reuse("same relation")),
    _under(STEP_ENDS, lambda end: near(
        "§5, I", "The donor's residual after step 0 does not flip the answer",
        _swap(0, end), 0, 0)),
    _under(STEP_ENDS, lambda end: near(
        "§5, I", "The donor's residual after step 1 flips the answer",
        _swap(1, end), 1, 1, control=_swap(0, end))),
    _under(BRIDGES, lambda reading: near(
        "§5, I", "The donor's bridge flips the answer",
        Figure("bridge", "lmc", "best flip", reading=reading), 0.921, 0.995)),
    _under(STEP_ENDS, lambda end: near(
        "D", "HOLDANS flips the answer in LMC", _holdans("lmc", end), 1, 1)),
    _under(STEP_ENDS, lambda end: compared(
        "D", "HOLDANS flips more in LMC than in Loop", Above,
        Side("LMC", _holdans("lmc", end), 1), Side("Loop", _holdans("loop"), 0.26))),
    compared("D", "HOLDANS flips more in Loop than in Dense", Above,
             Side("Loop", _holdans("loop"), 0.26), Side("Dense", _holdans("dense"), 0.035)),
)

EDITING = (
    near("§6.1, E", "Edits propagate strongly in LMC", _edit("lmc"), *PAPER_PROPAGATION["lmc"]),
    near("§6.1, E", "Edits propagate strongly in Dense+Mem",
         _edit("dense-mem"), *PAPER_PROPAGATION["dense-mem"]),
    _of_an_mlp("§6.1, E", "Edits propagate weakly in Loop",
               "loop", "strong", *PAPER_PROPAGATION["loop"]),
    _of_an_mlp("§6.1, E", "Edits do not propagate in Dense",
               "dense", "strong", *PAPER_PROPAGATION["dense"]),
    _under(SITES, lambda site: compared(
        "§6.1", "Every seed with a memory exceeds every seed without", Separated,
        Side("with", _edit("lmc dense-mem"), shown="0.713 or more"),
        Side("without", _edit("loop dense", site=site), shown="0.297 or less"))),
    _under(SITES, lambda site: compared(
        "§6.1", "LMC propagates more than Loop", Above,
        Side("LMC", _edit("lmc"), 0.863), Side("Loop", _edit("loop", site=site), 0.129))),
    _under(SITES, lambda site: compared(
        "§6.1", "LMC propagates more than Dense", Above,
        Side("LMC", _edit("lmc"), 0.863), Side("Dense", _edit("dense", site=site), 0.014))),
    _under(SITES, lambda site: compared(
        "§6.1", "Loop propagates more than Dense", Above,
        Side("Loop", _edit("loop", site=site), 0.129),
        Side("Dense", _edit("dense", site=site), 0.014))),
    compared("§6.1", "LMC and Dense+Mem do not differ", Alike,
             Side("LMC", _edit("lmc"), 0.863), Side("Dense+Mem", _edit("dense-mem"), 0.81)),
    near("§6.1, E", "Edits take in LMC", _edit("lmc", "direct"), 0.745, 1),
    near("E", "Edits take in Dense+Mem", _edit("dense-mem", "direct"), 0.677, 1),
    _of_an_mlp("§6.1, E", "Edits take in Loop and Dense", "loop dense", "direct", 1, 1),
    near("F", "Most 2-hop answers change in LMC", _edit("lmc", "weak"), 0.823, 0.979),
    near("E", "Most 2-hop answers change in Dense+Mem", _edit("dense-mem", "weak"), 0.829, 1),
    _of_an_mlp("F", "Few 2-hop answers change at all in Loop", "loop", "weak", 0.104, 0.382),
    _of_an_mlp("F", "Few 2-hop answers change at all in Dense", "dense", "weak", 0.004, 0.326),
    *(
        near("F", f"Unrelated {what} stay in {name}",
             _edit(run, f"unrelated {hops}-hop"), low, high)
        for run, name, what, hops, low, high in (
            ("lmc", "LMC", "facts", 1, 0.013, 0.017),
            ("lmc", "LMC", "compositions", 2, 0.009, 0.013),
            ("lmc-coarse", "the coarse LMC", "facts", 1, 0.008, 0.086),
            ("lmc-coarse", "the coarse LMC", "compositions", 2, 0.019, 0.089),
        )
    ),
    *(
        _of_an_mlp("F", f"Unrelated {what} stay in {name}", run, f"unrelated {hops}-hop", 0, 0)
        for run, name in (("loop", "Loop"), ("dense", "Dense"))
        for what, hops in (("facts", 1), ("compositions", 2))
    ),
    near("§6.2", "One row gives direct success on confident facts", _precision("direct"), 1, 1),
    near("§6.2", "One row propagates on confident facts", _precision("strong"), 0.979, 0.995),
    near("§6.2", "One row leaves random facts alone", _precision("unrelated 1-hop"), 0, 0.0014),
    near("G.1", "One row moves a minority of co-resident facts",
         _precision("co-resident"), 0.063, 0.3),
    compared("G.1", "All rows move more co-resident facts than one", Above,
             Side("all rows", _precision("co-resident", "all"), 0.85, "0.78–0.92"),
             Side("one row", _precision("co-resident"), 0.18, "0.06–0.30")),
    compared("G.2", "Leakage rises with the cosine of hidden vectors", Above,
             Side("from 0.4", Figure("leakage", "lmc", "moved", cosine=0.4), 0.5),
             Side("from 0", Figure("leakage", "lmc", "moved", cosine=0.0), 0.05)),
    near("§8", "Edits take in a coarse memory", _edit("lmc-coarse", "direct"), 0.69, 0.99),
    compared("§8", "A fine memory propagates more than a coarse one", Above,
             Side("fine", _edit("lmc"), 0.863), Side("coarse", _edit("lmc-coarse"), 0.779)),
    _under(SITES, lambda site: compared(
        "§8", "Every coarse seed exceeds every seed without a memory", Separated,
        Side("coarse", _edit("lmc-coarse"), shown="0.779 on average"),
        Side("without", _edit("loop dense", site=site), shown="0.297 or less"))),
    _under(SITES, lambda site: compared(
        "§8", "From two hops to three, propagation will fall more in Loop than in LMC", Exceeds,
        Side("Loop", _hops("loop", "fall with a third hop", site)),
        Side("LMC", _hops("lmc", "fall with a third hop")), seeds=1)),
    _under(SITES, lambda site: compared(
        "§8", "Two added steps will recover 3-hop propagation in Loop", Exceeds,
        Side("with them", _hops("loop", "strong with two more steps", site)),
        Side("as trained", _hops("loop", "strong as trained", site)), seeds=1)),
)
# fmt: on

CLAIMS = (*GROKKING, *LESIONS, *LOCALIZATION, *EDITING)
