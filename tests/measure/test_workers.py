"""Workers that wait between calls, and several at once."""

import importlib
import os
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from types import ModuleType

import psutil
import pytest
import torch

import workbench as wb
from tests.support.cells import Notebook
from tests.support.trials import H100
from workbench.core import Candidate, Config, machine
from workbench.measure import idle_workers
from workbench.measure.compilers import Compilers
from workbench.measure.runner import LocalRunner
from workbench.measure.timer import release_thread_team
from workbench.measure.worker import Role, Worker, WorkerLost
from workbench.tuning.session import Session

PROBLEM = wb.Problem(1, 2048, 4096, "fp32", device="cpu")
SIGNING = """
import os

def multiply(x, weight, out, number):
    if number == 2:
        ctypes.string_at(0)
    with open(f"{FOLDER}/{number}", "w") as file:
        file.write(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    torch.mm(x, weight.T, out=out)

@wb.kernel("linear", wb.Space(number=[0]))
def signing(problem, args, config):
    return wb.Launch(multiply, (), (args.x, args.weight, args.out, config.number))
"""


@pytest.fixture
def children(monkeypatch):
    monkeypatch.setenv("WORKBENCH_IDLE_SECONDS", "60")
    before = set(psutil.Process().children())
    yield lambda: {each.pid for each in set(psutil.Process().children()) - before}
    idle_workers.dismiss()


def test_the_next_sweep_takes_over_the_worker_and_an_interrupt_ends_it(children, tmp_path):
    kernel = Notebook().run(f"FOLDER = {str(tmp_path)!r}" + SIGNING)["signing"]
    assert wb.sweep(PROBLEM, kernel).best
    (first,) = children()
    assert wb.sweep(replace(PROBLEM, m=2), kernel).best
    assert children() == {first}

    def interrupted(session):
        raise KeyboardInterrupt

    assert Session().run(interrupted).interrupted
    assert not children()


def kept_worker():
    (worker,) = idle_workers.take(threading.Event(), Role())
    worker.start()
    idle_workers.keep(worker, holds_operands=False)
    return worker


def test_a_waiting_worker_ends_by_itself_or_when_a_new_one_would_differ(children, monkeypatch, tmp_path):
    (tmp_path / "users_module.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("users_module")
    first = kept_worker()
    assert kept_worker() is first
    monkeypatch.setenv("SOMETHING", "else")
    assert (second := kept_worker()) is not first
    os.utime(tmp_path / "users_module.py", (time.time(), time.time()))
    assert kept_worker() is not second
    assert len(children()) == 1
    monkeypatch.setenv("WORKBENCH_IDLE_SECONDS", "0.1")
    kept_worker()
    assert not psutil.wait_procs(map(psutil.Process, children()), timeout=20)[1]
    monkeypatch.setenv("WORKBENCH_IDLE_SECONDS", "soon")
    with pytest.raises(ValueError, match="WORKBENCH_IDLE_SECONDS is 'soon'"):
        wb.sweep(PROBLEM)


def test_each_card_has_a_worker_that_sees_only_it_and_a_crash_spares_the_rest(tmp_path):
    """The cards are in name only: the products run on the CPU."""
    kernel = Notebook().run(f"FOLDER = {str(tmp_path)!r}" + SIGNING)["signing"]
    candidates = [Candidate(kernel, Config(number=number)) for number in range(5)]
    with closing(LocalRunner(H100, threading.Event(), gpus=["4", "7"])) as runner:
        runner._peers = lambda *_: []
        statuses = {trial.config.number: trial.status for trial in runner.screen(PROBLEM, candidates)}
    assert statuses == {0: "ok", 1: "ok", 2: "crashed", 3: "ok", 4: "ok"}
    assert {(tmp_path / str(number)).read_text() for number in (0, 1, 3, 4)} == {"4", "7"}


def test_cuda_stands_for_every_card_of_the_current_ones_model(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    monkeypatch.setattr(machine, "_gpu", [H100, replace(H100, name="another"), H100].__getitem__)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 3,GPU-f00")
    assert [machine.gpus_for(device) for device in ("cuda", "cuda:1", "cpu")] == [["5", "GPU-f00"], ["3"], [""]]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert machine.gpus_for("cuda") == ["0", "2"]


def test_what_is_needed_now_compiles_before_what_was_expected_for_later(monkeypatch):
    monkeypatch.setattr("workbench.measure.compilers.MAX_COMPILERS", 1)
    compilers, begun, go, order = (
        Compilers(machine.machine_of("cpu"), threading.Event()),
        threading.Event(),
        threading.Event(),
        [],
    )
    compilers.once(("busy",), lambda: (begun.set(), go.wait()))
    begun.wait()
    jobs = {name: compilers.once((name,), order.append, name) for name in "abcd"}
    jobs["b"].cancel()
    compilers.hurry([jobs["d"], jobs["c"]])
    go.set()
    jobs["a"].result()
    compilers.finish()
    assert order == ["d", "c", "a"]


@pytest.mark.parametrize(
    ("name", "file"), [("__triton_launcher", "launcher.so"), ("torch._inductor.runtime.compile_tasks.c1", "c1.py")]
)
def test_code_that_triton_or_inductor_generates_meanwhile_ends_no_worker(children, monkeypatch, tmp_path, name, file):
    first, module = kept_worker(), ModuleType(name)
    module.__file__ = str(tmp_path / file)
    (tmp_path / file).touch()
    monkeypatch.setitem(sys.modules, name, module)
    assert kept_worker() is first


@pytest.mark.skipif(torch.get_num_threads() < 2, reason="needs two threads")
def test_a_threads_team_can_be_released_and_comes_back():
    values = torch.ones(2**20)
    assert values.sum() == 2**20
    before = psutil.Process().num_threads()
    release_thread_team()
    assert psutil.Process().num_threads() < before
    assert values.sum() == 2**20


def test_imports_count_as_progress_but_a_loop_of_failing_ones_does_not(tmp_path, monkeypatch):
    for place in range(8):
        (tmp_path / f"slow_{place}.py").write_text("import time; time.sleep(0.5)")
    monkeypatch.syspath_prepend(tmp_path)
    worker = Worker(threading.Event(), Role())
    try:
        assert worker.call(3, eval, "len([__import__(f'slow_{place}') for place in range(8)])") == 8
        with pytest.raises(WorkerLost, match="no answer in 1 s"):
            worker.call(1, exec, "import importlib.util\nwhile True: importlib.util.find_spec('absent')")
    finally:
        worker.close()
