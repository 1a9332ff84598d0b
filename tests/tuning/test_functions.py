"""Sweeps of a function that has its own launcher."""

import pickle
import subprocess
import sys

import pytest
import torch
from triton.backends.nvidia.compiler import get_ptxas_version

import workbench as wb
from tests.support.cells import Notebook
from workbench.backends.python_code import packed
from workbench.backends.triton import compiler as triton_compiler
from workbench.backends.triton import private
from workbench.core.machine import chip_machine
from workbench.measure.function_harness import Case
from workbench.ops.function import Truth
from workbench.store.trials import user_store

SOFTMAX = """
def clear(args):
    args["out"].zero_()

@triton.autotune([triton.Config({"BLOCK": size}, num_warps=2, pre_hook=clear) for size in (64, 128, 256)], key=["n"])
@triton.jit
def softmax_rows(x, out, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * n + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < n
    powers = tl.exp(tl.load(x + places, inside, -float("inf")).to(tl.float32))
    tl.store(out + places, tl.load(out + places, inside) + powers / tl.sum(powers), inside)

def softmax(x):
    out = torch.empty_like(x)
    softmax_rows[(len(x),)](x, out, x.shape[1])
    return out
"""
SCALE = """
@triton.jit
def scale_all(x, n, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places, places < n)
    tl.store(x + places, values * values + values, places < n)

def scale(x):
    scale_all[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, x.numel(), 64)
"""
WRAPPERS = """
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        scale(x)

class Scaler(torch.nn.Module):
    def forward(self, x):
        scale(x)

def passing_on(x, **meta):
    scale_all[(triton.cdiv(x.numel(), meta["BLOCK"]),)](x, x.numel(), **meta)

wrappers = {"apply": Scale.apply, "module": Scaler(), "decorator": lambda *a, **k: scale(*a, **k), "meta": passing_on}
"""
IN_PYTHON = """
calls = []

def cumulate(x, mode):
    assert mode != 1, "not that one"
    if mode == 2:
        return torch.empty_like(x)  # where the last result lay
    if mode == 3:
        ctypes.string_at(0)
    if mode == 4:
        return x.cumsum(0)
    if mode == 5:
        return x.no_such_thing
    if mode == 6:
        time.sleep(0.1)
    if mode == 7:
        calls.append(mode)
        return x.cumsum(1) * (1 + (len(calls) > 1))
    return x.cumsum(1)
"""


def test_any_function_is_checked_timed_stored_and_its_faults_are_named(tmp_path, monkeypatch):
    notebook = Notebook().run(IN_PYTHON)
    options = {"inputs": lambda: torch.randn(512, 512), "reference": lambda x: x.cumsum(1)}
    results = wb.sweep_function(notebook["cumulate"], {"mode": range(8)}, **options)
    found = {trial.config.mode: trial for trial in results}
    statuses = ["ok", "refused", "wrong", "crashed", "wrong", "crashed", "ok", "wrong"]
    assert [found[mode].status for mode in range(8)] == statuses
    assert "is nan" in found[2].reason
    assert "AttributeError" in found[5].reason
    assert "on a repeat" in found[7].reason
    assert (results.best.config, results.best.peer) == ({"mode": 0}, "reference")
    assert found[6].speedup < results.best.speedup
    rounds = [len(trial.times_us) for trial in user_store().trials(found[6].machine.name, "sweep", found[6].problem)]
    assert (rounds[0], rounds[6]) == (10, 3)  # the slow one is dropped early
    assert set(results.frame().problem) == {"cumulate(fp32[512, 512])"}
    assert "not that one" in results._repr_html_()
    assert not wb.export_tuned(tmp_path / "tuned.json").trials
    with monkeypatch.context() as patched:
        patched.setattr(subprocess, "Popen", None)  # all is stored, so no worker may start
        assert wb.sweep_function(notebook["cumulate"], {"mode": range(8)}, **options).best == results.best
    notebook.run(IN_PYTHON.replace("    return x.cumsum(1)\n", "    return x.cumsum(1) + 1\n"))
    assert [trial.status for trial in wb.sweep_function(notebook["cumulate"], {"mode": 0}, **options)] == ["wrong"]


def test_an_autotuned_launcher_gives_its_own_space_and_keeps_its_hooks(device):
    results = wb.sweep_function(
        Notebook().run(SOFTMAX)["softmax"],
        inputs=lambda: torch.randn(8, 100, device=device).half(),
        reference=lambda x: x.softmax(1),
    )
    assert {trial.config.BLOCK: trial.status for trial in results} == {64: "wrong", 128: "ok", 256: "ok"}
    assert all(trial.resources.threads == 64 for trial in results)
    assert bool(results.best.speedup) == (device == "cuda")


def test_knobs_are_forced_on_a_launcher_that_has_none_and_works_in_place_on_copies(device):
    users = torch.randn(100, device=device).bfloat16()
    before = users.clone()
    results = wb.sweep_function(
        Notebook().run(SCALE)["scale"],
        wb.Space(BLOCK=[32, 48], num_warps=1),
        inputs=lambda: users,
        reference=lambda x: x * x + x,
    )
    assert {trial.config.BLOCK: trial.status for trial in results} == {32: "ok", 48: "compile_error"}
    assert results.best.resources.threads == 32
    assert torch.equal(users, before)


