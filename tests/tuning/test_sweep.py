"""Sweeps through real workers."""

import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import psutil
import pytest
import torch

import workbench as wb
from tests.support import faulty as modes
from tests.support.faulty import aborts_its_compiler, faulty, faulty_on_gpu
from workbench.benchmarks import kernels
from workbench.benchmarks.tables import sheets_by_table
from workbench.core import Candidate, Config
from workbench.core.machine import chip_machine, machine_of
from workbench.measure import idle_workers, runner
from workbench.measure.timer import FINAL
from workbench.selection.catalog import catalog
from workbench.store.trials import user_store
from workbench.tuning import search
from workbench.tuning.session import Session

# Large enough that a few copies fill any CPU's cache, and quick to multiply.
PROBLEM = wb.Problem(1, 2048, 4096, "fp32", device="cpu")


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children(recursive=True))
    yield
    idle = {worker._process.pid for worker in idle_workers._waiting}
    assert {each.pid for each in set(psutil.Process().children(recursive=True)) - before} <= idle


def test_each_fault_costs_one_trial_and_is_named():
    expected = {
        modes.WRONG: ("wrong", "1 of 2048 outputs are wrong; [0, 2047]"),
        modes.SPOILS_INPUT: ("wrong", "outputs are wrong"),
        modes.RIGHT: ("ok", ""),
        modes.UNWRITTEN: ("wrong", "is nan"),
        modes.OVERRUNS: ("wrong", "outside its output"),
        modes.FLAKY: ("wrong", "on a repeat"),
        modes.RAISES: ("crashed", "RuntimeError: as requested"),
        modes.SEGFAULTS: ("crashed", "SIGSEGV"),
        modes.REFUSES: ("refused", "not today"),
        modes.NO_COMPILE: ("compile_error", ""),
        modes.SLOW: ("ok", ""),
    }
    results = wb.sweep(PROBLEM, faulty, wb.Space(mode=expected))
    assert {trial.config.mode: trial.status for trial in results} == {m: s for m, (s, _) in expected.items()}
    assert all(expected[trial.config.mode][1] in trial.reason for trial in results)
    assert results.best.config == {"mode": modes.RIGHT}
    assert list(results.frame().status[:3] == "ok") == [True, True, False]
    assert "9 failed" in results._repr_html_()


@pytest.mark.slow
def test_a_slow_kernel_is_measured_though_its_whole_trial_outlasts_the_timeout():
    (trial,) = wb.sweep(PROBLEM, faulty, wb.Space(mode=modes.CRAWLS), timeout=4)
    assert trial.status == "ok", trial.reason
    assert sum(trial.times_us) > 4e6


def test_a_peer_that_raises_costs_only_its_own_trial(monkeypatch):
    monkeypatch.setattr(runner, "timed_peers", lambda *_: [modes.raising_peer, catalog()["pytorch"]])
    ours, peer, _ = kernels.measure([kernels.Table("", [PROBLEM], faulty)])[0][0]
    assert (ours.status, ours.peer) == ("ok", "pytorch")
    assert (peer.status, peer.reason) == ("crashed", "RuntimeError: as requested")

    monkeypatch.setattr(kernels, "measure", lambda _: [[[ours, peer]]])
    ((_, (sheet,)),) = sheets_by_table(["suite"])
    assert not sheet.ok
    assert "raising_peer" in sheet.title


def test_a_hang_times_out_and_with_nothing_left_best_says_why():
    results = wb.sweep(PROBLEM, faulty, {"mode": [modes.HANGS]}, timeout=1)
    with pytest.raises(ValueError, match="timed_out: it gave no answer in 1 s"):
        _ = results.best


