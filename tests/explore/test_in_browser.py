"""The tile explorer, as a user meets it: in JupyterLab, in Chromium."""

import os

import pytest

from tests.support import lab

expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect

ANOTHER_CELL = """async () => {
    const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
    const code = "assert any(each.job.running for each in Out.values() if hasattr(each, 'job'))";
    return (await kernel.requestExecute({code}).done).content.status;
}"""


@pytest.mark.skipif(not lab.CHROMIUM and not os.environ.get("CI"), reason="needs chromium on the PATH")
def test_the_start_page(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    expect.set_options(timeout=120_000)
    with lab.opened("00-start.ipynb", tmp_path) as page:
        details, title = page.locator(".wb-details"), page.locator(".gtitle")
        run, cancel = (page.locator(".jupyter-button", has_text=name) for name in ("Run", "Cancel"))
        labels = page.locator(".heatmap-label text")

        def click_on(label):
            box = label.bounding_box()
            page.mouse.move(box["x"] + 1, box["y"] + 5)
            page.mouse.click(box["x"] + 3, box["y"] + 6, delay=150)

        expect(page.get_by_text("no GPU;")).to_be_visible()
        run.click()
        expect(title).to_contain_text("fp32 by int4/g128/asym, measured here")
        expect(page.locator(".xtitle")).to_have_text("tile_n")
        expect(details).to_contain_text('kernel="cpu_generated"')
        assert page.evaluate(ANOTHER_CELL) == "ok"
        cancel.click()
        expect(run).to_be_enabled()

        page.get_by_label("Source", exact=True).select_option(label="recorded H100 trials")
        expect(title).to_contain_text("recorded on NVIDIA H100")
        expect(details).to_contain_text("Best")
        click_on(labels.first)
        expect(details).to_contain_text("block_n=")
        expect(details).to_contain_text("wb.linear(x, weight, kernel=")

        page.get_by_label("Down", exact=True).select_option(label="stages")
        expect(page.locator(".ytitle")).to_have_text("stages")
        page.get_by_role("button", name="Export CSV").click()
        expect(page.get_by_text("Saved trials-1.csv")).to_be_visible()
        assert (tmp_path / "trials-1.csv").read_text(encoding="utf-8").startswith("problem,kernel,status")

        page.get_by_label("Source", exact=True).select_option(label="compile for sm_86")
        page.get_by_label("Kernel", exact=True).select_option(label="triton_portable")
        page.get_by_label("Format", exact=True).select_option(label="bf16")
        size = page.get_by_label("M", exact=True)
        size.fill("0")
        size.press("Tab")
        run.click()
        expect(page.get_by_role("alert").filter(has_text="m is 0")).to_be_visible()

        size.fill("777")
        size.press("Tab")
        run.click()
        expect(title).to_contain_text("777×4096×4096 bf16, compiled for sm_86")
        page.get_by_label("Colour", exact=True).select_option(
            label="shared memory, KiB"
        )  # the page answers while it works
        expect(page.locator(".cbtitle")).to_contain_text("shared memory")
        if cancel.is_enabled():
            cancel.click()
        expect(run).to_be_enabled()

        page.evaluate("jupyterapp.commands.execute('docmanager:save')")
        page.reload()
        expect(title).to_contain_text("compiled for sm_86")
        assert labels.count()
