import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from playwright.sync_api import expect, sync_playwright

import lmc_interp as li
from tests.helpers import CELLS

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture
def models(shipped):
    return {cell: shipped(cell) for cell in CELLS}


@pytest.mark.filterwarnings("ignore:.*did not reach direct success")
def test_the_code_on_show_gives_the_reports_on_show(models):
    explorer = li.explore(models)
    explorer.head.value, explorer.to.value, explorer.scale.value = "e7", "e9", 1.5
    explorer.site.label, explorer.shown["dense"].value = "MLP, layer 2", False
    scope = {"li": li, "models": models}
    exec(explorer.code, scope)
    assert (scope["fact"].head, list(scope["reports"])) == ("e7", list(CELLS[1:]))
    for name, report in explorer.reports.items():
        assert report.table.equals(scope["reports"][name].table)
    assert explorer.figure.data[3].y[1] == explorer.reports["lmc"].strong.value
    assert not explorer.figure.data[0].visible


def test_an_impossible_choice_is_explained(models):
    explorer = li.explore(models)
    explorer.site.label = "memory, layer 5"
    assert list(explorer.reports) == ["dense-mem", "lmc"]
    assert "Loop: This model has no memory" in explorer.answers.value
    explorer.to.value = explorer.relation.label.split(" → ")[1]
    assert "already has that tail" in explorer.answers.value


def test_models_of_other_graphs_are_refused(shipped, lmc):
    with pytest.raises(ValueError, match="the same graph"):
        li.explore({"a": shipped("lmc"), "b": lmc})


@pytest.fixture
def notebook(tmp_path):
    """The address of a notebook with the explorer, in a JupyterLab of its own."""
    cell = {"cell_type": "code", "id": "a", "metadata": {}, "outputs": [], "execution_count": None}
    kernel = {"name": "python3", "display_name": "Python 3"}
    content = {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernel}}
    content["cells"] = [cell | {"source": "import lmc_interp as li\nli.explore()"}]
    (tmp_path / "explore.ipynb").write_text(json.dumps(content))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [f"--port={port}", "--IdentityProvider.token=test", "--LabApp.news_url=None"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += ["--LabApp.extension_manager=readonly"]
    homes = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "RUNTIME", "DATA")}
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | homes) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/doc/tree/explore.ipynb?token=test"
        finally:
            server.terminate()


def open_and_run(page, notebook):
    """JupyterLab shows a notebook before it has a kernel, and until then ignores "run"."""
    page.goto(notebook)
    expect(page.locator("#jp-main-statusbar")).to_contain_text("(ipykernel) | Idle")
    page.locator(".jp-Cell .cm-content").first.click()
    page.keyboard.press("Control+Enter")


@pytest.mark.thorough
@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")
def test_in_jupyterlab_the_controls_change_the_answers(notebook, shipped, tmp_path):
    model = shipped("lmc")
    fact = model.kg.facts[16 * 7]
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 1100, "height": 1400})
        open_and_run(page, notebook)
        answers, bars = page.locator("table.lmc-answers"), page.locator(".barlayer .trace")
        expect(answers).to_contain_text("Dense+Mem")
        expect(bars).to_have_count(4)

        page.get_by_label("head", exact=True).select_option(label=fact.head)
        page.get_by_label("new tail").select_option(label="e9")
        direct = answers.locator("tr", has_text=f"{fact.query} ⇒ e9").locator("td").last
        expect(direct).to_have_text(f"{fact.tail} → e9 ✓")
        expect(answers).to_contain_text(f"expert {li.locate(model, fact).expert}, layer 2")
        expect(page.locator(".widget-html pre")).to_contain_text("to='e9'")
        expect(page.get_by_label("site", exact=True)).to_have_value("each model's default")
        page.locator(".jp-Cell").first.screenshot(path=tmp_path / "explorer.png")

        page.get_by_label("Dense", exact=True).uncheck()
        expect(bars).to_have_count(3)
        browser.close()
