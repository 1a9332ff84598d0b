"""Measuring on the CPU: its peers, ceilings, timer and tables."""

import time
from importlib.util import find_spec
from itertools import pairwise

import pytest
import torch

import workbench as wb
from workbench.benchmarks import cpu
from workbench.core import Candidate, Config
from workbench.core.machine import machine_of
from workbench.measure import ceilings, op_harness, timer
from workbench.ops import linear
from workbench.selection.catalog import timed_peers

needs_onnx = pytest.mark.skipif(not (find_spec("onnx") and find_spec("onnxruntime")), reason="needs ONNX Runtime")


@needs_onnx
@pytest.mark.parametrize(
    ("x", "weight", "peers"),
    [
        ("fp32", "int4/g128/asym", {"torch_fp32", "onnxruntime"}),
        ("bf16", "int4/g32", {"torch_fp32", "torch_int4", "onnxruntime"}),
        ("int8/g128", "int4/g128/asym", {"torch_fp32", "onnxruntime"}),
        ("int8/row", "int8/g64/asym", {"torch_fp32", "onnxruntime"}),
        ("fp32", "int2/g128/asym", {"torch_fp32", "onnxruntime"}),
        ("fp32", "int3/g128", {"torch_fp32"}),
    ],
)
def test_every_peer_computes_the_same_product(x, weight, peers):
    problem = wb.Problem(3, 48, 384, x, weight, bias=True, activation="relu", device="cpu")
    found, checker = timed_peers(problem, machine_of("cpu")), op_harness.OpHarness(problem)
    assert {peer.name for peer in found} == peers
    assert [checker._enter(Candidate(peer, Config()), 1)[0].reason for peer in found] == [""] * len(found)


def test_a_gated_batch_meets_a_weight_that_was_dequantized_beforehand():
    problem, machine = (
        wb.Problem(3, 8, 64, "fp32", "int4/g32", op="gated_linear", batch=2, device="cpu"),
        machine_of("cpu"),
    )
    (peer,), args = timed_peers(problem, machine), linear.inputs(problem, machine, "cpu")
    gate, up = peer.bare(problem, args)().chunk(2, -1)
    torch.testing.assert_close(gate * up, linear.compute(problem, args, torch.float32))


def test_a_live_sweep_has_peers_and_ceilings_and_calls_then_use_its_winner():
    problem = wb.Problem(2, 1024, 2048, "fp32", "int4/g128/asym", device="cpu")
    results = wb.sweep(problem, "cpu_generated", {"block_k": [128, 1024], "threads": [0, 1]})
    assert [trial.status for trial in results] == ["ok"] * 4
    assert results.best.speedup
    assert results.best.error < 1e-5
    assert ("noisy" if results.best.noisy else "measured") in results.best.limit
    assert set(results.frame().threads) == {0, 1}
    assert results.frame().ceiling_gbs.between(0.5, 2000).all()
    wb.linear(torch.randn(2, 2048), wb.quantize(torch.randn(1024, 2048), problem.weight))
    assert wb.last_choice().source == "tuned here"


@pytest.mark.parametrize(("crowded_for", "found", "at_most"), [(0, 0.003, 0.05), (0.5, 0.003, 0.6), (60, 0.006, 1.1)])
def test_the_ceiling_waits_a_while_for_threads_that_share_a_core(crowded_for, found, at_most):
    spent = []

    def seconds(name):
        spent.append(0.006 if name == "multiply" and sum(spent) < crowded_for else 0.003)
        return spent[-1]

    assert ceilings._on_own_cores(seconds) == found
    assert sum(spent) < at_most


def test_contenders_never_meet_a_copy_twice_running_and_pools_get_a_rest(monkeypatch):
    log = []
    monkeypatch.setattr(time, "sleep", lambda seconds: log.append("rest"))
    ours = timer.Rotation([lambda copy=copy: log.append(copy) for copy in range(3)])
    other = timer.Rotation(ours.calls, ours.cursor)
    peer = timer.Rotation([lambda: log.append("peer")], own_threads=True)
    timer.take_turns([ours, other, peer], timer.Method("test", 3, 1, 0), on_gpu=False)
    copies = [entry for entry in log if isinstance(entry, int)]
    assert copies == [place % 3 for place in range(len(copies))]
    neighbours = {(type(a), b) for pair in pairwise(log) for a, b in (pair, pair[::-1])}
    assert (int, "rest") in neighbours
    assert (int, "peer") not in neighbours


@needs_onnx
@pytest.mark.slow
def test_the_tables_check_what_they_time(monkeypatch):
    monkeypatch.setattr(cpu, "copies_wanted", lambda *_: 2)
    monkeypatch.setattr(cpu, "COMPARE", timer.Method("test", 1, 1, 0))
    lines = list(cpu.against_onnxruntime("int8/g128", n=64, k=1024))
    assert [line.problem.m for line in lines if line.time_us > 0 and line.peer_us > 0] == [1, 16, 128]
    _, times = next(cpu.by_instruction_set(n=64, k=1024))
    assert (list(times)[-1], wb.last_choice().config["vector_bits"]) == ("any processor", 128)
    monkeypatch.setattr(cpu, "linear", lambda *operands: wb.linear(*operands) * 1.0001)
    with pytest.raises(RuntimeError, match="relative error"):
        next(cpu.against_int4(n=64, k=1024))
