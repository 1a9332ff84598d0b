"""What docs/architecture.md promises a contributor, tried on a copy of the source."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import cells

ROOT = Path(__file__).parents[1]
ELEMENT = """
import torch

from ..element import Element


class _Squares(Element):
    def encode(self, scaled, zeros=None):
        roots = (scaled.nan_to_num(0).abs() - 0.25).relu().sqrt()
        return (roots.round().clamp(max=7) + 8 * scaled.signbit()).to(torch.uint8)

    def decode(self, codes):
        return (codes & 7).float().square() * (1 - (codes & 8) / 4)


SQUARES = _Squares("squares", torch.uint8, 4, 49)
"""
USE = """
import torch
import workbench as wb
from workbench.selection.catalog import catalog

problem = wb.Problem(32, 32, 32, device="cpu")
assert "mine" in catalog() and wb.resources(problem, "mine").registers
assert {(trial.status, trial.method) for trial in wb.sweep(problem, "mine", wb.Space(BM=16))} == {("ok", "interpret")}

from workbench.ops.softmax import gained_softmax

explorer = wb.explore.tiles(gained_softmax.problem(rows=512, cols=1024, device="cpu"))
assert {"Rows", "Cols", "Log"} <= {control.description for control in explorer.shape.values()}
explorer.shape["log"].value = True
assert explorer.run_now(), explorer.bar.error.value
assert "by_slabs" in catalog() and explorer.results.best.kernel == "by_slabs" and explorer.chart.figure["data"]
gained_softmax(torch.randn(512, 1024), log=True)
assert wb.last_choice().kernel == "by_slabs"

assert "squares/g128" in wb.explore.precision().state.asked["formats"]
(error,) = wb.precision("gaussian", "gaussian", "squares/g128").frame().format_error
assert 0.05 < error < 0.3

import pytest
raise SystemExit(pytest.main(["-q", "tests/formats/test_elements.py", "-k", "squares"]))
"""


@pytest.fixture
def copy(tmp_path):
    folder = tmp_path / "copy"
    for name in ("workbench", "kernels", "tests"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)
    return folder


def run(folder, *command):
    environment = os.environ | {"PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_a_cells_kernel_an_element_and_an_op_each_need_only_their_own_files(copy):
    pytest.importorskip("ipywidgets")
    cell = cells.IMPORTS + cells.TRITON.replace("return [wb.Launch", "return wb.Launch").replace("config)]", "config)")
    files = {"kernels/dense/mine.py": cell, "workbench/formats/elements/squares.py": ELEMENT}
    for name, text in (files | {"workbench/ops/softmax.py": cells.IMPORTS + cells.OP}).items():
        (copy / name).write_text(text)
    ran = run(copy, sys.executable, "-c", USE)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_the_import_linter_sees_the_kernels(copy):
    pytest.importorskip("importlinter")
    (copy / "kernels/dense/upward.py").write_text("import workbench.tuning\n")
    ran = run(copy, sys.executable, "-c", "from importlinter import cli; cli.lint_imports_command()", "--no-cache")
    assert ran.returncode == 1
    assert "kernels.dense.upward -> workbench.tuning" in ran.stdout
