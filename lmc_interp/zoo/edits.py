"""Edits and reports to folders and back. docs/checkpoints.md describes the formats."""

import io
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import pandas as pd

from lmc_interp.data.facts import Fact
from lmc_interp.editing.edit import Edit, Edits
from lmc_interp.editing.report import Perplexity, Report
from lmc_interp.interventions.deltas import Origin, Terms
from lmc_interp.zoo import store

EDIT = store.Format("edit", "edit.json", "lmc_interp edit", versions=(1,), parts=("terms", "dense"))
REPORT = store.Format("report", "report.json", "lmc_interp report", versions=(1,), parts=("rows",))

_OF_TERMS = ("layers", "experts", "keys", "values")
_OF_EDITS = ("owners", "strengths", "succeeded")
_NAMED = "name of "


def save_edit(given: Edit | Edits, folder: Path, overwrite: bool) -> None:
    """With its scale. A restriction to some steps or positions is refused."""
    edit = given.stacked if isinstance(given, Edits) else given
    edit.require_unrestricted(
        "A restricted edit cannot be saved. Save it whole, and restrict it anew."
    )
    fields = {
        "version": 1,
        "model": {"config": edit.origin.config, "graph": edit.origin.graph},
        "alternatives": isinstance(given, Edits),
        "component": edit.terms.component,
        "is_routed": edit.is_routed,
        "scale": float(edit.scale),
        "facts": _fact_fields(edit.facts),
        "to": edit.names,
    }
    tensors = {name: getattr(edit.terms, name) for name in _OF_TERMS}
    tensors |= {name: getattr(edit, name) for name in _OF_EDITS}
    tensors["embedding_sample"] = edit.origin.embedding_sample
    parts = {
        "terms": {name: tensor.clone() for name, tensor in tensors.items()},
        "dense": edit.dense,
    }
    store.write(folder, fields, parts, overwrite=overwrite, kind=EDIT)


def load_edit(folder: Path) -> Edit | Edits:
    """The inverse of `save_edit`."""
    manifest = store.read_manifest(folder, EDIT)
    tensors = store.read_part(folder, manifest, "terms")
    edit = Edit(
        origin=Origin(**manifest["model"], embedding_sample=tensors["embedding_sample"]),
        terms=Terms(manifest["component"], *(tensors[name] for name in _OF_TERMS)),
        dense=store.read_part(folder, manifest, "dense"),
        scale=manifest["scale"],
        is_routed=manifest["is_routed"],
        facts=_facts(manifest["facts"]),
        to=tuple(names[0] for names in manifest["to"]),
        aliases=tuple(tuple(names[1:]) for names in manifest["to"]),
        owners=tensors["owners"],
        strengths=tensors["strengths"],
        succeeded=tensors["succeeded"],
    )
    return Edits(edit) if manifest["alternatives"] else edit


def save_report(report: Report, folder: Path, overwrite: bool) -> None:
    """Its rows as Parquet, with both the numbers and the names of the answers."""
    rows = report.rows.join(report.names().astype("string").add_prefix(_NAMED))
    fields = {
        "version": 1,
        "facts": _fact_fields(report.facts),
        "measures": report.measures,
        "perplexity": report.perplexity and asdict(report.perplexity),
        # Parquet forgets the categories that no row has.
        "categories": {
            name: list(rows[name].cat.categories) for name in rows.select_dtypes("category")
        },
    }
    store.write(folder, fields, {"rows": rows.to_parquet()}, overwrite=overwrite, kind=REPORT)


def load_report(folder: Path) -> Report:
    """The inverse of `save_report`."""
    manifest = store.read_manifest(folder, REPORT)
    table = pd.read_parquet(io.BytesIO(store.read_file(folder, manifest, "rows")))
    for name, categories in manifest["categories"].items():
        table[name] = pd.Categorical(table[name].astype(object), categories)
    names = table.filter(like=_NAMED)
    perplexity = manifest["perplexity"] and Perplexity(**manifest["perplexity"])
    rows, names = (
        table.drop(columns=names.columns),
        names.rename(columns=lambda n: n.removeprefix(_NAMED)),
    )
    return Report(
        _facts(manifest["facts"]), rows, tuple(manifest["measures"]), perplexity, None, names.copy
    )


def _fact_fields(facts: tuple[Fact, ...]) -> list[tuple[Any, ...]]:
    return [astuple(fact) for fact in facts]


def _facts(fields: list[list[Any]]) -> tuple[Fact, ...]:
    return tuple(
        Fact(head, relation, tail, aliases=aliases) for head, relation, tail, aliases in fields
    )
