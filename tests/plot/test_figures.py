import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter
from scipy import stats

import lmc_interp as li
from lmc_interp import ALL
from tests.families import tiny_language_model
from tests.helpers import lively, tiny_config


@pytest.fixture
def grid(lmc, pairs):
    swap, metric = li.patch("resid", pairs.donor), li.logit_diff(pairs.donor)
    return li.sweep(lmc, pairs.recipient, swap, over={"step": ALL, "pos": ALL}, metric=metric)


def test_a_heatmap_shows_means_and_their_counts(grid):
    grid[1, 2, :2] = np.nan
    [trace] = li.plot.heatmap(grid).data
    assert (trace.x, trace.y) == (tuple("0123"), tuple("012"))
    assert trace.z[2, 1] == pytest.approx(grid.to_numpy()[1, 2, 2:].mean())
    assert (trace.customdata[2, 1], trace.customdata[0, 0]) == (4, 6)
    assert li.plot.heatmap(grid.sel(pos=0)).data[0].z.shape == (1, 4)
    assert li.plot.heatmap(grid.mean("query")).data[0].z.shape == (3, 4)


def test_labels_stay_text(grid):
    figure = li.plot.heatmap(grid.assign_coords(pos=["007", "<b>x</b>", "São Tomé"]), title="a<br>")
    assert figure.data[0].y == ("007", "&lt;b&gt;x&lt;/b&gt;", "São Tomé")
    assert (figure.layout.title.text, figure.layout.yaxis.type) == ("a&lt;br&gt;", "category")


def test_too_many_axes_are_refused(grid):
    with pytest.raises(ValueError, match=r"grid\.sel"):
        li.plot.heatmap(grid.expand_dims("seed"))


def test_bars_show_the_reports_rates_and_counts(shipped):
    model = shipped("lmc")
    report = li.propagation(model, li.edit_row(model, *li.sample_edits(model.kg, 10)))
    [bars] = li.plot.propagation({"lmc": report}).data
    assert (bars.x[1], bars.y[1]) == ("strong", report.strong.value)
    assert bars.hovertext[1] == f"LMC: {report.strong}"
    [bins] = li.plot.leakage(report).data
    assert bins.y == pytest.approx(report.leakage()["rate"].tolist(), nan_ok=True)


def test_lines_have_the_intervals_of_rates_and_of_means(grid):
    line = li.plot.lines(grid).data[2]
    low, high = stats.ttest_1samp(grid[1, 2].to_numpy(), 0).confidence_interval()
    assert (
        line.y[1] - line.error_y.arrayminus[1],
        line.y[1] + line.error_y.array[1],
    ) == pytest.approx((low, high))
    hits = (grid > 0).sel(pos=2).astype(float)
    [line] = li.plot.lines(hits).data
    assert line.y + line.error_y.array == pytest.approx(li.rates(hits)["high"].to_numpy())


def test_a_run_that_never_crossed_is_drawn_where_it_ended():
    rows = [
        ("dense", "step", np.inf),
        ("dense", "steps run", 900),
        ("lmc", "step", 50),
        ("lmc", "steps run", 50),
    ]
    table = pd.DataFrame(rows, columns=["run", "measure", "value"]).assign(hits=None, total=None)
    figure = li.plot.onsets(table)
    never, mark, crossed, _ = figure.data
    assert [(note.x, note.text) for note in figure.layout.annotations] == [(0, "0 of 1<br>crossed")]
    assert (never.y[0], never.marker.pattern.shape, mark.marker.symbol[0]) == (
        900,
        "/",
        "triangle-up",
    )
    assert (crossed.y[0], crossed.marker.pattern.shape) == (50, "")


def test_the_routing_map_counts_every_fact(lmc):
    [trace], reads = li.plot.routing(lmc).data, li.routing(lmc).query("step == 0")
    relation = trace.x[3]
    experts = reads.loc[reads["query"].str.endswith(f" {relation}"), "expert"]
    assert trace.z[:, 3] == pytest.approx(np.bincount(experts, minlength=5) / len(experts))


def test_a_path_ends_in_the_answer_and_names_the_experts(shipped):
    model = shipped("lmc")
    query = model.kg.split("ood")[0]
    [trace] = li.plot.path(model, query).data
    assert trace.text[-1][-1] == li.run(model, query).names[0]
    assert trace.text[5][-1].endswith(f"expert {li.routing(model, query)['expert'][1]}")


