"""The throughput explorer, driven from Python."""

import pytest

import workbench as wb
from tests.support.trials import made_up
from workbench.tuning.session import Session

pytest.importorskip("anywidget", reason="needs the lab extra")

from tests.support.explorers import error, figure, press, reason, title
from workbench.explore import throughput_explorer


@pytest.fixture
def asked(monkeypatch):
    """The problems that Run would measure, on a machine where every kernel runs."""
    problems = []
    monkeypatch.setattr(throughput_explorer, "obstacle", lambda *_: "")
    monkeypatch.setattr(Session, "compare", lambda _, given, kernel: problems.extend(given))
    return problems


def test_an_error_shows_in_the_control_s_words_and_run_works_again():
    explorer = wb.explore.throughput(wb.Problem(1, 1024, 4096, "fp32", "int8/row", device="cpu"))
    explorer.shape["m"].value = 0
    assert ">M up to is 0; it must be 1 or more<" in error(press(explorer))
    explorer.shape["m"].value = 1
    assert not error(press(explorer))
    assert [trial.problem.m for trial in explorer.results] == [1]
    assert "measured here" in title(explorer)


def test_the_format_menu_sets_both_operands(asked):
    explorer = wb.explore.throughput(wb.Problem(2, 1024, 4096, "fp32", device="cpu"))
    explorer.shape["format"].label = "e4m3/g128 × e4m3/128x128"
    press(explorer)
    assert asked == [wb.Problem(m, 1024, 4096, "e4m3/g128", "e4m3/128x128", device="cpu") for m in (1, 2)]


def test_a_square_problem_stays_square_and_an_option_may_be_none(asked):
    explorer = wb.explore.throughput(wb.Problem(2, 2, op="gram", device="cpu", options={"triangular": "lower"}))
    assert [each.description for each in explorer.shape.values()] == ["Rows up to", "Batch", "Format", "Triangular"]
    explorer.shape["m"].value, explorer.shape["triangular"].index = 3, 0
    press(explorer)
    assert asked == [wb.Problem(m, m, op="gram", device="cpu") for m in (1, 2, 3)]


def test_recordings_of_other_formats_and_ops_stay_apart(monkeypatch):
    kinds = [{}, {"accumulate": "fast"}, {"weight": "e4m3/tensor"}, {"op": "gated_linear"}]
    problems = [wb.Problem(m, 64, 64, "e4m3/row", device="cuda", **kind) for kind in kinds for m in (1, 2, 4)]
    problems += [wb.Problem(m, k=64, op="quantize", out="e4m3/row", device="cuda") for m in (1, 2, 4)]
    monkeypatch.setattr(throughput_explorer, "shipped", lambda method: [made_up(problem=each) for each in problems])
    explorer = wb.explore.throughput(wb.Problem(4, 64, 64, "e4m3/row", "e4m3/tensor", device="cpu"))
    assert len({label for label, _ in explorer.recording.options}) == 4
    assert [trial.problem for trial in explorer.results] == problems[6:9]
    assert "e4m3/row × e4m3/tensor, recorded" in title(explorer)


def test_each_point_names_its_own_peer():
    explorer = wb.explore.throughput(wb.Problem(4096, 4096, 4096, "bf16", "int4/g128", device="cpu"))
    marks = [each for each in figure(explorer.chart).data if each.mode == "markers" and each.xaxis == "x"]
    shown = {(each.name, m, time_us) for each in marks for m, time_us in zip(each.x, each.y, strict=True)}
    assert shown == {(trial.peer, trial.problem.m, trial.peer_us) for trial in explorer.results}
    assert len(marks) == 2


def test_where_nothing_of_ours_can_run_it_says_what_to_do_instead():
    explorer = wb.explore.throughput(wb.Problem(512, 512, 64, op="attention_backward", device="cpu"))
    assert "attention backward on a CPU. wb.explore.tiles shows" in reason(explorer)
    assert reason(explorer) in error(press(explorer))


def test_a_layer_of_experts_is_timed_against_its_tokens_alone(monkeypatch):
    problem = wb.Problem(64, 64, 128, "fp32", "int4/g64", op="moe", batch=8, device="cpu", options={"chosen": 2})
    asked = []
    monkeypatch.setattr(throughput_explorer, "doubling_up_to", lambda largest: asked.append(largest) or [])
    explorer = wb.explore.throughput(problem)
    explorer.shape["m"].value = 4
    press(explorer)
    assert asked == [problem.resized("tokens", 4)]
