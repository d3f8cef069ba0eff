import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from html import unescape

import pytest
from playwright.sync_api import expect, sync_playwright

import lmc_interp as li
from tests.families import tiny_language_model
from tests.helpers import CELLS, lively, tiny_config

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
CORPUS = [" ".join(f"w{(7 * n + k) % 40 + 5}" for k in range(12)) for n in range(30)]


@pytest.fixture(scope="module")
def explorer(shipped):
    return li.explore({cell: shipped(cell) for cell in CELLS})


def cells_of(html, table):
    [found] = re.findall(rf'<table class="lmc-{table}">.*?<tbody>(.*?)</tbody>', html)
    rows = (re.findall(r"<t[hd].*?>(.*?)</t[hd]>", row) for row in found.split("</tr>")[:-1])
    return {title: [*map(unescape, cells)] for title, *cells in rows}


def test_it_opens_on_the_usual_result(explorer):
    follows = [report.strong.value > 0.5 for report in explorer.reports.values()]
    assert follows == [False, True, True, True]
    assert re.search("edited from .*: in Dense, (no|only some) 2-hop", explorer.result.value)
    assert "no new path" not in explorer.answers.value.partition("<details>")[0]


def test_each_depth_shows_what_an_edit_there_gives(explorer, shipped):
    model, [fact] = shipped("lmc"), explorer.reports["lmc"].facts
    shown = cells_of(explorer.depth.value, "depth")["LMC"]
    for layer in model.config.memory_layers:
        site = li.Site("memory", layer=layer)
        edit = li.edit_row(model, fact, to=explorer.to.value, key_at=site, overshoot=1)
        strong = li.propagation(model, edit, only_correct=False).strong
        assert shown[layer] == f"{strong.hits}/{strong.total}"
    assert shown[2] != shown[5]


@pytest.mark.filterwarnings("ignore:.*did not reach direct success")
def test_the_code_on_show_runs_as_it_stands(shipped, capsys):
    explorer = li.explore([li.load("lmc", 3), "dense-mem", shipped("lmc")])
    explorer.shown["model 3"].value = False
    explorer.head.value, explorer.to.value, explorer.scale.value = "e7", "e9", 1.5
    explorer.site.label = "MLP, layer 2"
    scope = {"model": "mine"}
    exec(explorer.code, scope)
    assert (scope["model"], list(scope["reports"])) == ("mine", ["model 1", "dense-mem"])
    printed = capsys.readouterr().out
    for name, report in explorer.reports.items():
        assert report.table.equals(scope["reports"][name].table)
        assert repr(report) in printed


def test_an_impossible_choice_is_explained(explorer):
    explorer.site.label = "memory, layer 5"
    assert list(explorer.reports) == ["dense-mem", "lmc"]
    assert "Loop: This model has no memory" in explorer.result.value
    explorer.to.value = explorer.relation.label.split(" → ")[1]
    assert "already has that tail" in explorer.result.value
    for box in explorer.shown.values():
        box.value = False
    assert "Tick a model" in explorer.result.value
    assert explorer.answers.value == explorer.depth.value == ""


def test_names_stay_text_and_a_rate_without_data_says_so():
    triples = [("<b>x</b>", "r", "<i>y</i>"), ("z", "r", "z")]
    explorer = li.explore(lively(tiny_config("lmc"), li.KnowledgeGraph.from_triples(triples)))
    explorer.head.value, explorer.to.value = "<b>x</b>", "<b>x</b>"
    assert cells_of(explorer.result.value, "summary")["model"][1] == "no data"
    assert "<b>x" not in explorer.result.value + explorer.answers.value


def test_models_of_other_graphs_are_refused(shipped, lmc):
    with pytest.raises(ValueError, match="the same graph"):
        li.explore({"a": shipped("lmc"), "b": lmc})


@pytest.mark.filterwarnings("ignore:.*did not reach direct success")
def test_a_language_model_is_traced_and_edited(tmp_path, monkeypatch):
    monkeypatch.setattr("lmc_interp.editing.corpus.cached_assets_path", lambda *_, **__: tmp_path)
    explorer = li.explore(tiny_language_model(), corpus=CORPUS)
    explorer.subject.value, explorer.answer.value, explorer.to.value = "w9 w10", "w20", "w21"
    explorer.prompt.value, explorer.questions.value = "w5 w6", "w7 w9 w10 w8\n\nw11 w12"
    explorer.button.click()
    assert "{}" in explorer.result.value
    assert explorer.edit is None

    explorer.prompt.value = "w5 {} w6"
    explorer.button.click()
    assert list(cells_of(explorer.details.value, "trace")) == ["w5", "w9", "w10", "w6"]
    shown = cells_of(explorer.result.value, "answers")
    assert {prompt: tuple(cells[:2]) for prompt, cells in shown.items()} == explorer.answers
    scope = {}
    exec(explorer.code, scope)
    assert scope["answers"] == explorer.answers
    assert scope["trace"].equals(explorer.trace)


