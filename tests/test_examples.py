import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


WITH_CODE = [page for page in PAGES if python_blocks(page)]


@pytest.mark.filterwarnings("ignore:.*did not reach direct success")
def test_the_quickstart_prints_counts_and_writes_an_offline_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    assert (
        len(re.findall(r"direct \S+ \(\d+/200\)  strong \S+ \(\d+/\d+\)", capsys.readouterr().out))
        == 4
    )
    page = (tmp_path / "quickstart.html").read_text(encoding="utf-8")
    assert page.count("Plotly.newPlot(") >= 2
    assert not re.search(r"<script[^>]* src=", page)


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"  # A real file, since nnsight reads the source of its blocks.
    script.write_text("\n".join(python_blocks(page)), encoding="utf-8")
    assert "li" in runpy.run_path(str(script))
