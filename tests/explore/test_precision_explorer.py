"""The precision and accumulation explorers, driven from Python."""

import itertools
import threading

import numpy as np
import pandas as pd
import pytest
import torch

import workbench as wb

pytest.importorskip("anywidget", reason="needs the lab extra")

import plotly.express as px

from tests.support.explorers import error, figure, press, title
from workbench.analysis import Precision
from workbench.explore import error_views, trade_off
from workbench.explore.charts import INK

FORMATS = ["bf16", "e4m3/row", "int8/row", "mxfp4"]


def small(x="gaussian", weight="gaussian", formats=FORMATS):
    return wb.explore.precision(x, weight, formats, m=8, n=16, k=64, device="cpu")


def test_the_picture_shows_the_table_and_labels_what_is_emulated():
    explorer = press(small())
    assert not error(explorer)
    table = explorer.frame().set_index("format")
    native, emulated, front = figure(explorer.chart).data
    assert emulated.customdata == ("mxfp4",)
    assert (emulated.x[0], emulated.y[0]) == (table.time_us["mxfp4"], 100 * table.total_error["mxfp4"])
    assert set(native.customdata) == set(FORMATS[:3])
    assert set(front.customdata) == set(table.index[table.pareto]) >= {"bf16"}
    assert {note.text for note in figure(explorer.chart).layout.annotations} == {*FORMATS[:3], "mxfp4 (emulated)"}
    assert "CPU time" in figure(explorer.chart).layout.xaxis.title.text
    assert "SQNR" in explorer.table.value


def test_the_views_follow_the_chosen_format():
    explorer = press(small())
    assert all(len(trace.x) > 1 for trace in figure(explorer.errors).data)
    explorer.first.value = "mxfp4"
    by_row, by_group = figure(explorer.errors).data[2], figure(explorer.errors).data[10]
    assert by_row.name == "mxfp4"
    assert list(by_row.y) == pytest.approx(list(100 * explorer.results.by_row("mxfp4").format_error))
    assert not by_group.x


def test_files_and_pairs_can_be_typed_and_errors_show(tmp_path):
    explorer = small(x=torch.ones(3, 40))
    explorer.kinds["weight"].value, explorer.paths["weight"].value = "a file", str(tmp_path / "w.npy")
    explorer.formats.value = "bf16 * int8/row, e5m2"
    assert "there is no file" in error(press(explorer))
    np.save(tmp_path / "w.npy", np.ones((5, 40)))
    assert not error(press(explorer))
    assert title(explorer).startswith("3×5×40")
    assert explorer.frame().format.tolist() == ["bf16 × int8/row", "e5m2/tensor"]
    explorer.formats.value = "<b>"
    assert "Formats, entry 1, is &#x27;&lt;b&gt;" in error(press(explorer))


def test_an_overflow_is_left_out_of_the_picture():
    explorer = press(small(torch.full((2, 64), 1e6), formats=["fp16", "fp32"]))
    assert not error(explorer)
    assert figure(explorer.chart).data[0].customdata == ("fp32",)


def test_run_returns_at_once_and_cancel_keeps_what_is_done(monkeypatch):
    explorer, started, cancelled, add = small(), threading.Event(), threading.Event(), Precision.add
    monkeypatch.setattr(Precision, "add", lambda *args: started.set() or (cancelled.wait(30) and add(*args)))
    explorer.bar.run_button.click()
    assert started.wait(30)
    assert explorer.bar.run_button.disabled
    explorer.bar.cancel_button.click()
    cancelled.set()
    explorer.wait()
    assert explorer.bar.status.value == "Cancelled: 1 of 4"
    assert explorer.frame().format.tolist() == ["bf16"]


def test_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert pd.read_csv(press(small()).export()).format.tolist() == FORMATS


def test_labels_of_one_spot_do_not_cover_each_other():
    offsets = trade_off.label_offsets([(400, 100)] * 6, ["e4m3/row"] * 6)
    for (ax, ay), (bx, by) in itertools.combinations(offsets, 2):
        assert abs(ax - bx) >= 8 * trade_off.LETTER or abs(ay - by) >= trade_off.LINE


def test_a_long_curve_keeps_its_worst_point():
    weight = torch.ones(5000, 2)
    weight[4321, 0] = 70
    study = wb.precision(torch.ones(1, 2), weight, ["int4/row"], timed=False)
    curve = error_views.format_curves(study, "int4/row")[2]
    assert len(curve["x"]) == error_views.MOST_POINTS
    assert curve["x"][np.argmax(curve["y"])] == 4321


def test_a_simulation_says_that_it_is_one():
    explorer = wb.explore.accumulation(k=1024, device="cpu")
    assert "simulated" in title(explorer)
    curves = {trace.name: trace for trace in figure(explorer.chart).data}
    assert curves["fast"].x == (256, 1024)
    assert curves["fast"].y[1] > curves["fast, split-K 4"].y[0] > curves["accurate"].y[1]
    explorer.k.value = 8
    assert "K up to is 8; it must be 256 or more" in error(press(explorer))


def test_fast_sums_on_a_cpu_are_labelled_as_simulated():
    explorer = small(formats=["e4m3/row", "int8/row"])
    explorer.accumulate.value = "fast"
    assert "fast sums simulated" in title(press(explorer))
    assert {note.text for note in figure(explorer.chart).layout.annotations} == {"e4m3/row (simulated)", "int8/row"}


def test_any_plotly_figure_can_be_a_chart():
    chart = wb.explore.chart(px.bar(x=["a", "b"], y=[1, 2]))
    assert (figure(chart).data[0].x, figure(chart).layout.template.layout.font.color) == (("a", "b"), INK)
    with pytest.raises(TypeError, match="figure is a list"):
        wb.explore.chart([1, 2])


def test_a_closed_chart_leaves_no_widget_open():
    from ipywidgets.widgets.widget import _instances
    from plotly.graph_objects import Figure

    wb.explore.chart(Figure()).close()  # the first also loads plotly.js, which all share
    before = set(_instances)
    wb.explore.chart(Figure()).close()
    assert not set(_instances) - before