@pytest.fixture
def notebook(tmp_path):
    """The address of a notebook with the explorers, in a JupyterLab of its own."""
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    kernel = {"name": "python3", "display_name": "Python 3"}
    content = {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernel}}
    li.save(tiny_language_model(), tmp_path / "tiny")
    sources = (
        "import lmc_interp as li\nexplorer = li.explore()\nexplorer",
        "explorer",
        "",
        f"li.explore('./tiny', corpus={CORPUS})",
    )
    content["cells"] = [cell | {"id": str(n), "source": each} for n, each in enumerate(sources)]
    (tmp_path / "explore.ipynb").write_text(json.dumps(content))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [f"--port={port}", "--IdentityProvider.token=test", "--LabApp.news_url=None"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += ["--LabApp.extension_manager=readonly"]
    homes = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "RUNTIME", "DATA")}
    homes["HF_ASSETS_CACHE"] = str(tmp_path / "assets")
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | homes) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/doc/tree/explore.ipynb?token=test"
        finally:
            server.terminate()


def wait_for_the_kernel(page):
    """JupyterLab shows a notebook before it has a kernel, and until then ignores "run"."""
    expect(page.locator("#jp-main-statusbar")).to_contain_text("(ipykernel) | Idle")


def run_cell(page, number, typing=""):
    cell = page.locator(".jp-Cell").nth(number)
    cell.locator(".cm-content").click()
    page.keyboard.insert_text(typing)
    page.keyboard.press("Control+Enter")
    return cell


@pytest.mark.thorough
@pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")
def test_in_jupyterlab(notebook, shipped, tmp_path):
    model = shipped("lmc")
    fact = model.kg.facts[16 * 7]
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 1100, "height": 5000})
        page.goto(notebook)
        wait_for_the_kernel(page)
        first = run_cell(page, 0)
        expect(first.locator(".lmc-depth .lmc-chosen")).to_have_count(4)
        first.locator(".jp-OutputArea-output").last.screenshot(path=tmp_path / "explorer.png")

        first.get_by_label("head", exact=True).select_option(label=fact.head)
        first.get_by_label("new tail").select_option(label="e9")
        direct = first.locator(".lmc-answers tbody tr").first.locator("td").last
        expect(direct).to_have_text(f"{fact.tail} → e9 ✓")
        expect(first).to_contain_text(f"expert {li.locate(model, fact).expert}, layer 2")
        first.get_by_label("Dense", exact=True).uncheck()
        expect(first.locator(".lmc-depth .lmc-chosen")).to_have_count(3)
        shown = first.locator(".lmc-view").all_text_contents()

        expect(run_cell(page, 1).locator(".lmc-view")).to_have_text(shown)

        strong = first.locator(".lmc-summary tbody tr").last.locator("td").nth(1).inner_text()
        printed = run_cell(page, 2, first.locator(".lmc-code").inner_text())
        expect(printed.locator(".jp-OutputArea")).to_contain_text(
            re.compile(rf"lmc\nEdited facts: 1\n.*\nstrong +\S+ \({strong}\)")
        )

        text = run_cell(page, 3)
        typed = {"subject": "w9", "prompt": "w5 {} w6", "answer": "w20", "new answer": "w21"}
        for field, value in (typed | {"questions": "w11 w12"}).items():
            text.get_by_label(field, exact=True).fill(value)
        text.get_by_role("button", name="Trace and edit").click()
        expect(text.locator(".lmc-answers tbody th")).to_have_text(["w5 w9 w6", "w11 w12"])
        expect(text.locator(".lmc-trace tbody th")).to_have_text(["w5", "w9", "w6"])

        with page.expect_response(
            lambda response: response.request.method == "PUT" and ".ipynb" in response.url
        ):
            page.keyboard.press("Control+s")
        page.reload()
        expect(first.locator(".lmc-view")).to_have_text(shown)
        expect(text.locator(".lmc-answers tbody th")).to_have_text(["w5 w9 w6", "w11 w12"])
        first.get_by_label("Dense", exact=True).check()
        expect(first.locator(".lmc-depth .lmc-chosen")).to_have_count(4)
        browser.close()