def test_a_compiler_abort_costs_one_trial(monkeypatch):
    monkeypatch.setenv("NICENESS_OF_THE_TEST", str(os.nice(0)))
    candidates = [Candidate(aborts_its_compiler, Config(mode=0)), Candidate(faulty, Config(mode=modes.NO_COMPILE))]
    aborted, rejected = Session().run(lambda session: session.inspect(PROBLEM, candidates, chip_machine("sm_90")))
    assert (aborted.status, rejected.status) == ("compile_error", "compile_error")
    assert "SIGABRT" in aborted.reason
    assert "expected an expression" in rejected.reason


def test_a_crash_in_a_final_is_blamed_on_its_culprit():
    local = runner.LocalRunner(machine_of("cpu"), threading.Event())
    try:
        comparison = local.time_together(
            PROBLEM, [Candidate(faulty, Config(mode=m)) for m in (modes.RAISES, modes.RIGHT)], FINAL
        )
    finally:
        local.close()
    assert [trial.status for trial in comparison] == ["crashed", "ok", "ok"]


def test_an_interrupt_returns_what_is_finished_and_the_next_sweep_resumes(monkeypatch):
    def interrupt_after_the_first_trial():
        while not user_store().trials(machine_of("cpu").name, "sweep", PROBLEM):
            time.sleep(0.1)
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(runner, "TRIAL_SECONDS", 600)
    threading.Thread(target=interrupt_after_the_first_trial, daemon=True).start()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        first = wb.sweep(PROBLEM, faulty, wb.Space(mode=[modes.RIGHT, modes.HANGS]))
    finally:
        signal.signal(signal.SIGINT, before)
    assert first.interrupted
    assert [trial.config.mode for trial in first] == [modes.RIGHT]

    second = wb.sweep(PROBLEM, faulty)
    assert len(user_store().trials(machine_of("cpu").name, "sweep", PROBLEM)) == 2
    monkeypatch.setattr(subprocess, "Popen", None)  # all is stored, so no worker may start
    assert wb.sweep(PROBLEM, faulty).trials == second.trials


def test_a_changed_kernel_is_measured_again(monkeypatch):
    first = wb.sweep(PROBLEM, faulty, wb.Space(mode=modes.RIGHT)).best
    monkeypatch.setattr(modes.misbehave, "__qualname__", "rewritten")
    second = wb.sweep(PROBLEM, faulty, wb.Space(mode=modes.RIGHT)).best
    assert second.fingerprint != first.fingerprint
    assert second.measured_at > first.measured_at


def test_workers_die_with_a_killed_parent():
    script = f"""
import workbench as wb
from tests.support.faulty import faulty
wb.sweep(wb.{PROBLEM!r}, faulty, wb.Space(mode={modes.HANGS}))
"""
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        while not (workers := [p for p in psutil.Process(parent.pid).children() if p.num_threads() > 1]):
            assert parent.poll() is None
            time.sleep(0.1)
        parent.kill()
    _, alive = psutil.wait_procs(workers, timeout=20)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


