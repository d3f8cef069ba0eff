"""The reproduction as one page that needs nothing else."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from html import escape
from importlib.resources import files
from string import Template
from typing import get_args

import pandas as pd
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from lmc_interp import plot
from lmc_interp.plot.style import label
from lmc_interp.studies.answer import the_answer
from lmc_interp.studies.summaries import by_seed, ranges
from lmc_interp.studies.verdicts import Verdict

Tables = Mapping[str, pd.DataFrame]

GRID = ("dense", "loop", "dense-mem", "lmc")
TIMED = (
    "bridge is readable",
    "answer is readable",
    "first edit, strong",
    "largest edit, strong",
    "embedding, strong",
)
# Where a study has no figure, these runs' ranges stand in for one; by default LMC's.
SHOWN = {
    "latents": ("lmc", "lmc-step-loss"),
    "interchange": GRID,
    "equal_collateral": (*GRID, "shared-ffn"),
    "hops": ("loop-3hop", "lmc-3hop"),
    "hops_largest": ("loop-3hop",),
    "routing": ("lmc", "lmc-no-balance"),
}
RULES = (
    "A figure holds if the 95% bootstrap interval of its mean over seeds lies within the paper's "
    "range, widened at each end by half of that end, by 0.01 at least and 0.1 at most. A ranking "
    "holds if an exact two-sided Mann–Whitney test at 0.05 agrees and the gap is between half and "
    "twice the paper's. A mechanism whose control is as high decides nothing, and nor do too few "
    "seeds. Where the paper can be read in two ways, both are judged. These rules, and the reading "
    "“largest activation”, were settled after the results were known."
)
# Each study's heading, and how to read it.
SECTIONS = {
    "onset": (
        "Grokking onsets (Tables 2 and 9, Figure 2, §3.1)",
        "The first step with OOD accuracy above 0.1, at a constant learning rate.",
    ),
    "training": (
        "Accuracy and size (Table 6)",
        "Of the finished runs. Their first crossing of 0.1 may fall in the decay, so is no onset.",
    ),
    "latents": ("First-to-last cosine (§3.2, Appendix J)", "At the answer position."),
    "lesions": ("Lesions (Table 3, Figure 3)", "Fractions pool three random masks."),
    "deletion": ("Random deletion in Dense (Table 22)", "As a share of the blocks' parameters."),
    "routing": (
        "What the router keys on (§5)",
        "How often a fact has the commonest expert of the other facts with its relation, head or "
        "tail, or of all other facts.",
    ),
    "knockout": ("Suppressing a fact's expert (Table 19)", "The last three are controls."),
    "reuse": (
        "Same-location reuse (§5)",
        "Whether the second hop reads where a direct query does: that of its own fact, or as "
        "controls of a fact with the same relation or of a random fact.",
    ),
    "interchange": ("Interchange (Tables 10 and 20)", "Of pairs that are answered correctly."),
    "bridge": ("Bridge substitution (Table 21)", "Of pairs that are answered correctly."),
    "propagation": (
        "Edit propagation (Tables 4 and 11–15, Figure 4, §8)",
        "200 facts at the first strength that succeeds, on the probes that Dense, Loop and LMC of "
        "the same seed all answer, with 50 fixed unrelated queries of each length.",
    ),
    "propagation_largest": (
        "Edit propagation, keyed at the largest activation",
        "The same, under the second reading of Appendix C.2. The paper names the first read as a "
        "memory's site, so no claim rests on the models with one here.",
    ),
    "precision": ("Rows per edit (Tables 5 and 16)", "100 of each model's own confident facts."),
    "leakage": ("Leakage by cosine (Appendix G.2)", "By the lower end of each bin."),
    "edit_map": (
        "Past the paper: edit site × strength",
        "80 facts per seed, pooled over seeds; edits that fail count as misses. Every value is in "
        "edit_map.csv.",
    ),
    "equal_collateral": (
        "Past the paper: at equal collateral",
        "The layer and strength are chosen on 40 facts, within a budget of unrelated facts moved, "
        "and judged on 40 others.",
    ),
    "hops": ("Past the paper: three hops (§8)", "100 facts, probed on chains of ID facts."),
    "hops_largest": ("Past the paper: three hops, keyed at the largest activation", "As above."),
    "timing": (
        "Past the paper: when the second hop takes in the bridge",
        "The dotted lines of the first figure are “state, strong”. Every value is in timing.csv.",
    ),
    "editability": ("Past the paper: when editability appears", "Snapshots of one run."),
}


def report_html(tables: Tables) -> str:
    """The whole page, with plotly.js inside it."""
    page = Template(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    return page.substitute(script=get_plotlyjs(), body=_with_contents(report_body(tables)))


def _with_contents(body: str) -> str:
    """The body with a list of its sections before the first one. The site makes its own."""
    opening, *sections = body.split("<h2>")
    titles = [section.partition("</h2>")[0] for section in sections]
    links = "".join(f'<li><a href="#part-{n}">{title}</a></li>' for n, title in enumerate(titles))
    anchored = "".join(f'<h2 id="part-{n}">{section}' for n, section in enumerate(sections))
    return f"{opening}<nav><h2>Contents</h2><ol>{links}</ol></nav>{anchored}"


def report_body(tables: Tables) -> str:
    """The sizes, the verdicts, and every study's figures and per-seed table."""
    claims = tables["claims"]
    counts = ", ".join(
        f"“{verdict}” {n}" for verdict, n in claims["verdict"].value_counts().items()
    )
    verdicts = claims.to_html(index=False, border=0, classes="claims")
    names = "|".join(get_args(Verdict))
    parts = [
        *_opening(tables),
        "<p>† marks a result that was recorded during or after training, not recomputed.</p>",
        f"<h2>The paper's claims</h2><p>Of {len(claims)} verdicts: {counts}. {RULES}</p>",
        re.sub(rf"<td>({names})<", lambda m: f'<td class="{m[1].split()[0]}">{m[1]}<', verdicts),
    ]
    for study, (heading, reading) in SECTIONS.items():
        parts.append(f"<h2>{escape(heading)}</h2>")
        if study not in tables:
            parts.append("<p>No run here has this study.</p>")
            continue
        parts.append(f"<p>{escape(reading)}{_recorded(tables[study])}</p>")
        drawn = [_drawn(figure) for figure in figures(tables, study)]
        parts += drawn or [_html(ranges(_of(tables[study], *SHOWN.get(study, ["lmc"]))))]
        if study not in ("edit_map", "timing"):
            everything = _html(by_seed(tables[study]))
            parts.append(f"<details><summary>Every run and seed</summary>{everything}</details>")
    if "skipped" in tables:
        skipped = tables["skipped"][["run", "seed", "study", "measure"]]
        reasons = _html(skipped.rename(columns={"measure": "reason"}).set_index(["run", "seed"]))
        parts.append(f"<h2>Studies that could not be done</h2>{reasons}")
    return "\n".join(parts)


