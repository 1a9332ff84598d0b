"""The tile explorer, driven from Python."""

import re
from dataclasses import replace
from html import unescape

import pandas as pd
import psutil
import pytest
import torch

import workbench as wb
from tests.support.cells import TRITON, Notebook
from tests.support.trials import H100, made_up
from workbench.core.machine import machine_of
from workbench.selection.choice import current_choice
from workbench.store.recordings import recorded_sweep, shipped

pytest.importorskip("anywidget", reason="needs the lab extra")

from tests.support.explorers import answer_with, error, figure, press, reason, title
from workbench.explore.code_line import code_for
from workbench.explore.standings import standings

RECORDED = wb.Problem(256, 4096, 4096, device="cpu")
UNRECORDED = wb.Problem(40, 48, 80, device="cpu")
TILE = {"block_m": 1, "block_n": 2}


@pytest.fixture(autouse=True)
def exports_go_to_a_folder_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_without_a_gpu_recorded_trials_show_at_once_and_say_so():
    explorer, best = wb.explore.tiles(RECORDED), wb.recorded(RECORDED).best
    assert "recorded on NVIDIA H100 80GB HBM3, not measured here" in title(explorer)
    explorer.pick(best.config.block_n, best.config.block_m)
    assert best.limit.partition(":")[0] in explorer.details.value
    assert f"{best.time_us:.1f} µs" in explorer.details.value
    assert "HGMMA" in explorer.code.value
    explorer.stage.value = "source"
    assert f"#define STAGES {best.config.stages}" in explorer.code.value
    explorer.across.value = "stages"
    assert explorer.code.layout.display == "none"


def test_a_click_shows_a_recorded_timeline_for_just_the_configuration_that_it_is_of():
    problem = wb.Problem(256, 4096, 4096, device="cpu")
    explorer, config = wb.explore.tiles(problem), wb.timeline(problem).trial.config
    explorer.pick(config.block_n, config.block_m)
    assert "on every SM" in explorer.timeline.value
    explorer.pick(2 * config.block_n, config.block_m)
    assert f"block_n={2 * config.block_n}" in explorer.details.value
    assert not explorer.timeline.value


@pytest.mark.hopper
def test_on_the_card_the_button_draws_the_timeline_of_the_trial_that_was_clicked(monkeypatch):
    problem = wb.Problem(256, 4096, 4096)
    best = current_choice(problem, machine_of("cuda"))
    monkeypatch.setattr("workbench.explore.tile_explorer.candidates_of", lambda *_: [best])
    explorer = press(wb.explore.tiles(problem, "cuda_hopper"))
    explorer.across.value, explorer.down.value = "block_n", "block_m"
    explorer.pick(best.config.block_n, best.config.block_m)
    assert not explorer.timeline.value
    assert not error(press(explorer, explorer.timeline_button))
    assert "waiting for loads" in explorer.timeline.value


@pytest.mark.parametrize(("options", "display"), [({}, "none"), ({"chained": True}, None)])
def test_the_decoder_s_options_show_only_for_one_of_its_problems(options, display):
    controls = wb.explore.tiles(wb.Problem(1, 64, 64, options=options)).shape
    assert controls["normed"].layout.display == controls["chained"].layout.display == display


def test_any_two_knobs_and_any_colour_can_be_mapped():
    explorer = wb.explore.tiles(RECORDED, "cuda_hopper")
    explorer.across.value, explorer.down.value = "stages", "cluster_k"
    for metric in explorer.metric.options:
        explorer.metric.value = metric
        assert any(value is not None for line in figure(explorer.chart).data[0].z for value in line)
    assert figure(explorer.chart).layout.yaxis.title.text == "cluster_k"
    explorer.kernel.value = "cuda_tiled"
    assert set(explorer.across.options) == {"block_m", "block_n", "block_k"}
    assert not error(explorer)


@pytest.mark.parametrize(
    ("knobs", "axes"),
    [("BM BN BK", "BN BM"), ("BM BK", "BK BM"), ("BM GROUP_M", "BM GROUP_M"), ("A B", "A B"), ("SIDE", "SIDE SIDE")],
)
def test_the_axes_start_on_two_knobs_whatever_their_names(knobs, axes):
    answer_with(explorer := wb.explore.tiles(UNRECORDED), [made_up(config=dict.fromkeys(knobs.split(), 1))])
    assert [explorer.across.value, explorer.down.value] == axes.split()


def test_the_best_is_on_the_map_and_knobs_that_never_meet_say_so():
    problem = wb.Problem(4096, 4096, 128, op="attention", batch=128, device="cpu")
    explorer, best = wb.explore.tiles(problem), wb.recorded(problem).best
    assert {explorer.across.value, explorer.down.value} <= set(best.config)
    explorer.across.value, explorer.down.value = "stages", "num_warps"
    assert re.match("No kernel has both stages and num_warps. As Down, choose .*block_n", reason(explorer))


