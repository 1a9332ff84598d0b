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

from .lab import NOTEBOOKS, opened

WIDGET = "application/vnd.jupyter.widget-view+json"


def save(path, folder):
    with opened(path.name, folder, height=12000) as page:
        page.wait_for_function(
            "[...jupyterapp.shell.currentWidget.content.model.cells].every(c => c.type != 'code' || c.executionCount)",
            timeout=900_000,
        )
        page.add_style_tag(content=".Toastify { display: none }")
        page.wait_for_timeout(2000)
        for waiting in page.locator(".jp-Cell").all():
            if waiting.locator(".gtitle", has_text="Press Run").count():
                waiting.locator(".jupyter-button", has_text="Run").click()
                waiting.get_by_text("Done: ").wait_for()
                page.wait_for_timeout(2000)
        notebook = nbformat.reads(page.evaluate("jupyterapp.shell.currentWidget.content.model.toString()"), 4)
        for index, cell in enumerate(notebook.cells):
            cell.metadata = {}
            for output in cell.get("outputs", []):
                assert output.output_type != "error", output
                if WIDGET in output.get("data", {}):
                    picture = page.locator(".jp-Cell").nth(index).locator(".jp-OutputArea-output").screenshot()
                    output.data = {"image/png": b64encode(picture).decode(), "text/plain": "Run this cell to use it."}
                    if path.name.startswith("01") and "tiles" in cell.source:
                        (NOTEBOOKS.parent / "docs" / "tile-explorer.png").write_bytes(picture)
    notebook.metadata = nbformat.read(path, 4).metadata
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in [NOTEBOOKS / name for name in sys.argv[1:]] or sorted(NOTEBOOKS.glob("*.ipynb")):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["WORKBENCH_HOME"] = folder
            save(path, Path(folder))
