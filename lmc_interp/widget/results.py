"""How the explorer words and lays out what an edit did in models of a graph."""

from collections.abc import Iterable, Mapping
from typing import Any

from lmc_interp.counting import Rate
from lmc_interp.plot.style import CELLS
from lmc_interp.widget.markup import DAMAGE, SUCCESS, cell, folded, rate_cell, section, table
from lmc_interp.widget.outcomes import Choice, Outcome

Outcomes = Mapping[str, Outcome]


def title_of(name: str) -> str:
    return CELLS[name][0] if name in CELLS else name


def sentence(choice: Choice, outcomes: Outcomes) -> str:
    """What was edited, and what happened."""
    by_result: dict[str, list[str]] = {}
    for name, outcome in outcomes.items():
        by_result.setdefault(_result(outcome), []).append(name)
    results = "; ".join(f"in {_listed(names)}, {result}" for result, names in by_result.items())
    damaged = [
        name
        for name, outcome in outcomes.items()
        if outcome.report.unrelated_1hop.hits or outcome.report.unrelated_2hop.hits
    ]
    damage = f"Unrelated answers move in {_listed(damaged)}." if damaged else ""
    change = f"“{choice.fact.query}” was edited from {choice.fact.tail} to {choice.to}"
    return f"{change}: {results}. {damage}".strip()


def summary(outcomes: Outcomes) -> str:
    """A row for each model, with successes in one colour and damage in another."""

    def cells(outcome: Outcome) -> list[str]:
        report, terms = outcome.report, outcome.edit.terms
        matrix = f"expert {int(terms.experts)}" if outcome.edit.is_routed else terms.component
        strength = f"{float(outcome.edit.strengths) * outcome.scale:.3g}"
        return [
            cell("yes", SUCCESS, 1) if report.direct.hits else cell("no"),
            rate_cell(report.strong, SUCCESS),
            rate_cell(report.unrelated_1hop, DAMAGE),
            rate_cell(report.unrelated_2hop, DAMAGE),
            cell(f"{matrix.replace('mlp', 'MLP')}, layer {int(terms.layers)}"),
            cell(strength if outcome.edit.succeeded else "none succeeds"),
        ]

    header = ["", "edit takes", "2-hop answers that follow", "damage: other facts moved"]
    header += ["damage: other 2-hop answers moved", "edited at", "strength"]
    return table("summary", header, ((title_of(n), cells(o)) for n, o in outcomes.items()))


def by_depth(outcomes: Outcomes, following: Mapping[str, Mapping[int, Rate | None]]) -> str:
    """How many probes follow, by model and by the layer at which the key is taken."""
    layers = range(max(outcome.model.config.n_layers for outcome in outcomes.values()))

    def cell_at(name: str, layer: int) -> str:
        if layer not in following[name]:
            return cell("")
        terms, rate = outcomes[name].edit.terms, following[name][layer]
        is_on_show = (terms.component == "memory") == outcomes[name].model.config.has_memory
        is_chosen = is_on_show and int(terms.layers) == layer
        if rate is None:
            return cell("fails", is_chosen=is_chosen)
        return rate_cell(rate, SUCCESS, is_chosen=is_chosen)

    rows = ((title_of(name), [cell_at(name, layer) for layer in layers]) for name in following)
    return section(
        "The same edit at each depth",
        "2-hop answers that follow. A model with a memory is edited at its reads, and any other "
        "at its MLPs. The frame marks the edit above.",
        table("depth", ["layer", *layers], rows),
    )


def answers(outcomes: Outcomes) -> str:
    """Each query before and after. Those that the rates leave out are folded away."""
    by_model = [outcome.answers().itertuples() for outcome in outcomes.values()]
    counted, left_out = [], []
    for rows in zip(*by_model, strict=True):
        first = rows[0]
        if isinstance(first.excluded, str):
            changes = [cell(f"{row.before} → {row.after}") for row in rows]
            left_out.append((f"{first.query} ({first.excluded})", changes))
        else:
            counted.append((first.query, [cell(first.expected), *map(_change, rows)]))
    titles = [title_of(name) for name in outcomes]
    shown = table("answers", ["query", "should now be", *titles], counted)
    if left_out:
        shown += folded(
            f"Queries that do not count: {len(left_out)}",
            table("left-out", ["query", *titles], left_out),
        )
    return section("Answers, before → after", "The edited fact, and then its 2-hop queries.", shown)


def _change(row: Any) -> str:
    if row.after == row.expected:
        return cell(f"{row.before} → {row.after} ✓", SUCCESS, 0.6)
    if row.after == row.before:
        return cell(f"{row.before}, unchanged")
    return cell(f"{row.before} → {row.after} ✗", DAMAGE, 0.6)


def _result(outcome: Outcome) -> str:
    strong = outcome.report.strong
    if not outcome.report.direct.hits:
        return "the edit does not take"
    if not strong.total:
        return "the edit takes, but no 2-hop query tests it"
    if strong.hits == strong.total:
        return "all 2-hop answers follow"
    if not strong.hits:
        return "no 2-hop answer follows"
    return "most 2-hop answers follow" if strong.value > 0.5 else "only some 2-hop answers follow"


def _listed(names: Iterable[str]) -> str:
    *others, last = map(title_of, names)
    return f"{', '.join(others)} and {last}" if others else last
