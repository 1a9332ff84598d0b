"""The widgets' behaviour, driven from Python."""

from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
import torch

import workbench as wb
from tests.support.cells import TRITON, Notebook
from tests.support.trials import H100, made_up

pytest.importorskip("anywidget", reason="needs the lab extra")

from workbench.explore import details, throughput_explorer, tile_explorer

CPU_PROBLEM = wb.Problem(256, 4096, 4096, device="cpu")


def run(explorer):
    explorer.job.run_button.click()
    explorer.job.wait()


def test_without_a_gpu_recorded_trials_show_at_once_and_say_so():
    explorer = wb.explore.tiles(CPU_PROBLEM)
    assert "recorded on NVIDIA H100 80GB HBM3, not measured here" in explorer.figure.layout.title.text
    best = wb.recorded(CPU_PROBLEM).best
    explorer.pick(best.config.block_n, best.config.block_m)
    assert best.limit.partition(":")[0] in explorer.details.value
    assert f"{best.time_us:.1f} µs" in explorer.details.value


def test_any_two_knobs_and_any_colour_can_be_mapped():
    explorer = wb.explore.tiles(CPU_PROBLEM, "cuda_hopper")
    explorer.across.value, explorer.down.value = "stages", "cluster_k"
    for metric in explorer.metric.options:
        explorer.metric.value = metric
        assert any(value is not None for line in explorer.figure.data[0].z for value in line)
    assert explorer.figure.layout.yaxis.title.text == "cluster_k"
    explorer.kernel.value = "cuda_tiled"
    assert set(explorer.across.options) == {"block_m", "block_n", "block_k"}
    assert not explorer.job.error.value


def test_a_failed_cell_shows_its_reason_as_text():
    explorer = wb.explore.tiles(CPU_PROBLEM)
    failed = made_up(config={"block_m": 1, "block_n": 2}, status="crashed", reason="<b>boom", times_us=())
    explorer.trials = [failed]
    explorer.redraw()
    assert explorer.figure.data[1].text[0][0] == "✕"
    assert "&lt;b&gt;boom" in explorer.figure.data[1].hovertext[0][0]
    assert "crashed: &lt;b&gt;boom" in explorer.details.value


@pytest.mark.hopper
def test_the_line_of_code_reproduces_the_choice():
    best = wb.recorded(CPU_PROBLEM).best
    x, weight = (torch.randn(rows, 4096, device="cuda").bfloat16() for rows in (256, 4096))
    eval(details.code_for(best), {"wb": wb, "x": x, "weight": weight})
    assert (wb.last_choice().kernel, wb.last_choice().config) == (best.kernel, best.config)


def test_an_error_shows_in_the_widget_and_run_works_again():
    explorer = wb.explore.throughput(wb.Problem(2, 1024, 4096, "fp32", device="cpu"))
    explorer.m.value = 0
    run(explorer)
    assert "m is 0; it must be 1 or more" in explorer.job.error.value
    explorer.m.value = 2
    run(explorer)
    assert not explorer.job.error.value
    assert [trial.problem.m for trial in explorer.results] == [1, 2]
    assert "measured here" in explorer.figure.layout.title.text


def test_one_job_runs_at_a_time_and_cancel_leaves_no_process():
    before = set(psutil.Process().children())
    first, second = (wb.explore.tiles(wb.Problem(500, 700, 900, device="cpu")) for _ in range(2))
    first.job.run_button.click()
    first.job.run_button.click()
    second.job.run_button.click()
    assert "another explorer is running" in second.job.error.value
    first.job.cancel_button.click()
    first.job.wait()
    assert first.job.status.value.startswith("Cancelled")
    assert not first.job.error.value
    assert not first.job.run_button.disabled
    assert set(psutil.Process().children()) <= before


def test_export_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    explorer = wb.explore.tiles(CPU_PROBLEM)
    first, second = explorer.export(), explorer.export()
    assert first != second
    table = pd.read_csv(second)
    assert len(table) == len(explorer.results)
    assert {"kernel", "status", "time_us", "registers", "waves", "limit"} <= set(table)
    assert table.recorded.all()


