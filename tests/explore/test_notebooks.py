import json

import pytest

from tests.support.lab import NOTEBOOKS
from tests.support.models import first_blocks
from workbench.models.texts import USUAL_MODEL

# They tune, wait out a hang, or run a real model. The first also runs in test_in_browser.py, short of its whole sweep.
SLOW = ("00-start", "03-precision", "04-cpu", "05-your-kernel", "06-model", "08-token", "10-why-slow", "11-your-op")
EVERY = sorted(NOTEBOOKS.glob("*.ipynb"))

# A last cell: presses Run on each explorer that the notebook showed, and looks at what came of it.
PRESS_RUN = """
from workbench.explore import explorer, tile_explorer
explorers = [shown for shown in Out.values() if isinstance(shown, explorer.Explorer)]
assert explorers or [shown.figure["data"][0]["x"] for shown in Out.values()]
whole = tile_explorer.candidates_of
# Each of a CPU's configurations takes seconds to compile.
tile_explorer.candidates_of = lambda *args: whole(*args)[:: 1 if args[1].arch else 12]
for explorer in explorers:
    if hasattr(explorer, "save_button"):
        assert "Plan:" in explorer.table.value
        explorer.run_now(explorer.save_button)
    elif not explorer.state.answer:
        explorer.run_now()
    assert explorer.bar.status.value.startswith("Done"), explorer.bar.error.value
    assert len(explorer.chart.figure["data"][0]["x"]) > 0
    if hasattr(explorer, "verdict"):
        assert all(side.trial.ok for side in explorer.state.answer) and "background" in explorer.diff.value
    elif explorer.state.asked.get("source", "").startswith("sm_"):
        assert {(trial.status, trial.method) for trial in explorer.results} == {("ok", "interpret")}
    elif hasattr(explorer, "trials"):
        assert explorer.results.best.speedup
        best = explorer.results.best.problem
        assert explorer.results.recorded == (best.on_gpu and not wb.Problem(1, 1, 1).on_gpu)
    elif hasattr(explorer, "methods"):
        assert explorer.frame().loss.is_monotonic_decreasing
    elif hasattr(explorer, "save_button"):
        assert wb.layers(wb.load(explorer.folder.value)).weight.equals(wb.layers(model).weight)
    else:
        assert explorer.frame().kernel_error.between(0, 1).all()
if "steps" in globals():
    assert all(results.best.resources for results in steps.values())
    statuses = {trial.config.MISTAKE: trial.status for trial in faults}
    assert statuses == {0: "ok", 1: "wrong", 2: "crashed", 3: "timed_out"}
"""


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem in SLOW)) for path in EVERY],
)
def test_it_runs_without_errors_or_warnings(path, tmp_path, monkeypatch):
    monkeypatch.delenv("WORKBENCH_IDLE_SECONDS", raising=False)  # as for a user; the workers end with the notebook
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, 4)
    if path.stem in ("06-model", "08-token"):
        notebook.cells[1].source = notebook.cells[1].source.replace(USUAL_MODEL, first_blocks(tmp_path / "model"))
    notebook.cells.append(nbformat.v4.new_code_cell(PRESS_RUN))
    nbclient.NotebookClient(notebook, store_widget_state=False, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    complaints = [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert not [each for each in complaints if not each.get("text", "").startswith("Left ")]  # wb.convert's report


@pytest.mark.parametrize("path", EVERY, ids=lambda path: path.stem)
def test_it_is_saved_small_and_with_pictures_that_say_what_they_are(path):
    assert path.stat().st_size < 1e6
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    pictures = [
        each["data"] for cell in cells for each in cell.get("outputs", []) if "image/png" in each.get("data", {})
    ]
    assert {"".join(each["text/plain"]).partition(":")[0] for each in pictures} == {"A stored picture"}


def test_the_model_s_notebook_is_trusted_once_its_first_cell_has_run():
    nbformat, sign = pytest.importorskip("nbformat"), pytest.importorskip("nbformat.sign")
    notebook = nbformat.read(NOTEBOOKS / "06-model.ipynb", 4)
    notebook.cells[1].metadata.trusted = True
    assert sign.NotebookNotary(secret=b"none", db_file=":memory:").check_cells(notebook)
