"""Kernels from a notebook's cell."""

import pickle
import threading

import pytest
import torch

import workbench as wb
from tests.support.cells import TRITON, Notebook
from tests.support.trials import made_up
from workbench.backends import compiler
from workbench.core import Candidate, CompileError, Config
from workbench.core.machine import chip_machine, machine_of
from workbench.measure.runner import LocalRunner
from workbench.selection import choice
from workbench.selection.candidates import describe
from workbench.selection.choice import current_choice
from workbench.store.trials import user_store
from workbench.tuning.search import by_estimate, candidates_of

HOPPER = chip_machine("sm_90")
SMALL = wb.Problem(40, 48, 80, "bf16", device="cpu")
WIDE = wb.Problem(1, 2048, 4096, "fp32", device="cpu")

CUDA = '''
SOURCE = """
#include <cuda_bf16.h>
#include <mma.h>
// __global__ void commented_out();
extern "C" __global__ void __launch_bounds__(SIDE * SIDE) naive(
    const __nv_bfloat16* x, const __nv_bfloat16* w, __nv_bfloat16* out, int m, int n, int k) {
  int row = blockIdx.y * SIDE + threadIdx.y, col = blockIdx.x * SIDE + threadIdx.x;
  if (row >= m || col >= n) return;
  float sum = 0;
  for (int i = 0; i < k; ++i) sum += float(x[row * k + i]) * float(w[col * k + i]);
  out[row * n + col] = sum;
}"""

@wb.kernel("linear", {"SIDE": [8, 16, 64]}, formats="bf16")
def in_cuda(problem, args, config):
    grid = triton.cdiv(problem.n, config.SIDE), triton.cdiv(problem.m, config.SIDE)
    values = args.x, args.weight, args.out, *problem.mnk
    return wb.Launch(SOURCE, grid, values, config, threads=(config.SIDE, config.SIDE))
'''
PYTHON = """
PAUSE = 0.0

def multiply(x, weight, out, slow):
    time.sleep(PAUSE + 0.05 * slow)
    torch.mm(x, weight.T, out=out)

@wb.kernel("linear", wb.Space(slow=[1, 0]))
def plain(problem, args, config):
    return [wb.Launch(multiply, (), (args.x, args.weight, args.out, config.slow))]
"""


def test_without_a_gpu_triton_is_compiled_and_checked_and_each_fault_is_named():
    configs = [{"FAULT": fault} for fault in range(5)] + [{"BM": 128}, {"BM": 24}, {"BM": 64, "BK": 1024}]
    results = wb.sweep(SMALL, Notebook().run(TRITON)["mine"], wb.Space.of(configs), timeout=6)
    found = {(trial.config.FAULT, trial.config.BM): trial for trial in results}
    assert {place: trial.status for place, trial in found.items()} == {
        (0, 16): "ok",
        (1, 16): "wrong",
        (2, 16): "crashed",
        (3, 16): "timed_out",
        (4, 16): "ok",
        (0, 128): "refused",
        (0, 24): "compile_error",
        (0, 64): "out_of_resources",
    }
    assert "Right in Triton's interpreter" in found[0, 16].limit
    assert 0 < found[0, 16].error < 2**-8
    assert found[0, 16].resources.registers
    assert "The interpreter cannot run it" in found[4, 16].limit
    assert (found[0, 128].reason, "power of 2" in found[0, 24].reason) == ("too tall", True)
    assert not any(trial.time_us for trial in results)
    assert "not timed" in repr(results)


