"""Where a GPT-2 keeps facts: `python -m tests.benchmarks.trace known_1000.json [--model NAME]`.

The file is that of Meng et al. (arXiv 2202.05262). Of its first facts, those that the model gets
right are traced as in their Figure 2, and the figure is written to trace.html.
"""

import argparse
import json
from pathlib import Path

from scipy import stats

import lmc_interp as li

parser = argparse.ArgumentParser()
parser.add_argument("file", type=Path)
parser.add_argument("--model", default="openai-community/gpt2-medium")
parser.add_argument("--facts", type=int, default=80)
parser.add_argument("--samples", type=int, default=1)
options = parser.parse_args()

model = li.load(options.model)
facts = [
    li.Fact(row["subject"], row["prompt"].replace(row["subject"], "{}", 1), row["attribute"])
    for row in json.loads(options.file.read_text(encoding="utf-8"))[: options.facts]
]
known = [fact for fact, right in zip(facts, li.score(model, facts), strict=True) if right]
print(f"The model knows {len(known):,} of {len(facts):,} facts.")

sites = ["resid", "mlp", "attn"]
grid = li.causal_trace(model, known, sites, window=5, samples=options.samples)
li.plot.trace(grid).write_html("trace.html")

print(f"clean {grid['clean'].mean():.3f}, corrupted {grid['corrupted'].mean():.3f}")
gains = grid - grid["corrupted"]
for site in sites:
    for pos in gains["pos"].values:
        own = gains.sel(site=site, pos=pos).dropna("query")
        peak = own.isel(own.mean("query").argmax(...))
        print(
            f"{site:<6}{pos:<24}layer {peak['layer'].item():>2}: {peak.mean():.3f} "
            f"± {1.96 * stats.sem(peak):.3f} ({len(peak)} facts)"
        )