def figures(tables: Tables, study: str) -> Iterator[go.Figure]:
    """A study's figures, of the main runs if they are there."""
    table = tables[study]

    drawn: dict[str, list[Callable[[], go.Figure]]] = {
        "onset": [lambda: plot.onsets(table)],
        "training": [lambda: plot.curves(_of(tables["curve"], *GRID))] * ("curve" in tables),
        "lesions": [lambda: plot.lesions(_of(table, "lmc"))],
        "deletion": [lambda: plot.trend(_of(table, "dense"), "share", title="Random deletion")],
        "propagation": [lambda: plot.ladder(table)],
        "propagation_largest": [lambda: plot.ladder(table, title="At the largest activation")],
        "timing": [partial(_timing, table, run) for run in _of(table, *GRID)["run"].unique()],
        "leakage": [lambda: plot.leakage(_of(table, *GRID, "lmc-coarse"))],
        "edit_map": [
            lambda: plot.edit_map(_of(table, *GRID, "shared-ffn")),
            lambda: plot.edit_map(_of(table, *GRID, "shared-ffn"), measure="collateral"),
            lambda: plot.edit_map(_of(table, *GRID, "shared-ffn"), operator="whitened"),
        ],
        "editability": [lambda: plot.trend(_of(table, "lmc"), "step", title="Through grokking")],
    }
    return (draw() for draw in drawn.get(study, []))


def _of(table: pd.DataFrame, *runs: str) -> pd.DataFrame:
    """The rows of these runs, or failing that of the first run."""
    chosen = table[table["run"].isin(runs)]
    return chosen if len(chosen) else table[table["run"] == table["run"].iloc[0]]


def _recorded(table: pd.DataFrame) -> str:
    """A figure has no † of its own."""
    sources = table.drop_duplicates(["run", "seed"])["source"]
    count = sources.eq("recorded").sum()
    return f" † Recorded, not recomputed: {count} of {len(sources)} runs." if count else ""


def _html(table: pd.DataFrame) -> str:
    return f'<div class="wide">{table.to_html(border=0)}</div>'


def _timing(table: pd.DataFrame, run: str) -> go.Figure:
    own = table[(table["run"] == run) & table["measure"].isin(TIMED)]
    return plot.trend(own, "layer", title=label(run))


def _drawn(figure: go.Figure) -> str:
    return figure.to_html(full_html=False, include_plotlyjs=False)


def _opening(tables: Tables) -> Iterator[str]:
    if answer := the_answer(tables):
        yield f"<p>{escape(answer)}</p>"
    if "edit_map" in tables:
        yield _drawn(plot.depth(_of(tables["edit_map"], *GRID), tables.get("timing")))