@pytest.mark.parametrize("wrapper", ["apply", "module", "decorator", "meta"])
def test_knobs_reach_the_kernel_through_what_takes_any_keyword(wrapper):
    function = Notebook().run(SCALE + WRAPPERS)["wrappers"][wrapper]
    call = Case(function, tuple, print, None).bound({"BLOCK": 32, "num_warps": 1})
    (request,) = private.requests_of(lambda: call(torch.ones(100)), chip_machine("sm_90"))
    assert (list(request.constants.values()), request.options["num_warps"]) == ([32], 1)


def test_what_is_compiled_ahead_is_what_the_jit_of_another_process_asks_for(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    get_ptxas_version.cache_clear()  # part of Triton's key; an earlier torch.compile may have chosen another ptxas
    notebook, hopper = Notebook().run(SCALE), chip_machine("sm_90")
    requests = private.requests_of(lambda: notebook["scale"](torch.ones(100)), hopper)
    triton_compiler.precompile(pickle.loads(packed(requests, "requests")), hopper)
    script = """
import pickle, sys, torch, triton
from workbench.backends.triton.private import absent_card
triton.runtime.driver.set_active(absent_card(90))
triton.knobs.compilation.listener = lambda cache_hit, **_: print(cache_hit)
pickle.load(sys.stdin.buffer).warmup(torch.ones(100), 100, 64, grid=(1,))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], input=packed(notebook["scale_all"], "it")) == b"True\n"
    )


@pytest.mark.gpu
def test_on_the_card_a_launch_that_misses_the_graph_is_wrong_and_a_wait_is_refused():
    def double(x, mode):
        import cupy

        out = torch.empty_like(x)
        text = 'extern "C" __global__ void f(float* x, float* y) { y[blockIdx.x] = 2 * x[blockIdx.x]; }'
        stream = cupy.cuda.Stream.null if mode == 1 else None
        cupy.RawKernel(text, "f")((x.numel(),), (1,), (x.data_ptr(), out.data_ptr()), stream=stream)
        return out * float(x[0] == x[0]) if mode == 2 else out

    options = {"inputs": lambda: torch.randn(4096, device="cuda"), "reference": lambda x: 2 * x}
    statuses = {trial.config.mode: trial.status for trial in wb.sweep_function(double, {"mode": range(3)}, **options)}
    assert statuses == {0: "ok", 1: "wrong", 2: "refused"}


def judged(output, exact, plain=None, tolerance=None):
    return Truth([exact], [exact.to(output.dtype) if plain is None else plain], tolerance).judge([output])[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_the_check_allows_rounding_and_nothing_more_at_any_scale(dtype, scale):
    exact = scale * torch.randn(64, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    step = max(torch.finfo(dtype).eps, 2**-21)
    assert not judged(exact.to(dtype), exact)
    assert judged((exact * (1 + 4 * step)).to(dtype), exact)
    assert not judged((exact * (1 + 4 * step)).to(dtype), exact, tolerance=8 * step)
    for spoiled in (exact[3, 5] + 16 * step * scale, torch.nan, torch.inf):
        output = exact.to(dtype)
        output[3, 5] = spoiled
        assert "1 of 4096 values are wrong; [3, 5]" in judged(output, exact)


def test_the_check_takes_infinities_whole_numbers_and_a_reference_that_rounds_badly():
    exact = torch.tensor([1.0, -torch.inf, torch.nan], dtype=torch.float64)
    assert not judged(exact.float(), exact)
    assert judged(exact.float().abs(), exact)
    assert not judged(exact.float() * 1.002, exact, exact.float() * 1.001)
    assert not judged(torch.tensor([2**60]), torch.tensor([2**60]))
    assert judged(torch.tensor([2**60 + 1]), torch.tensor([2**60]))
    assert "shapes" in judged(torch.ones(2, 1), torch.ones(2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"function": 3}, "function is a int"),
        ({"inputs": (torch.ones(1),)}, "inputs is a tuple"),
        ({"inputs": lambda: 3}, r"inputs gave \(3\)"),
        ({"space": None}, "give a wb.Space"),
        ({"space": {"size": 1}}, "the knob 'size'"),
        ({"tolerance": -1}, "tolerance is -1"),
    ],
)
def test_bad_input_is_named(changes, message):
    usual = {"function": lambda x, a: x, "space": {"a": 1}, "inputs": lambda: torch.ones(1), "reference": abs}
    with pytest.raises((ValueError, TypeError), match=message):
        wb.sweep_function(**usual | changes)


def test_an_argument_that_the_reference_changes_is_checked_beside_its_result():
    def add_and_norm(x, residual, updates=1):
        total = residual.add_(x) if updates else residual + x
        return total / total.norm()

    inputs = lambda: (torch.randn(512, 512), torch.randn(512, 512))  # noqa: E731
    results = wb.sweep_function(add_and_norm, {"updates": [1, 0]}, inputs=inputs, reference=add_and_norm)
    assert {trial.config.updates: trial.status for trial in results} == {1: "ok", 0: "wrong"}