def test_the_winner_is_what_calls_use_from_then_on(monkeypatch):
    x, weight = torch.randn(1, 4096), torch.randn(2048, 4096)
    wb.linear(x, weight)
    assert not wb.last_choice().ours
    monkeypatch.setitem(catalog(), "faulty", faulty)
    best = wb.tune([PROBLEM]).best
    wb.matmul(x, weight.T)
    assert (wb.last_choice().config, wb.last_choice().source) == (best.config, "tuned here")
    assert wb.compare(PROBLEM).best.config == best.config == {"mode": modes.RIGHT}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.sweep((1, 2, 3)), r"problem is \(1, 2, 3\); it must be a wb.Problem"),
        (lambda: wb.sweep(PROBLEM, space=wb.Space(size=[1])), "no kernel has them all"),
        (lambda: wb.sweep(PROBLEM, space=[1]), r"space is \[1\]"),
        (lambda: wb.tune(PROBLEM, seconds=-1), "seconds is -1"),
        (lambda: wb.compare(["all"]), "problem is 'all'"),
        (lambda: wb.compare(wb.Problem(1, 1, 1, device="cuda:99")), "device is 'cuda:99'"),
        (lambda: wb.recorded(PROBLEM), "has no recorded sweep"),
        (lambda: wb.resources(PROBLEM, chip="h100"), "chip is 'h100'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.slow
@pytest.mark.gpu
def test_an_illegal_access_and_a_hung_gpu_kernel_cost_one_trial_each():
    results = wb.sweep(wb.Problem(64, 1024, 1024), faulty_on_gpu, wb.Space(mode=[1, 2, 0]), timeout=4)
    assert {trial.config.mode: trial.status for trial in results} == {0: "ok", 1: "crashed", 2: "timed_out"}
    assert torch.ones(4, device="cuda").sum() == 4


@pytest.mark.slow
@pytest.mark.gpu
def test_a_slow_gpu_kernel_is_not_taken_for_a_hung_one():
    (trial,) = wb.sweep(wb.Problem(8192, 8192, 8192), faulty_on_gpu, wb.Space(mode=3), timeout=4)
    assert trial.status == "ok", trial.reason
    assert 2 * sum(trial.times_us) > 4e6  # at this size a turn is two calls


@pytest.mark.gpu
def test_a_sweep_on_the_card_sets_the_choice_and_explains_each_trial():
    problem = wb.Problem(48, 2048, 2048, bias=True, activation="relu")
    results = wb.sweep(problem, space=wb.Space(block_m=[64], block_n=[64, 128]))
    assert all(trial.ok and trial.resources.registers and trial.limit and trial.cold for trial in results)
    assert all(0 < trial.roofline_share < 1 for trial in results)
    final = [
        trial
        for trial in user_store().latest(results.best.machine.name, "final", results.best.problem.key)
        if trial.ours
    ]
    x, weight = (torch.randn(rows, 2048, device="cuda").bfloat16() for rows in (48, 2048))
    wb.linear(x, weight, weight[0], activation="relu")
    assert wb.last_choice().config == min(final, key=lambda trial: trial.time_us).config
    assert wb.last_choice().source == "tuned here"


def test_a_budget_ends_even_a_hang_and_the_table_shows_what_was_not_reached(monkeypatch):
    monkeypatch.setattr(search, "GRACE_SECONDS", 0)
    monkeypatch.setattr(search, "likeliest_first", lambda *_: [Candidate(faulty, Config(mode=modes.HANGS))])
    monkeypatch.setattr(runner, "TRIAL_SECONDS", 500)
    results = wb.tune(PROBLEM, seconds=5, m=[1, 2])
    assert results.interrupted
    assert not results.trials
    assert results.gains().after_us.isna().tolist() == [True, True]


def test_a_call_tunes_nothing_so_its_first_result_in_place_is_like_its_second(monkeypatch, device):
    monkeypatch.setattr(runner.LocalRunner, "__init__", None)
    a, b, c = (torch.randn(33, 33, device=device) for _ in range(3))
    first, second = (wb.matmul(a, b, beta=0.5, c=out, out=out) for out in (c.clone(), c.clone()))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, a @ b + 0.5 * c)


def test_a_problem_too_large_for_the_memory_costs_only_its_own_trials():
    huge = wb.Problem(2**24, 2**24, 64, "fp32", device="cpu")
    with pytest.warns(UserWarning, match="was not tuned: checking it takes"):
        results = wb.tune([huge, PROBLEM], progress=False)
    assert {(trial.problem, trial.status) for trial in results} == {(huge, "out_of_resources"), (PROBLEM, "ok")}


def test_a_trial_that_a_full_disk_failed_is_tried_again():
    first = wb.sweep(PROBLEM, faulty, wb.Space(mode=[modes.RIGHT]))
    stored = user_store().trials(first.best.machine.name, "sweep", PROBLEM)
    user_store().add(
        [replace(trial, status="compile_error", reason="No space left on device", times_us=()) for trial in stored]
    )
    assert wb.sweep(PROBLEM, faulty, wb.Space(mode=[modes.RIGHT])).best.ok
