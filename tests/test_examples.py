import re
import runpy
from annotationlib import Format
from inspect import signature
from pathlib import Path

import pytest

import lmc_interp as li

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("docs/api/*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def marks_of(page):
    if "openai-community" in "".join(python_blocks(page)):
        return pytest.mark.download
    return pytest.mark.thorough if page.stem in ("studies", "plots", "extending", "editing") else ()


WITH_CODE = [pytest.param(page, marks=marks_of(page)) for page in PAGES if python_blocks(page)]


@pytest.mark.thorough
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


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"  # A real file, since nnsight reads the source of its blocks.
    script.write_text("\n".join(python_blocks(page)), encoding="utf-8")
    assert "li" in runpy.run_path(str(script))


def test_the_reference_has_every_public_name_and_each_functions_example_and_result():
    reference = "".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/api/*.md"))
    entries = dict(re.findall(r":: lmc_interp\.([\w.]+)\n(.*?)(?=\.\. \w+::|\Z)", reference, re.S))
    for prefix, module in {"": li, "plot.": li.plot, "studies.": li.studies}.items():
        for name in set(module.__all__) - {"plot", "studies"}:
            entry = entries[prefix + name]
            if name.islower():
                function = getattr(module, name)
                returns = signature(function, annotation_format=Format.STRING).return_annotation
                assert f"li.{prefix}{name}(" in entry, name
                assert returns == "None" or "Returns:" in function.__doc__, name
