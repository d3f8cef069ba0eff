import re

import numpy as np
import pandas as pd
import pytest

from lmc_interp.studies.judging import Side, compared, either, judged, near
from lmc_interp.studies.verdicts import (
    OTHER_SIZE,
    Above,
    Alike,
    Always,
    Exceeds,
    Figure,
    Never,
    Separated,
    Within,
    mann_whitney,
    mean_interval,
)

# The paper's Tables 12 and 13.
RUNS = {
    "lmc": [0.891, 0.919, 0.778, 0.851, 0.874],
    "dense-mem": [0.713, 0.726, 0.738, 0.955, 0.916],
    "loop": [0.112, 0.107, 0.297, 0.088, 0.039],
    "rare": [0.007] * 5,
    "none": [0.0] * 5,
    "drifting": [0.8, 0.97, 0.98, 0.99, 1.0],
    "few": [0.9, 0.9],
    "never": [np.inf] * 5,
    "long": [3] * 5,
    "short": [2] * 5,
    "some": [1, 1, 0, 1, 1],
}
TABLES = {
    "study": pd.DataFrame(
        {
            "run": run,
            "seed": seed,
            "measure": "m",
            "value": value,
            "hits": None,
            "total": None,
            "source": "",
        }
        for run, values in RUNS.items()
        for seed, value in enumerate(values)
    )
}


def figures(*runs):
    return tuple(Figure("study", run, "m") for run in runs)


def test_the_papers_statistics_come_out_of_its_values():
    lmc, memory, loop = (np.array(RUNS[run]) for run in ("lmc", "dense-mem", "loop"))
    assert mann_whitney(lmc, memory) == pytest.approx((16, 0.55), abs=0.005)
    assert mann_whitney(lmc, loop) == pytest.approx((25, 0.0079), abs=0.0001)
    assert mean_interval(lmc, memory) == pytest.approx((-0.05, 0.15), abs=0.01)
    assert mann_whitney(np.array(RUNS["never"]), np.array(RUNS["never"]))[1] == 1


@pytest.mark.parametrize(
    ("rule", "verdict"),
    [
        (Within(figures("lmc"), low=0.8, high=0.9), "holds"),
        (Within(figures("lmc"), low=0.1, high=0.3), "differs"),
        (Within(figures("lmc"), low=0.5, high=0.76), "undecided"),
        (Within(figures("few"), low=0.8, high=0.9), "undecided"),
        (Within(figures("lmc missing"), low=0.8, high=0.9), "undecided"),
        (Within(figures("rare"), low=0.063, high=0.3), OTHER_SIZE),
        (Within(figures("rare"), low=0, high=0), "holds"),
        (Within(figures("long"), low=1.04, high=1.04), "differs"),
        (Within(figures("lmc", "loop"), low=0.8, high=0.9), "holds"),
        (Within(figures("lmc", "dense-mem"), low=0.8, high=0.9), "undecided"),
        (Above(figures("lmc", "loop"), paper=(0.86, 0.13)), "holds"),
        (Above(figures("rare", "none"), paper=(1, 0.26)), OTHER_SIZE),
        (Above(figures("long", "short"), paper=(300, 200), as_ratio=True), "holds"),
        (Above(figures("long", "short"), paper=(300, 20), as_ratio=True), OTHER_SIZE),
        (Alike(figures("drifting", "lmc")), "undecided"),
        (Above(figures("lmc", "loop")), "holds"),
        (Above(figures("never", "loop")), "holds"),
        (Above(figures("loop", "lmc")), "differs"),
        (Above(figures("lmc", "dense-mem")), "undecided"),
        (Alike(figures("lmc", "dense-mem")), "holds"),
        (Alike(figures("lmc", "loop")), "differs"),
        (Separated(figures("lmc dense-mem", "loop")), "holds"),
        (Separated(figures("lmc", "dense-mem")), "differs"),
        (Always(figures("long")), "holds"),
        (Always(figures("some")), "differs"),
        (Never(figures("never", "long", "lmc")), "holds"),
        (Never(figures("never", "short", "lmc")), "undecided"),
        (Never(figures("never", "long", "never")), "undecided"),
        (Never(figures("loop", "long", "lmc")), "differs"),
        (Exceeds(figures("few", "loop"), 1), "holds"),
        (Exceeds(figures("few", "lmc"), 1), "undecided"),
        (Exceeds(figures("loop", "few"), 1), "differs"),
    ],
)
def test_each_rule(rule, verdict):
    assert rule.judge(TABLES)[0] == verdict


def test_a_claim_whose_readings_disagree_says_so_and_names_its_sides_in_order():
    low, high = (near("§1", "It is low", *figures(run), 0.04, 0.3) for run in ("loop", "lmc"))
    soon, late = (Side(run, *figures(run), paper) for run, paper in (("short", 20), ("long", 30)))
    claims = [
        either({"late": low, "early": high}),
        either({"one": low, "other": low}),
        compared("§2", "Sooner", Above, soon, late, sooner=True),
    ]
    table = judged(claims, TABLES)
    assert table["verdict"].tolist() == ["depends on the reading", "holds", "holds"]
    assert re.fullmatch(r"late: holds .*\. early: differs .*", table["evidence"][0])
    assert table.loc[2, ["paper", "here"]].tolist() == [
        "short 20; long 30",
        "short 2; long 3",
    ]
