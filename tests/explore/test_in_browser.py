"""The explorers, as a user meets them: in JupyterLab, in Chromium."""

import os
import re

import pytest

from tests.support import lab
from tests.support.pictures import await_charts, button, choose, click_on, enter

expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect
nbformat = pytest.importorskip("nbformat")

pytestmark = pytest.mark.skipif(not lab.CHROMIUM and not os.environ.get("CI"), reason="needs chromium on the PATH")

SET_UP = """
import ipywidgets, workbench as wb
from tests.support.models import Letters, by_bits
from tests.support.checkpoints import small_model
from workbench.explore import model_explorer
from workbench.models import study
study.times_us, model_explorer.USUAL = by_bits, ["e4m3/row", "int8/row"]
model = small_model(num_hidden_layers=2, initializer_range=0.1)
"""
CELLS = [
    SET_UP,
    'wb.explore.precision("outlier_channels", "gaussian", ["bf16", "e4m3/row", "mxfp4"])',
    "wb.explore.tiles(wb.Problem(256, 4096, 4096))",
    'wb.explore.model(model, "a few words " * 9, tokenizer=Letters(), windows=2, length=32, run=True)',
]
GPTQ = """
import torch
layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(500)))
wb.convert(layers, "int4/g128", method="gptq", calibration=torch.randn(8, 256))
"""
WITHIN_A_CELL = 'wb.explore.tiles(wb.Problem(64, 4096, 4096, "fp32", "int3/g128")).run_now()'
OPEN_WIDGETS = "len(ipywidgets.widgets.widget._instances)"


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(lab.NOTEBOOKS.parent), prepend=os.pathsep)
    expect.set_options(timeout=120_000)


@pytest.mark.slow
def test_every_chart_is_drawn_and_live_after_run_all_a_rerun_an_opened_panel_and_a_reload(tmp_path):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS)], metadata=kernel)
    nbformat.write(notebook, tmp_path / "all.ipynb")
    with lab.opened("all.ipynb", tmp_path, height=5200) as page:
        precision, tiles, model = (page.locator(".jp-Cell").nth(place) for place in (1, 2, 3))
        bits = model.locator(".js-plotly-plot").first.locator(".textpoint text")
        lab.run_all(page)
        await_charts(page, 5)

        assert not lab.in_kernel(page, f"before = {OPEN_WIDGETS}")
        choose(tiles, "Down", "stages")
        expect(tiles.locator(".ytitle")).to_have_text("stages")
        lab.run_cell(page, 2)
        expect(tiles.locator(".ytitle")).to_have_text("block_m")
        await_charts(page, 5)
        assert not lab.in_kernel(page, f"assert {OPEN_WIDGETS} == before, 'the replaced explorer is still open'")

        button(model, "Open in the precision explorer").click()
        await_charts(page, 7)
        expect(model.locator(".gtitle", has_text="q_proj of LlamaForCausalLM")).to_be_visible()

        lab.save_and_reload(page)
        await_charts(page, 7)
        for end, count in (("Home", 0), ("End", 8)):
            model.get_by_role("slider").press(end)
            expect(bits.filter(has_text="4")).to_have_count(count)
        enter(precision, "M", "3")
        expect(precision.get_by_text("Press Run")).to_be_visible()
        button(precision, "Run").click()
        expect(precision.locator(".gtitle").first).to_contain_text("3×512×1024")
        choose(tiles, "Colour", "registers")
        expect(tiles.locator(".cbtitle")).to_have_text("registers")

        page.set_viewport_size({"width": 1000, "height": 5200})
        lab.command(page, "apputils:change-theme", theme="JupyterLab Dark")
        expect(tiles.locator(".main-svg").first).to_have_css("background-color", "rgb(33, 33, 33)")
        await_charts(page, 7)


def test_the_start_page(tmp_path):
    with lab.opened("00-start.ipynb", tmp_path, height=1800) as page:
        details, title, labels = (page.locator(each) for each in (".wb-details", ".gtitle", ".heatmap-label text"))
        run = button(page, "Run")
        lab.stall_while_widgets_load(page)
        lab.run_all(page)
        expect(page.get_by_text("no GPU;")).to_be_visible()
        run.click()
        expect(title).to_contain_text("fp32 by int4/g128/asym, measured here")
        expect(page.locator(".xtitle")).to_have_text("tile_n")
        assert not lab.in_kernel(page, details.locator("code").inner_text())
        lab.command(page, "notebook:interrupt-kernel")
        expect(page.get_by_text("Cancelled, since the kernel was interrupted")).to_be_visible()

        run.click()
        expect(page.get_by_text(re.compile("^Running"))).to_be_visible()
        lab.run_cell(page, 2)
        expect(page.get_by_text("Press Run", exact=True)).to_be_visible()
        run.click()
        await_charts(page, 1)
        button(page, "Cancel").click()
        expect(page.get_by_text("Cancelled: ")).to_be_visible()

        choose(page, "Source", "recorded H100 trials")
        enter(page, "Find", "256x4096x4096 bf16")
        expect(title).to_contain_text("256×4096×4096 bf16, recorded on NVIDIA H100")
        expect(page.get_by_text("Cancelled")).to_have_count(0)
        click_on(page, labels.first)
        expect(details).to_contain_text("block_n=")
        button(page, "Export CSV").click()
        expect(page.get_by_text("Saved trials-1.csv")).to_be_visible()
        assert (tmp_path / "trials-1.csv").read_text(encoding="utf-8").startswith("problem,kernel,status")

        choose(page, "Source", "compile for sm_86")
        enter(page, "M", "0")
        run.click()
        expect(page.get_by_role("alert").filter(has_text="M is 0")).to_be_visible()
        expect(page.get_by_text("Saved trials-1.csv")).to_have_count(0)

        lab.run_instead(page, 2, WITHIN_A_CELL)
        expect(page.get_by_text(re.compile("^Running"))).to_be_visible()
        page.locator(".jupyter-button:not(.lm-Widget)", has_text="Cancel").click()
        expect(page.get_by_text("Cancelled, since the kernel was interrupted")).to_be_visible()

        lab.run_instead(page, 2, GPTQ)
        expect(page.get_by_text(re.compile(r"[1-9]\d*/500\s+\[.*<\d"))).to_be_visible()
        button(page, "Cancel").click()
        expect(page.locator(".jp-OutputArea").get_by_text("KeyboardInterrupt").first).to_be_visible()
        expect(button(page, "Cancel")).to_have_count(0)
        assert not lab.in_kernel(page, "assert {type(layer) for layer in layers} == {torch.nn.Linear}")
