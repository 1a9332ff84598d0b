import math

import pytest
import torch
from torch.autograd import forward_ad

import workbench as wb
from tests.support.ops import plain_attention


def half(*shape, device="cpu", **more):
    return torch.randn(shape, device=device, dtype=torch.float16, **more)


Q = half(1, 4, 5, 16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": Q.float()}, TypeError, "q "),
        ({"k": Q.bfloat16()}, TypeError, "k "),
        ({"v": Q.tolist()}, TypeError, "v "),
        ({"q": Q[0]}, ValueError, r"q has shape \(4, 5, 16\)"),
        ({"k": Q[:, :3], "v": Q[:, :3]}, ValueError, "a divisor of 4"),
        ({"v": Q[:, :, :4]}, ValueError, "v has shape"),
        (dict.fromkeys("qkv", half(1, 1, 1, 264)), ValueError, "from 1 to 256"),
        ({"causal": 1}, TypeError, "causal is a int"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"scale": torch.ones(())}, TypeError, "scale is a Tensor"),
        ({"kernel": "triton_gram"}, ValueError, "computes gram, not attention"),
        ({"kernel": "pytorch", "config": {"block m": 64}}, ValueError, "config has the knob 'block m'"),
        ({"kernel": "pytorch", "config": {1: 64}}, ValueError, "config has the knob 1"),
    ],
)
def test_attention_names_what_is_wrong(change, error, message):
    with pytest.raises(error, match=message):
        wb.attention(**dict.fromkeys("qkv", Q) | change)


@pytest.mark.parametrize(
    ("x", "triangular", "error", "message"),
    [
        (torch.ones(3), None, ValueError, "must be a matrix"),
        (torch.ones(3, 2), "lower", ValueError, "must be a square matrix"),
        (torch.ones(2, 2), "L", ValueError, "triangular is 'L'"),
        (torch.ones(2, 2, dtype=torch.int8), None, TypeError, "x "),
    ],
)
def test_gram_names_what_is_wrong(x, triangular, error, message):
    with pytest.raises(error, match=message):
        wb.gram(x, triangular=triangular)


@pytest.mark.parametrize(("sequences", "m", "n"), [(0, 1, 3), (2, 0, 3), (2, 3, 0), (2, 1, 0)])
def test_nothing_to_attend_to_gives_zeros(device, sequences, m, n):
    q, k = (half(sequences, heads, rows, 16, device=device, requires_grad=True) for heads, rows in ((4, m), (2, n)))
    out = wb.attention(q, k, k)
    out.sum().backward()
    assert all(torch.equal(found, torch.zeros_like(like)) for found, like in ((out, q), (q.grad, q), (k.grad, k)))


@pytest.mark.parametrize("size", [300, 30_000])
def test_the_weights_of_large_equal_scores_add_to_one(size):
    q, v = torch.full_like(Q, size), torch.ones_like(Q)
    assert torch.equal(wb.attention(q, q, v, causal=True), v)


def test_the_gram_of_no_rows_is_zeros(device):
    assert torch.equal(wb.gram(half(2, 0, 3, device=device)), half(2, 3, 3, device=device).zero_())


def test_one_token_of_grouped_heads(device):
    q, k, v = half(2, 1, 8, 64, device=device).transpose(1, 2), *half(2, 2, 2, 300, 64, device=device)
    found = wb.attention(q, k, v, causal=True)
    torch.testing.assert_close(found.double(), plain_attention(q, k, v, True, 1 / 8), atol=1e-3, rtol=0)


@pytest.mark.parametrize("triangular", [None, "lower", "upper"])
def test_grams_gradient(device, triangular):
    x = torch.randn(2, 4, 4, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: wb.gram(x, triangular=triangular), x)


def test_both_compile_whole_with_their_gradients(device):
    def loss(q, k):
        return wb.gram(wb.attention(q, k, k, causal=True, scale=0.2)).float().square().sum()

    given = half(1, 4, 9, 16, device=device, requires_grad=True), half(1, 2, 20, 16, device=device, requires_grad=True)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    found, wanted = (torch.autograd.grad(each(*given), given) for each in (compiled, loss))
    assert all(map(torch.equal, found, wanted))


def test_meta_tensors_give_shapes():
    q, k = half(2, 4, 1, 16, device="meta"), half(2, 2, 7, 16, device="meta")
    assert (wb.attention(q, k, k).shape, wb.gram(k).shape) == (q.shape, (2, 2, 16, 16))


@pytest.mark.parametrize("call", [wb.gram, lambda q: wb.attention(q, Q, Q)])
def test_a_tangent_is_an_error_and_is_not_dropped(call):
    with forward_ad.dual_level(), pytest.raises(Exception, match="forward-mode"):
        call(forward_ad.make_dual(Q, torch.ones_like(Q)))