def test_without_a_gpu_cuda_is_compiled_and_not_called_checked():
    Notebook().run(CUDA)
    results = wb.sweep(SMALL, "in_cuda")
    found = {trial.config.SIDE: trial for trial in results}
    assert results.frame().status.tolist() == ["compiled", "compiled", "refused"]
    assert [(each.status, each.method) for each in found.values()] == [("ok", "compile")] * 2 + [("refused", "compile")]
    assert "CUDA has no interpreter" in found[8].limit
    assert found[16].resources.threads == 256
    assert "4096 threads" in found[64].reason
    with pytest.raises(ValueError, match="in_cuda needs a GPU"):
        wb.linear(torch.ones(2, 8).bfloat16(), torch.ones(2, 8).bfloat16(), kernel="in_cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(("cell", "name"), [(TRITON, "mine"), (CUDA, "in_cuda")], ids=["triton", "cuda"])
def test_on_the_card_it_is_swept_compared_and_called(cell, name):
    kernel, problem = Notebook().run(cell)[name], wb.Problem(200, 264, 200)
    best = wb.sweep(problem, kernel).best
    assert best.speedup
    assert wb.compare(problem, kernel=name).best.config == best.config
    x, weight = (torch.randn(rows, 200, device="cuda").bfloat16() for rows in (200, 264))
    torch.testing.assert_close(wb.linear(x, weight, kernel=kernel), (x.float() @ weight.float().T).bfloat16())


@pytest.mark.parametrize(
    "cell",
    ["SCALE = tl.constexpr(2.0)", "@triton.jit\ndef finish(sums):\n    return sums * sums"],
    ids=["constant", "helper"],
)
def test_a_change_in_another_cell_gives_another_fingerprint_and_another_binary(cell):
    notebook = Notebook().run(TRITON)
    candidate = current_choice(SMALL, HOPPER, "mine")
    before, (launch,) = describe(SMALL, candidate, HOPPER)
    code = compiler.compiled(launch, HOPPER).code
    runner = LocalRunner(HOPPER, threading.Event())
    assert runner.fingerprint(SMALL, candidate) == before
    notebook.run(cell)
    after, (launch,) = describe(SMALL, candidate, HOPPER)
    assert after != before
    assert compiler.compiled(launch, HOPPER).code != code
    assert describe(SMALL, pickle.loads(pickle.dumps(candidate)), HOPPER)[0] == after
    other = wb.Problem(40, 48, 80, "bf16", device="cuda")
    assert runner.fingerprint(other, candidate) == before  # a sweep under way keeps the kernel that it began with


def test_running_the_cell_again_keeps_times_only_if_nothing_has_changed():
    notebook = Notebook().run(PYTHON)
    first = wb.sweep(WIDE, "plain").best
    assert first.config == {"slow": 0}
    notebook.run("# a remark\n" + PYTHON)
    assert wb.sweep(WIDE, "plain").best == first
    notebook.run(PYTHON.replace("PAUSE = 0.0", "PAUSE = 0.1"))
    assert wb.sweep(WIDE, "plain", {"slow": 0}).best.time_us > 1e5


def test_unasked_it_runs_only_the_code_and_the_layout_that_were_checked():
    notebook, cpu = Notebook().run(PYTHON), machine_of("cpu")
    fingerprint = describe(WIDE, Candidate(notebook["plain"], Config(slow=0)), cpu)[0]
    won = made_up(
        problem=WIDE, machine=cpu, kernel="plain", config=Config(slow=0), method="final", fingerprint=fingerprint
    )
    user_store().add([won])
    choice.forget()
    x, weight = torch.randn(2, 4104), torch.randn(2048, 4096)

    def ran(call, *args, **kwargs):
        call(*args, **kwargs)
        return wb.last_choice().kernel

    assert ran(wb.linear, x[:1, :4096].clone(), weight) == "plain"
    assert ran(wb.linear, x[:1, 1:4097], weight) == "pytorch"
    assert ran(wb.linear, x[:, :4096].clone(), weight) == "pytorch"
    assert ran(wb.matmul, x[:1, :4096].clone(), weight.T, alpha=2.0) == "pytorch"
    notebook.run(PYTHON.replace("0.05", "0.04"))
    assert ran(wb.linear, x[:1, :4096].clone(), weight) == "pytorch"
    user_store().add(
        [made_up(problem=WIDE, machine=cpu, kernel="other", method="final", measured_at=won.measured_at + 1)]
    )
    choice.forget()
    assert ran(wb.linear, x[:1, :4096].clone(), weight, kernel="plain") == "plain"
    assert wb.last_choice().config == {"slow": 0}  # its own best, though another's final came later


def test_a_sweep_of_all_kernels_takes_in_those_that_can_run():
    Notebook().run(TRITON).run(PYTHON)
    assert {each.kernel.name for each in candidates_of(WIDE, machine_of("cpu"), None, None)} == {"plain", "pytorch"}
    assert {"mine", "cuda_hopper"} <= {each.kernel.name for each in by_estimate(wb.Problem(64, 64, 64), HOPPER)[:6]}


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("None", "it returned None"),
        ("1 / 0", "broken raised ZeroDivisionError, on line 3"),
        ("wb.Launch('', (1,), (), threads=32)", "has 0 __global__ functions"),
        ("wb.Launch('__global__ void f() {}', (1,), (), threads=32)", 'declare it extern "C"'),
        ("wb.Launch('__global__ void f() {}', (1,), ())", "threads is 0"),
        ("wb.Launch('__global__ void f() {}', (1.5,), (), threads=32)", r"grid is \(1.5,\)"),
        ("wb.Launch(product, (1,), (args.x,))", "product takes 6 arguments, and got 1"),
    ],
)
def test_a_mistake_in_the_launches_is_named(returned, message):
    Notebook().run(TRITON).run(f"@wb.kernel('linear')\ndef broken(problem, args, config):\n    return {returned}")
    with pytest.raises(CompileError, match=message):
        wb.resources(SMALL, "broken")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("wb.kernel('conv')", "op is 'conv'"),
        ("@wb.kernel\ndef f(problem, args, config): ...", "op is <function"),
        ("wb.kernel('linear', [1])", r"space is \[1\]"),
        ("wb.kernel('linear', formats=['int9'])", "'int9'"),
        ("wb.kernel('linear')(product)", r"a function of \(problem, args, config\)"),
        ("@wb.kernel('linear')\ndef cuda_hopper(problem, args, config): ...", "another name"),
        (
            "import threading\nlock = threading.Lock()\n@wb.kernel('linear')\ndef f(p, a, c): return lock\n"
            "wb.sweep(wb.Problem(1, 1, 1, device='cpu'), f)",
            "kernel f runs in a worker process, and uses something that cannot be sent",
        ),
    ],
)
def test_a_bad_definition_is_named(cell, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Notebook().run(TRITON).run(cell)


@pytest.mark.parametrize(
    ("right", "misspelt", "words"),
    [
        ("tl.dot(a, b.T", "tl.dot(a, bb.T", "bb is not defined, on line 16: sums = tl.dot(a, bb.T, sums)"),
        ("sums * SCALE", "sum * SCALE", "sum is not defined, on line 2 of finish: return sum * SCALE"),
    ],
)
def test_a_misspelt_name_is_shown_with_its_line(right, misspelt, words):
    results = wb.sweep(SMALL, Notebook().run(TRITON.replace(right, misspelt))["mine"], wb.Space(BM=16))
    assert words in results._repr_html_()
