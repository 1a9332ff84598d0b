"""Streams, graphs, threads, memory and sheer size."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import workbench as wb
from tests.support.cases import assert_right
from tests.support.targets import takers
from workbench.core.machine import machine_of
from workbench.ops import linear
from workbench.selection.catalog import catalog, timed_peers

pytestmark = pytest.mark.gpu

OURS = [pytest.param(name, marks=marks) for name, _, marks in takers(wb.Problem(64, 64, 64)) if marks]
CHOICES = [
    *(pytest.param({"kernel": each.values[0]}, marks=each.marks, id=each.values[0]) for each in OURS),
    pytest.param({"kernel": "triton_portable", "config": {"split_k": 8}}, id="triton-split"),
    pytest.param({"kernel": "cuda_hopper", "config": {"split_k": 8}}, marks=pytest.mark.hopper, id="workspace"),
    pytest.param({"kernel": "cuda_hopper", "config": {"cluster_k": 8}}, marks=pytest.mark.hopper, id="cluster"),
]


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def seeded_and_tidy():
    torch.manual_seed(0)
    yield
    gc.collect()  # an old graph that is collected during a later capture breaks it
    torch.cuda.empty_cache()


@pytest.mark.parametrize("choice", CHOICES)
def test_it_follows_the_current_stream(choice):
    x, weight, later = normal(1, 7168), normal(1024, 7168), normal(1, 7168)
    expected = wb.linear(later, weight, **choice)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = wb.linear(x.copy_(later), weight, **choice)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("choice", CHOICES)
def test_a_first_call_can_be_captured_and_replays_follow_the_input(choice):
    x, weight = normal(2, 7168), normal(1032, 7168)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = wb.linear(x, weight, **choice)
    wb.linear(normal(64, 7168), weight, **choice)
    x.normal_()
    for _ in range(100):
        graph.replay()
    assert_right(out, x, weight)
    assert torch.equal(out, wb.linear(x, weight, **choice))


@pytest.mark.parametrize("choice", CHOICES)
def test_threads_on_their_own_streams_share_nothing(choice):
    weight, inputs = normal(1024, 7168), [normal(1, 7168) for _ in range(2)]
    expected = [wb.linear(x, weight, **choice) for x in inputs]
    torch.cuda.synchronize()

    def repeat(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [wb.linear(x, weight, **choice) for _ in range(200)]

    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(repeat, inputs))
    torch.cuda.synchronize()
    assert all(torch.equal(out, right) for outs, right in zip(found, expected, strict=True) for out in outs)


def test_a_new_thread_needs_no_other_cuda_call_first():
    x, out = normal(64, 64), normal(64, 64)
    expected = wb.linear(x, x, out=torch.empty_like(out))
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(wb.linear, x, x, out=out).result(), expected)


@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("size", [1024, 1001])
def test_overlapped_launches_wait_for_their_inputs(choice, size):
    """Each product reads, as either operand, what the one before it wrote, and overwrites what that one read."""
    shuffle = torch.eye(size, device="cuda", dtype=torch.bfloat16).roll(1, 0)
    start = normal(size, size)
    a, b = start.clone(), torch.empty_like(start)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(20):
            wb.matmul(shuffle, a, out=b, **choice)
            wb.matmul(b, shuffle, out=a, **choice)
    graph.replay()
    assert torch.equal(a, start.roll((20, -20), (0, 1)))


@pytest.mark.parametrize("kernel", OURS)
@pytest.mark.parametrize(
    ("a", "b"),
    [((2**24 + 70, 136), (136, 16)), ((2**24 + 70, 9), (9, 131)), ((70_000, 128, 256), (70_000, 256, 8))],
    ids=["input", "unaligned-output", "batch"],
)
def test_offsets_past_32_bits_and_grids_past_16(kernel, a, b):
    a, b = normal(*a), normal(*b)
    out = wb.matmul(a, b, kernel=kernel)
    for part in (slice(0, 100), slice(-100, None)):
        assert_right(out[part], a[part], (b[part] if b.dim() == 3 else b).mT)


def peak_extra_bytes(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = call()
    return torch.cuda.max_memory_allocated() - before - out.nbytes


def test_it_allocates_at_most_one_copy_of_what_it_realigns():
    a, b = normal(4, 1, 1024, 512), normal(1, 4, 512, 1024)
    assert peak_extra_bytes(lambda: wb.matmul(a, b)) == 0
    shifted = normal(a.numel() + 1)[1:].view(a.shape)
    assert peak_extra_bytes(lambda: wb.matmul(shifted, b)) <= a.nbytes


@pytest.mark.parametrize(
    "terms", [{}, {"bias": True, "activation": "relu"}, {"out": "fp32"}, {"residual": True}], ids=str
)
@pytest.mark.parametrize("batch", [1, 3])
def test_the_peer_computes_the_same_op(terms, batch):
    problem = wb.Problem(40, 48, 64, batch=batch, **terms)
    args = linear.inputs(problem, machine_of("cuda"), "cuda")
    (launch,) = catalog()["cublas"].launches(problem, args, {})
    launch.function(*launch.args)
    assert not linear.expected(problem, args).judge(args, peer=True)[1]


@pytest.mark.hopper
@pytest.mark.parametrize("formats", [("bf16",), ("e4m3",), ("e4m3/row",), ("e4m3/g128", "e4m3/128x128")], ids=str)
def test_the_gated_peers_compute_the_same_op(formats):
    problem, machine = wb.Problem(6, 128, 512, *formats, op="gated_linear", activation="silu"), machine_of("cuda")
    args, (peer,) = linear.inputs(problem, machine, "cuda"), timed_peers(problem, machine)
    (launch,) = peer.launches(problem, args, {})
    with torch.compiler.set_stance("force_eager"):
        launch.function(*launch.args)
    assert peer.name != "pytorch"
    assert not linear.expected(problem, args).judge(args, peer=True)[1]