def test_an_empty_map_gives_its_reason_and_what_to_choose():
    explorer = wb.explore.tiles(RECORDED, "cuda_mixed")
    assert re.match("cuda_mixed has no recorded trials.* choose .*cuda_hopper", reason(explorer))
    explorer.source.value = "live"
    assert "needs an sm_90 GPU, and this is the CPU. Choose another Kernel" in reason(explorer)
    explorer.kernel.value = "all"
    assert "bf16 on a CPU. Choose a Format with integer weights" in reason(explorer)
    assert reason(explorer) in error(press(explorer))


def test_the_winner_reads_best_though_the_machine_slowed_before_the_final():
    def trial(tile, method, time_us):
        return made_up(config={"block_m": tile, "block_n": 1}, method=method, times_us=(time_us,), peer_us=100.0)

    first = [trial(tile, "sweep", time_us) for tile, time_us in enumerate((30, 32, 40, 80))]
    answer_with(explorer := wb.explore.tiles(UNRECORDED), [*first, trial(0, "final", 60), trial(1, "final", 50)])
    drawn, drift = figure(explorer.chart), (30 / 60 + 32 / 50) / 2
    assert [z for (z,) in drawn.data[0].z] == pytest.approx([100 / 60, 2, 2.5 * drift, 1.25 * drift])
    assert (drawn.layout.shapes[0].y0, drawn.data[0].text[1][0]) == (0.5, "<b>2.00</b>")
    table = explorer.frame()
    assert (table.block_m.tolist(), table.speedup[2], table.map_speedup[2]) == (
        [1, 0, 2, 3],
        2.5,
        drawn.data[0].z[2][0],
    )


def test_in_every_recorded_sweep_the_map_s_best_is_the_winner():
    for problem in {each.problem for each in shipped("final")}:
        first, *others = (each.shown for each in standings(recorded_sweep(problem)))
        assert first == wb.recorded(problem).best
        assert all(first.time_us <= each.time_us for each in others if each.ok and each.ours)


def test_a_noisy_trial_is_marked_and_gets_no_diagnosis():
    noisy = made_up(config=TILE, times_us=(1.0, 1.0, 4.0, 9.0), peer_us=2.0, memory_floor_us=2.4)
    answer_with(explorer := wb.explore.tiles(UNRECORDED), [noisy])
    assert figure(explorer.chart).data[0].text[0][0] == "0.80?"
    assert "Too noisy to tell" in explorer.details.value


def test_a_failed_cell_shows_its_reason_as_text_and_no_line_of_code():
    text = "=1+<b>x</b>"
    failed = made_up(machine=replace(H100, name=text), config=TILE, status="crashed", reason=text, times_us=())
    answer_with(explorer := wb.explore.tiles(UNRECORDED), [failed])
    assert figure(explorer.chart).data[0].text[0][0] == "✕"
    assert "crashed: =1+&lt;b&gt;x" in explorer.details.value
    assert "<code" not in explorer.details.value
    assert "<b>x" not in explorer.details.value + str(explorer.chart.figure)
    assert pd.read_csv(explorer.export()).loc[0, ["machine", "limit"]].tolist() == [f"'{text}"] * 2


def test_an_export_holds_what_is_shown_and_never_overwrites():
    explorer = wb.explore.tiles(RECORDED)
    whole = explorer.export()
    assert whole.name in explorer.note.value
    explorer.kernel.value = "triton_portable"
    assert not explorer.note.value
    whole, part = pd.read_csv(whole), pd.read_csv(explorer.export())
    assert len(whole) == len(wb.recorded(RECORDED))
    assert part.kernel.tolist() == ["triton_portable"] * (whole.kernel == "triton_portable").sum()
    assert {"status", "time_us", "registers", "waves", "limit"} <= set(part)
    assert part.recorded.all()


def test_the_shapes_are_sorted_and_can_be_searched():
    explorer = wb.explore.tiles(RECORDED)
    sizes = [problem.mnk for _, problem in explorer.recording.options]
    assert sizes == sorted(sizes)
    explorer.find.value = "INT4 256x6144 bf16"
    assert [label for label, _ in explorer.recording.options] == ["256×6144×4096 bf16 by int4/g128"]
    assert title(explorer).startswith("256×6144×4096 bf16 by int4/g128")
    explorer.find.value = "nothing"
    assert "No recorded shape has" in explorer.caption.value
    assert len(explorer.recording.options) == len(sizes)


