import json

import pytest

from tests.support.lab import NOTEBOOKS
from tests.support.models import first_blocks
from workbench.models.texts import USUAL_MODEL

PATHS = pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)

# A last cell: presses Run on each explorer that the notebook showed, and looks at what came of it.
PRESS_RUN = """
explorers = [shown for shown in Out.values() if hasattr(shown, "job")]
assert explorers
from workbench.explore import tile_explorer
whole = tile_explorer.candidates_of
# Each of a CPU's configurations takes seconds to compile.
tile_explorer.candidates_of = lambda *args: whole(*args)[:: 1 if args[1].arch else 5]
for explorer in explorers:
    if hasattr(explorer, "save_button"):
        assert "Plan:" in explorer.table.value
        explorer.save_button.click()
    else:
        explorer.job.run_button.click()
    explorer.job.wait()
    assert not explorer.job.error.value, explorer.job.error.value
    assert explorer.job.status.value.startswith("Done")
    if getattr(explorer, "shown_source", "").startswith("sm_"):
        assert {(trial.status, trial.method) for trial in explorer.trials} == {("ok", "interpret")}
    elif hasattr(explorer, "trials"):
        assert explorer.results.best.speedup
        best = explorer.results.best.problem
        assert explorer.results.recorded == (best.on_gpu and not wb.Problem(1, 1, 1).on_gpu)
    elif hasattr(explorer, "save_button"):
        assert wb.layers(wb.load(explorer.folder.value)).weight.equals(wb.layers(model).weight)
    else:
        assert explorer.frame().kernel_error.between(0, 1).all()
        assert len(explorer.figure.data[0].x) > 1
if "steps" in globals():
    assert all(results.best.resources for results in steps.values())
    statuses = {trial.config.MISTAKE: trial.status for trial in faults}
    assert statuses == {0: "ok", 1: "wrong", 2: "crashed", 3: "timed_out"}
"""


@PATHS
def test_it_runs_without_errors_or_warnings(path, tmp_path, monkeypatch):
    monkeypatch.delenv("WORKBENCH_IDLE_SECONDS")  # as for a user; the workers end with the notebook
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(path, 4)
    if path.stem == "06-model":
        notebook.cells[1].source = notebook.cells[1].source.replace(USUAL_MODEL, first_blocks(tmp_path / "model"))
    notebook.cells.append(nbformat.v4.new_code_cell(PRESS_RUN))
    nbclient.NotebookClient(notebook, store_widget_state=False, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    complaints = [output for output in outputs if output.output_type == "error" or output.get("name") == "stderr"]
    assert not [each for each in complaints if not each.get("text", "").startswith("Left ")]  # wb.convert's report


@PATHS
def test_it_is_saved_small_and_with_a_picture(path):
    assert path.stat().st_size < 1e6
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    assert any("image/png" in output.get("data", {}) for cell in cells for output in cell.get("outputs", []))