def test_no_two_of_many_lines_look_alike():
    rows = [(f"m{n}", step, 0.5, 1, 2) for n in range(8) for step in (0, 1)]
    table = pd.DataFrame(rows, columns=["measure", "step", "value", "hits", "total"])
    lines = li.plot.trend(table, "step").data[::2]
    assert len({(line.line.color, line.line.dash) for line in lines}) == 8


@pytest.mark.thorough
def test_a_figure_survives_a_headless_run_and_an_export():
    code = "import lmc_interp as li\nli.plot.routing(li.load('lmc'))"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    NotebookClient(notebook, kernel_name="python3").execute()
    page, _ = HTMLExporter().from_notebook_node(notebook)
    assert page.count("Plotly.newPlot(") == 1
    assert "application/vnd.plotly.v1+json" in notebook.cells[0].outputs[-1].data


def test_the_graph_around_an_edit_shows_the_models_answers(shipped):
    model = shipped("lmc")
    [edit] = li.edit_row(model, *li.sample_edits(model.kg, 1))
    nodes = [
        a for a in li.plot.edit_graph(model, edit).layout.annotations if "→" in (a.hovertext or "")
    ]
    before, after = nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]
    queries = [node.hovertext.split(" →")[0] for node in after]
    assert [node.text for node in before] == li.run(model, queries).names
    assert [node.text for node in after] == li.run(model, queries, edit).names


def test_displays_keep_names_as_text():
    triples = [("<b>x</b>", "r", "<i>y</i>"), ("<i>y</i>", "r", "<b>x</b>")]
    model = lively(tiny_config("lmc"), li.KnowledgeGraph.from_triples(triples))
    edits = li.edit_row(model, model.kg.facts[:1], to="<b>x</b>", strength=1.0)
    assert "&lt;b&gt;x" in edits._repr_html_()
    figures = (
        li.plot.path(model, "<b>x</b> r"),
        li.plot.routing(model, "head"),
        li.plot.edit_graph(model, edits[0]),
    )
    for shown in (*(str(f.to_dict()) for f in figures), edits._repr_html_()):
        assert "<b>x" not in shown
        assert "<i>y" not in shown
    assert "single-valued facts" in model.kg._repr_html_()


def test_every_listed_site_can_be_recorded(model):
    assert ("router" in model.sites.index) == bool(model.config.n_experts)
    for components, row in model.sites.iterrows():
        name = components.split(", ")[0]
        recording = li.run(model, "e0 r1", record=name)[name]
        assert recording.ndim == 2 + bool(row["layers"]) + len(row["axes"].split(", "))


def test_positions_show_the_token_that_all_queries_have():
    model, over = tiny_language_model(), {"layer": ALL, "pos": ALL}
    grid = li.sweep(
        model, ["w5 w9 w5", "w5 w8 w5"], li.ablate("mlp"), over=over, metric=li.prediction()
    )
    assert li.plot.heatmap(grid).data[0].y == ("w5 (0)", "1", "w5 (2)")
    assert li.plot.heatmap(grid.isel(query=1)).data[0].y == ("w5 (0)", "w8 (1)", "w5 (2)")


def test_a_trace_shows_each_sites_mean_gain_over_the_corrupted_run():
    facts = [li.Fact("w9 w10 w11", "{} w6 w7", "w20"), li.Fact("w13", "{} w14", "w22")]
    grid = li.causal_trace(tiny_language_model(), facts, ["resid", "mlp"])
    _, mlp = li.plot.trace(grid).data
    gains = (grid - grid["corrupted"]).sel(site="mlp", layer=1).to_numpy()
    assert mlp.y[1:3] == ("middle subject tokens", "last subject token")
    assert mlp.z[1:3, 1] == pytest.approx([gains[1, 0], gains[2].mean()])
    assert mlp.customdata[1:3, 1].tolist() == [1, 2]
    assert len(li.plot.trace(grid.sel(site="mlp").isel(query=0)).data) == 1
    with pytest.raises(ValueError, match="causal_trace"):
        li.plot.trace(grid.drop_vars("corrupted"))