def test_an_answer_and_its_status_are_shown_only_beside_their_own_question():
    answer_with(explorer := wb.explore.tiles(UNRECORDED), [made_up(config=TILE)])
    explorer.export()
    explorer.shape["m"].value = 41
    assert (reason(explorer), explorer.bar.status.value, explorer.note.value) == ("Press Run", "", "")
    assert explorer.frame().empty
    assert not explorer.details.value
    assert explorer.export_button.disabled
    explorer.shape["m"].value = 40
    assert (len(explorer.frame()), explorer.bar.status.value) == (1, "Done")


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        (lambda explorer: explorer.bar.cancel_button.click(), "Cancelled"),
        (lambda _: press(wb.explore.tiles(RECORDED)), "Cancelled, since another job has started"),
        (lambda explorer: setattr(explorer.shape["k"], "value", 901), ""),
        (lambda explorer: explorer.close(), "Running"),
    ],
)
def test_a_job_can_be_stopped_in_every_way_and_leaves_no_process(stop, status):
    before = set(psutil.Process().children())
    explorer = wb.explore.tiles(wb.Problem(500, 700, 900, device="cpu"))
    explorer.bar.run_button.click()
    stop(explorer)
    explorer.wait()
    assert explorer.state.job[1].phase == "Cancelled"
    assert explorer.bar.status.value.partition(":")[0].rstrip("…") == status
    assert not error(explorer)
    assert set(psutil.Process().children()) <= before


def test_a_cell_s_kernel_is_mapped_and_its_trials_go_when_the_cell_runs_again():
    earlier, notebook = wb.explore.tiles(RECORDED, "cuda_hopper"), Notebook().run(TRITON)
    assert (earlier.kernel.options[-1], earlier.kernel.value) == ("mine", "cuda_hopper")
    explorer = press(wb.explore.tiles(UNRECORDED, notebook["mine"]))
    assert "compiled for sm_90, checked in the interpreter" in title(explorer)
    assert explorer.down.value == "BM" != explorer.across.value
    line = unescape(re.search("<code.*?>(.*)</code>", explorer.details.value)[1])
    assert 'kernel="mine"' in line
    exec(line, {"wb": wb})
    notebook.run(TRITON.replace("1.0", "2.0"))
    assert (len(explorer.results), explorer.bar.status.value) == (0, "")
    assert reason(explorer) == "mine has been defined again. Press Run"
    assert {trial.status for trial in press(explorer).results} == {"wrong"}


def test_another_op_gets_its_own_controls_and_errors_use_their_words():
    explorer = wb.explore.tiles(wb.Problem(77, 77, 64, op="attention", device="cpu"), "gluon_attention")
    titles = [each.description for each in explorer.shape.values()]
    assert titles == ["Queries", "Keys", "Head size", "All heads", "Format", "Causal", "Group", "Window"]
    assert set(explorer.kernel.options) == {"all", "cpu_attention", "gluon_attention", "triton_attention"}
    assert {problem.op for _, problem in explorer.recording.options} == {"attention"}
    explorer.shape["group"].value = 3
    assert ">All heads is 1; it must be a multiple of Group, 3<" in error(press(explorer))
    with pytest.raises(ValueError, match=r"problem\.op is 'quantize'"):
        wb.explore.tiles(wb.Problem(1, k=64, op="quantize", out="e4m3/row"))


@pytest.mark.parametrize(
    "fields",
    [
        {"x": "fp32", "weight": "int4/g32", "bias": True, "activation": "relu"},
        {"x": "e4m3/row", "accumulate": "fast", "batch": 2},
        {"x": "e4m3/row", "op": "gated_linear", "activation": "gelu"},
        {"layout": "tn", "batch": 3},
        {"op": "attention", "batch": 4, "options": {"causal": True, "group": 2}},
        {"op": "gram", "m": 64, "k": None, "options": {"triangular": "lower"}},
    ],
)
def test_the_line_of_code_needs_only_wb_and_runs_that_problem_and_choice(fields, device):
    given = {name: value for name, value in ({"m": 32, "n": 64, "k": 128} | fields).items() if value}
    problem, machine = wb.Problem(**given, device=device), machine_of(device)
    kernel, config = current_choice(problem, machine)
    with wb.record_shapes() as seen:
        exec(code_for(made_up(problem=problem, machine=machine, kernel=kernel.name, config=config)), {"wb": wb})
    assert (wb.last_choice().kernel, wb.last_choice().config) == (kernel.name, config)
    assert problem.op in ("attention", "gram") or seen[-1].mnk == problem.mnk


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_recorded_trial_s_line_compiles_it_where_it_cannot_run():
    best = wb.recorded(RECORDED).best
    assert eval(code_for(best), {"wb": wb}).registers == best.resources.registers
