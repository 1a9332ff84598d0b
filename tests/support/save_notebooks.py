"""Runs the notebooks, and saves each with a screenshot in place of every widget.

A saved widget shows only as text, and its state would add megabytes.
Run as: ./wb python -m tests.support.save_notebooks [NAME.ipynb]...
"""

import os
import sys
import tempfile
from base64 import b64encode
from pathlib import Path

import nbformat

from . import lab
from .pictures import button

WIDGET = "application/vnd.jupyter.widget-view+json"
STORED = "A stored picture: its controls do nothing. Run this cell for the live one, on your machine."
BANNER = f"""
.jp-OutputArea-output:has(.js-plotly-plot)::before {{
    content: "{STORED}"; display: block; padding: 6px 10px; margin-bottom: 6px; font-weight: bold; background: #fff3cd
}}"""
# One rich output that was not made here leaves a whole notebook untrusted, and its widgets as text after a reload.
# This one's first cell is often run alone.
AS_TEXT = "06-model.ipynb"


def _stored(output, shown, as_text):
    assert output.output_type != "error", output
    if WIDGET in output.get("data", {}) and as_text:
        return nbformat.v4.new_output("stream", name="stdout", text="Run this cell for the chart, and its controls.")
    if WIDGET in output.get("data", {}):
        output.data = {"image/png": b64encode(shown.screenshot()).decode(), "text/plain": STORED}
    elif "<svg" in output.get("data", {}).get("text/html", ""):  # which an untrusted notebook does not show
        text = f"A stored picture: {output.data['text/plain']}"
        output.data = {"image/png": b64encode(shown.screenshot()).decode(), "text/plain": text}
    elif as_text and "data" in output:
        return nbformat.v4.new_output("stream", name="stdout", text=output.data["text/plain"])
    return output


def save(path, folder):
    with lab.opened(path.name, folder, height=12000, width=1180) as page:
        page.evaluate("jupyterapp.shell.collapseLeft()")
        lab.run_all(page)
        page.add_style_tag(content=".Toastify, .modebar { display: none }")
        page.wait_for_timeout(3000)
        cells = page.locator(".jp-Cell")
        for waiting in cells.filter(has=page.get_by_text("Press Run", exact=True)).all()[::-1]:
            button(waiting, "Run").click()
            page.wait_for_timeout(2000)
            assert not lab.in_kernel(page, "wb.explore.job.Job._latest.wait()")
            page.wait_for_timeout(2000)
        if path.name.startswith("01"):
            page.locator(".wb-explorer").screenshot(path=lab.NOTEBOOKS.parent / "docs" / "tile-explorer.png")
        page.add_style_tag(content=BANNER)
        notebook = nbformat.reads(page.evaluate("jupyterapp.shell.currentWidget.content.model.toString()"), 4)
        for index, cell in enumerate(notebook.cells):
            cell.metadata = {}
            if cell.cell_type == "code":
                shown = cells.nth(index).locator(".jp-OutputArea-output").all()
                kept = [
                    (each, place) for each, place in zip(cell.outputs, shown, strict=True) if place.inner_text().strip()
                ]
                cell.outputs = [_stored(each, place, path.name == AS_TEXT and index > 1) for each, place in kept]
    notebook.metadata = nbformat.read(path, 4).metadata
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in [lab.NOTEBOOKS / name for name in sys.argv[1:]] or sorted(lab.NOTEBOOKS.glob("*.ipynb")):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["WORKBENCH_HOME"] = folder
            save(path, Path(folder))
