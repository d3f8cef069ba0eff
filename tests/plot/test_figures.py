import numpy as np
import pytest

import lmc_interp as li
from lmc_interp import ALL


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
    strong = li.plot.propagation({"lmc": report}).data[1]
    assert (strong.y, strong.hovertext) == ((report.strong.value,), (f"strong: {report.strong}",))
