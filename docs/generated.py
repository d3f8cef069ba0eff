"""A Sphinx extension that makes the pages whose sources lie elsewhere."""

import re
import subprocess
import sys
from pathlib import Path

import jupytext
import nbformat
import pandas as pd

from lmc_interp.studies.report import report_body
from lmc_interp.studies.tidy import table

HERE = Path(__file__).parent
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def _write(file, text):
    """Sphinx rebuilds a page whenever its file is written."""
    file.parent.mkdir(parents=True, exist_ok=True)
    if not file.exists() or file.read_text(encoding="utf-8") != text:
        file.write_text(text, encoding="utf-8")


def _tutorials(app):
    for script in HERE.parent.glob("examples/*.py"):
        notebook = jupytext.read(script)
        notebook.metadata = {"kernelspec": KERNEL}
        for number, cell in enumerate(notebook.cells):
            cell.id = str(number)
        name = f"{script.stem}.ipynb"
        _write(HERE / "tutorials/download" / name, nbformat.writes(notebook))
        notebook.cells[0].source += f"\n\n{{download}}`Download this notebook <download/{name}>`"
        _write(HERE / "tutorials" / name, nbformat.writes(notebook))


def _report(app):
    results = Path(app.outdir).parent / "results"
    if not (results / "report.html").exists():
        subprocess.run([sys.executable, "-m", "lmc_interp", "reproduce", results], check=True)
    tables = {file.stem: pd.read_csv(file, dtype={"rows": str}) for file in results.glob("*.csv")}
    tables |= {
        name: table(each.to_dict("records")) for name, each in tables.items() if "value" in each
    }
    body = report_body(tables).replace("\n", " ")
    sections = re.sub(r"<h2>(.*?)</h2>", r"\n```\n\n## \1\n\n```{raw} html\n", body)
    _write(HERE / "report.md", f"# Reproduction report\n\n```{{raw}} html\n{sections}\n```\n")


def _model_card(app):
    card = (HERE.parent / "models/README.md").read_text(encoding="utf-8")
    _write(HERE / "model-card.md", card.replace("(../docs/", "("))


def _point_at_the_model_card(app, page, source):
    source[0] = source[0].replace("../models/README.md", "model-card.md")


def setup(app):
    for make in (_tutorials, _report, _model_card):
        app.connect("builder-inited", make)
    app.connect("source-read", _point_at_the_model_card)
    return {"parallel_read_safe": True}
