"""The figures of docs/editors.md: `python -m tests.benchmarks.edit_quality`."""

import pandas as pd

import lmc_interp as li

models = {name: li.load(name) for name in ("dense", "loop", "dense-mem", "lmc")}
lmc, kg = models["lmc"], models["lmc"].kg
facts, tails = li.sample_edits(kg, 1000, seed=0)
few = facts[:200], tails[:200]


def show(reports: dict[object, li.Report], *measures: str) -> None:
    """Print a row of rates for each report."""
    rows = [[repr(report.rate(measure)) for measure in measures] for report in reports.values()]
    print(pd.DataFrame(rows, map(str, reports), measures).to_string(), end="\n\n")


# One edit at a time, in each model
makers = {
    "row, overshoot 1": lambda model: li.edit_row(model, *few, overshoot=1),
    "row": lambda model: li.edit_row(model, *few),
    "whitened": lambda model: li.edit_whitened(model, *few),
}
reports = {
    (name, kind): li.propagation(model, make(model), shared_with=models.values())
    for name, model in models.items()
    for kind, make in makers.items()
}
show(reports, "direct", "strong", "unrelated 1-hop", "co-resident")

# The whitened edit is told which facts to spare. The control withholds half of them, and measures
# that half. Its counterpart for joint edits is below.
atomic = kg.split("atomic")
told, withheld = atomic[::2], atomic[1::2]
report = li.propagation(lmc, li.edit_whitened(lmc, *few, preserve=told))
rows = report.table.query("kind == 'co-resident' and excluded.isna() and query in @withheld.text")
print("withheld co-residents moved:", li.Rate.of(rows["after"] != rows["before"]), end="\n\n")

# Many edits together, in LMC
reports = {
    n: li.propagation(
        lmc,
        li.edit_jointly(lmc, facts[:n], tails[:n]),
        unrelated=atomic + kg.split("id"),
        co_resident=False,
    )
    for n in (10, 100, 200, 500, 1000)
}
hundred = facts[:100], tails[:100]
closed_form = li.edit_jointly(lmc, *hundred, refine=0)
reports["100, refine=0"] = li.propagation(lmc, closed_form, unrelated=atomic + kg.split("id"))
half_told = li.edit_jointly(lmc, *hundred, preserve=told)
reports["100, half withheld"] = li.propagation(lmc, half_told, unrelated=withheld + kg.split("id"))
show(reports, "direct", "strong", "unrelated 1-hop", "unrelated 2-hop")
