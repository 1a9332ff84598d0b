"""Streams, graphs and timing. These stay out of tests/kernels, which must run with no caching allocator."""

import pytest
import torch

import workbench as wb
from tests.support.ops import plain_attention
from tests.support.targets import takers
from workbench.benchmarks import kernels
from workbench.functional import dispatch
from workbench.ops import attention
from workbench.selection import buckets

from .test_on_the_card import normal, seeded_and_tidy  # noqa: F401

pytestmark = pytest.mark.gpu


def attend(x, kernel):
    return wb.attention(x, x, x, causal=True, kernel=kernel)


def square(x, kernel):
    return wb.gram(x, kernel=kernel)


# Each result has its operand's shape.
each_kernel = pytest.mark.parametrize(
    ("call", "shape", "kernel"),
    [
        pytest.param(call, shape, name, marks=marks, id=name)
        for call, shape, problem in [
            (attend, (2, 4, 300, 64), wb.Problem(300, 300, 64, op="attention")),
            (square, (520, 520), wb.Problem(520, 520, op="gram")),
        ]
        for name, _, marks in takers(problem)
        if marks
    ],
)


@each_kernel
def test_it_follows_the_current_stream(call, shape, kernel):
    x, later = normal(*shape), normal(*shape)
    expected = call(later, kernel)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = call(x.copy_(later), kernel)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@each_kernel
def test_first_calls_can_be_captured_and_each_waits_for_the_one_before(call, shape, kernel):
    x = normal(*shape)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call(call(call(x, kernel), kernel), kernel)
    for _ in range(2):
        expected = x.normal_()
        graph.replay()
        for _ in range(3):
            torch.cuda.synchronize()
            expected = call(expected, kernel)
        assert torch.equal(out, expected)


def test_a_first_call_of_the_default_kernel_can_be_captured():
    q, k, v = (torch.randn(2, 2, length, 32, device="cuda").half() for length in (77, 99, 99))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = wb.attention(q, k, v)
    for _ in range(2):
        q.normal_()
        graph.replay()
        assert torch.equal(out, wb.attention(q, k, v))


def test_both_peers_pass_the_check_and_are_timed():
    options = {"causal": True, "group": 2}
    problems = [wb.Problem(256, 256, 64, op=op, batch=64, options=options) for op in attention.SIGNATURES]
    for comparison in kernels.measure([kernels.Table("", problems)])[0]:
        assert [(trial.ours, trial.status) for trial in comparison] == [(True, "ok"), (False, "ok"), (False, "ok")]


def test_a_single_key_is_timed_against_flash():
    (trial,) = wb.compare(wb.Problem(1, 1, 128, op="attention", batch=128, options={"causal": True}))
    assert (trial.status, trial.peer) == ("ok", "torch_flash")


def test_attention_is_right_as_its_cache_grows():
    q, cache = (torch.randn(2, heads, length, 64, device="cuda").half() for heads, length in ((8, 1), (2, 1200)))
    for n in range(3, 1200, 41):
        keys = cache[:, :, :n]
        right = plain_attention(q, keys, keys, False, 64**-0.5)
        torch.testing.assert_close(wb.attention(q, keys, keys).double(), right, atol=2e-3, rtol=2e-3)
    assert wb.last_choice().source.startswith("shared with")


@pytest.mark.parametrize(("queries", "causal"), [(1, False), (5, True)])
def test_growing_keys_share_a_plan_whatever_their_strides(monkeypatch, queries, causal):
    monkeypatch.setattr(buckets, "SPECIALIZED", 0)
    q, k, v = normal(2, 6, queries, 64), normal(2, 2, 1100, 64), normal(2, 1100, 2, 64).transpose(1, 2)
    for n in (1099, 1025, 1023, 700, 513, 3):
        k[:, :, n:] = v[:, :, n:] = torch.nan
        for keys, values in ((k[:, :, :n], v[:, :, :n]), (k[:, :, :n].contiguous(), v[:, :, :n].contiguous())):
            out = wb.attention(q, keys, values, causal=causal)
            assert wb.last_choice().source.startswith("shared with")
            torch.testing.assert_close(out.double(), plain_attention(q, keys, values, causal, 1 / 8), atol=0.02, rtol=0)
    monkeypatch.setattr(dispatch, "Plan", None)
    assert wb.attention(q, k[:, :, :600], v[:, :, :600], causal=causal).shape == q.shape