def test_stored_text_stays_text_in_the_widget_and_its_export(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    explorer = wb.explore.tiles(CPU_PROBLEM)
    text, knobs = "=1+<b>x</b>", {"block_m": 1, "block_n": 1}
    explorer._take([made_up(machine=replace(H100, name=text), status="wrong", times_us=(), reason=text, config=knobs)])
    assert "<b>x" not in explorer.details.value + str(explorer.figure.to_dict())
    assert pd.read_csv(explorer.export()).loc[0, ["machine", "limit"]].tolist() == [f"'{text}"] * 2


def test_the_format_menu_sets_both_operands():
    explorer = wb.explore.throughput(wb.Problem(2, 1024, 4096, "fp32", device="cpu"))
    explorer.format.label = "e4m3/g128 × e4m3/128x128"
    measured = []
    explorer.prepare()(SimpleNamespace(compare=lambda problems, kernel: measured.extend(problems)))
    assert measured == [wb.Problem(m, 1024, 4096, "e4m3/g128", "e4m3/128x128", device="cpu") for m in (1, 2)]


def test_recordings_of_other_formats_and_ops_stay_apart(monkeypatch):
    kinds = [{}, {"accumulate": "fast"}, {"weight": "e4m3/tensor"}, {"op": "gated_linear"}]
    problems = [wb.Problem(m, 64, 64, "e4m3/row", device="cuda", **kind) for kind in kinds for m in (1, 2, 4)]
    problems += [wb.Problem(m, k=64, op="quantize", out="e4m3/row", device="cuda") for m in (1, 2, 4)]
    for module in (throughput_explorer, tile_explorer):
        monkeypatch.setattr(module, "shipped", lambda method: [made_up(problem=each) for each in problems])
    explorer = wb.explore.throughput(wb.Problem(4, 64, 64, "e4m3/row", "e4m3/tensor", device="cpu"))
    assert len({label for label, _ in explorer.recording.options}) == 4
    assert [trial.problem for trial in explorer.trials] == problems[6:9]
    assert "e4m3/row × e4m3/tensor, recorded" in explorer.figure.layout.title.text
    assert len(wb.explore.tiles(wb.Problem(5, 5, 5, device="cpu")).recording.options) == 12
    with pytest.raises(ValueError, match=r"problem\.op is 'quantize'"):
        wb.explore.tiles(problems[-1])


@pytest.mark.parametrize(
    ("options", "start"),
    [({"batch": 2}, "wb.linear("), ({"op": "gated_linear", "activation": "gelu"}, "wb.gated_linear(")],
)
def test_the_line_of_code_for_fp8_runs(options, start):
    problem = wb.Problem(8, 8, 8, "e4m3/row", accumulate="fast", device="cpu", **options)
    code = details.code_for(made_up(problem=problem, kernel="pytorch"))
    assert code.startswith(start)
    assert 'accumulate="fast"' in code
    operands = dict.fromkeys(("x", "weight", "gate", "up"), wb.quantize(torch.ones(8, 8), "e4m3/row"))
    assert eval(code, {"wb": wb, **operands}).unique().tolist() == pytest.approx([64 if problem.gated else 8])


def test_a_cells_kernel_is_mapped_and_its_trials_go_when_the_cell_runs_again():
    earlier, notebook = wb.explore.tiles(CPU_PROBLEM, "cuda_hopper"), Notebook().run(TRITON)
    assert (earlier.kernel.options[-1], earlier.kernel.value) == ("mine", "cuda_hopper")
    explorer = wb.explore.tiles(wb.Problem(40, 48, 80, device="cpu"), notebook["mine"])
    run(explorer)
    assert "compiled for sm_90, checked in the interpreter" in explorer.figure.layout.title.text
    assert explorer.down.value == "BM" != explorer.across.value
    assert "kernel=&quot;mine&quot;" in explorer.details.value
    notebook.run(TRITON.replace("1.0", "2.0"))
    assert (explorer.trials, explorer.figure.layout.title.text) == ([], "Press Run")
    assert "defined again" in explorer.job.status.value
    run(explorer)
    assert {trial.status for trial in explorer.trials} == {"wrong"}


@pytest.mark.parametrize(
    ("knobs", "axes"),
    [("BM BN BK", "BN BM"), ("BM BK", "BK BM"), ("BM GROUP_M", "BM GROUP_M"), ("A B", "A B"), ("SIDE", "SIDE SIDE")],
)
def test_the_axes_start_on_two_knobs_whatever_their_names(knobs, axes):
    explorer = wb.explore.tiles(wb.Problem(40, 48, 80, device="cpu"), "cuda_hopper")
    explorer._offer_knobs([made_up(config=dict.fromkeys(knobs.split(), 1))])
    assert [explorer.across.value, explorer.down.value] == axes.split()


def shown(explorer):
    return [each.description for each in explorer._shape_controls.children if each.layout.display != "none"]


def test_another_op_gets_its_own_controls_kernels_and_line_of_code():
    explorer = wb.explore.tiles(wb.Problem(77, 77, 64, op="attention", device="cpu"), "gluon_attention")
    assert shown(explorer) == ["Queries", "Keys", "Head size", "All heads", "Format", "Causal", "Group"]
    assert set(explorer.kernel.options) == {"all", "gluon_attention", "triton_attention"}
    assert {problem.op for _, problem in explorer.recording.options} == {"attention"}
    explorer.options["causal"].value, explorer.options["group"].value = True, 3
    run(explorer)
    assert "batch is 1; it must be a multiple of group, 3" in explorer.job.error.value
    explorer.batch.value = 3
    assert explorer._problem("cuda").label == "3 of 77×77×64 bf16 attention causal group 3"
    code = details.code_for(made_up(problem=explorer._problem("cuda"), kernel="mine"))
    assert code == 'wb.attention(q, k, v, kernel="mine", config={}, causal=True)'


def test_the_best_is_on_the_map_where_kernels_have_other_knobs():
    problem = wb.Problem(4096, 4096, 128, op="attention", batch=128, device="cpu")
    explorer, best = wb.explore.tiles(problem), wb.recorded(problem).best
    assert {explorer.across.value, explorer.down.value} <= set(best.config)
    assert "block_m" in set(explorer.down.options) - set(best.config)


def test_an_option_of_none_shows_as_chosen():
    explorer = wb.explore.tiles(wb.Problem(2, 2, op="gram", device="cpu"))
    for index, options in ((1, (("triangular", "lower"),)), (0, ())):
        explorer.options["triangular"].index = index
        assert (explorer.options["triangular"].index, explorer._problem("cpu").options) == (index, options)


def test_a_square_problem_stays_square_along_its_curve():
    explorer = wb.explore.throughput(wb.Problem(2, 2, op="gram", device="cpu", options={"triangular": "lower"}))
    assert shown(explorer) == ["Rows up to", "Batch", "Format", "Triangular"]
    explorer.m.value = 3
    run(explorer)
    assert [trial.problem.mnk for trial in explorer.results] == [(1, 1, 0), (2, 2, 0), (3, 3, 0)]
    assert explorer.figure.layout.title.text.startswith("M×M bf16 gram lower, measured here")
