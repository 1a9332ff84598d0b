"""wb.matmul and wb.linear as a user calls them."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.support.cases import assert_right


def integers(shape, device="cpu", seed=0):
    """Small whole numbers, so that every sum is exact and any difference is a fault."""
    values = torch.randint(-3, 4, tuple(shape), generator=torch.Generator().manual_seed(seed))
    return values.to(device, torch.float16)


@st.composite
def strided(draw, shape):
    """A function from a device to a tensor of this shape, its axes permuted, stepped and shifted in memory."""
    order = draw(st.permutations(range(len(shape))))
    step, shift, seed = draw(st.integers(1, 2)), draw(st.integers(0, 1)), draw(st.integers(0, 99))

    def make(device):
        whole = integers([shape[axis] * step + shift for axis in order], device, seed)
        return whole[(slice(shift, None, step),) * len(shape)].permute([order.index(i) for i in range(len(shape))])

    return make


@st.composite
def matmul_operands(draw):
    m, n, k = (draw(st.sampled_from([0, 1, 1, 2, 3, 8, 9])) for _ in range(3))
    batch = draw(st.lists(st.integers(1, 3), max_size=4))

    def shape(matrix):
        if draw(st.integers(0, 5)) == 0:
            return [k]
        return [draw(st.sampled_from([size, size, 1])) for size in batch[draw(st.integers(0, len(batch))) :]] + matrix

    a, b = shape([m, k]), shape([k, n])
    out = list((torch.empty(a) @ torch.empty(b)).shape)
    c = [draw(st.sampled_from([size, 1])) for size in out[draw(st.integers(0, len(out))) :]]
    return [draw(strided(each)) for each in (a, b, c, out)]


@given(matmul_operands(), st.booleans(), st.booleans())
def test_matmul_equals_torch_on_any_shapes_and_strides(device, makers, into_out, through_op):
    a, b, c, out = (make(device) for make in makers)
    expected = (2 * (a.double() @ b.double()) - c).half()
    a.requires_grad_(through_op and not into_out)
    result = wb.matmul(a, b, alpha=2, beta=-1, c=c, out=out if into_out else None)
    assert torch.equal(result, expected)
    assert result is out or result.is_contiguous()


def test_linear_takes_any_leading_axes(device):
    x, weight, bias = integers((2, 8, 16), device)[:, 3:], integers((24, 16), device), integers((24,), device)
    for rows in (x, x[0], x[0, 0], x[None, :, None]):
        assert torch.equal(wb.linear(rows, weight, bias), (rows.double() @ weight.double().T + bias).half())


def test_no_terms_give_the_activated_bias_and_no_rows_give_nothing(device):
    bias = integers((5,), device)
    out = wb.linear(integers((3, 0), device), integers((5, 0), device), bias, activation="relu")
    assert torch.equal(out, bias.relu().expand(3, 5))
    assert wb.linear(integers((0, 0), device), integers((0, 0), device), out=integers((0, 0), device)).numel() == 0
    assert wb.linear(integers((0, 8), device), integers((5, 8), device), bias).shape == (0, 5)


def test_a_shifted_view_after_an_aligned_one_of_the_same_shape(device):
    buffer, weight = integers((64 * 64 + 8,), device), integers((64, 64), device)
    for start in (0, 1, 8, 4):
        x = buffer[start : start + 64 * 64].view(64, 64)
        assert torch.equal(wb.linear(x, weight), (x.double() @ weight.double().T).half())


def test_an_output_that_overlaps_an_input_is_right(device):
    for overlapping in (lambda a, b, c: a, lambda a, b, c: b.T, lambda a, b, c: c.T):
        a, b, c = (integers((136, 136), device, seed) for seed in range(3))
        expected = (a.double() @ b.double() + c).half()
        assert torch.equal(wb.matmul(a, b, beta=1, c=c, out=overlapping(a, b, c)), expected)


def test_beta_zero_ignores_c(device):
    a = integers((4, 4), device)
    assert wb.matmul(a, a, c=torch.full_like(a, torch.nan)).isfinite().all()


def test_each_call_has_its_own_alpha(device):
    a = integers((8, 8), device)
    for alpha in (1, 0.5, -2):
        assert torch.equal(wb.matmul(a, a, alpha=alpha), (alpha * a.double() @ a.double()).half())


def test_a_lazily_negated_view_keeps_its_sign():
    a = torch.complex(torch.ones(2, 2), torch.ones(2, 2)).conj().imag
    assert torch.equal(wb.matmul(a, torch.eye(2)), -torch.ones(2, 2))


def test_autocast_does_not_narrow_fp32(device):
    torch.manual_seed(0)
    a = torch.randn(32, 32, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = wb.matmul(a, a)
    assert_right(out, a, a.T)


def test_the_user_can_see_what_ran(device):
    wb.matmul(integers((8, 8), device), integers((8, 8), device))
    assert wb.last_choice().ours == (device == "cuda")
    assert (wb.last_choice().source == "no kernel of ours applies") == (device == "cpu")


X, W = torch.ones(3, 4), torch.ones(5, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: wb.linear(X.tolist(), W), TypeError, "x is a list; it must be a torch.Tensor"),
        (lambda: wb.linear(X, None), TypeError, "weight is a NoneType"),
        (lambda: wb.linear(X, W.half()), TypeError, "weight has dtype torch.float16 and x has torch.float32"),
        (lambda: wb.linear(X.double(), W.double()), TypeError, "x has dtype torch.float64; it must be float16"),
        (lambda: wb.linear(X, W.to_sparse()), TypeError, "weight is a sparse"),
        (lambda: wb.linear(X, W.to("meta")), ValueError, "weight is on meta and x on cpu"),
        (lambda: wb.linear(X, W.T), ValueError, r"weight has shape \(4, 5\).*must be \[N, 4\]"),
        (lambda: wb.linear(X, W, torch.ones(4)), ValueError, r"bias has shape \(4,\); it must have shape \(5,\)"),
        (lambda: wb.linear(X, W, residual=X), ValueError, r"residual has shape \(3, 4\)"),
        (
            lambda: wb.linear(X, W, activation="tanh"),
            ValueError,
            "activation is 'tanh'; it must be one of None, 'relu'",
        ),
        (lambda: wb.linear(X, W, activation=["relu"]), ValueError, "activation is"),
        (lambda: wb.linear(X, W, accumulate="quick"), ValueError, "accumulate is 'quick'"),
        (lambda: wb.linear(X, W, out=X), ValueError, r"out has shape \(3, 4\); it must have shape \(3, 5\)"),
        (lambda: wb.linear(X, W, out=torch.ones(5).expand(3, 5)), ValueError, "elements may share memory"),
        (lambda: wb.linear(X, W, out_dtype=torch.int32), TypeError, "out_dtype is torch.int32"),
        (lambda: wb.linear(X, W, kernel="fastest"), ValueError, "kernel is 'fastest'; it must be one of .*cuda_hopper"),
        (
            lambda: wb.linear(X, W, kernel="cuda_tiled"),
            ValueError,
            "needs a GPU of sm_75 or later, and this is the CPU",
        ),
        (lambda: wb.linear(X, W, config={"block_m": 64}), ValueError, "kernel is None"),
        (lambda: wb.linear(X, W, kernel="pytorch", config=64), TypeError, "config is 64"),
        (lambda: wb.matmul(X, W), ValueError, "a's last size, 4, must equal b's 5"),
        (lambda: wb.matmul(X.expand(2, 3, 4), W.T.expand(3, 4, 5)), ValueError, "batch axes must broadcast"),
        (lambda: wb.matmul(X[0, 0], W), ValueError, "a has no axes"),
        (lambda: wb.matmul(X, W.T, beta=1), ValueError, "beta is 1, but c is None"),
        (lambda: wb.matmul(X, W.T, alpha="2"), TypeError, "alpha is a str"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_importing_loads_nothing_heavy_a_first_use_can_be_compiled_and_a_call_loads_only_the_engine():
    script = """
import sys
import workbench as wb
assert not {"torch", "triton", "cupy", "pandas", "plotly"} & set(sys.modules)
import torch
assert torch.compile(lambda a: wb.matmul(a, a), fullgraph=True, backend="eager")(torch.ones(2, 2)).sum() == 8
wb.linear(torch.ones(2, 64), wb.quantize(torch.ones(2, 64), "int4/g32"))
assert not {"cupy", "pandas", "plotly", "ipywidgets", "kernels"} & set(sys.modules)
engine = {"formats", "core", "backends", "ops", "kernels", "store", "selection", "functional"}
assert {name.split(".")[1] for name in sys.modules if name.startswith("workbench.")} == engine
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize("format", [None, "int4/g128"])
def test_a_layer_is_right_at_every_m_also_where_it_shares_a_buckets_binary(device, format):
    x, weight = (torch.randn(rows, 256, device=device).bfloat16() for rows in (300, 200))
    operand = wb.quantize(weight, format) if format else weight
    right, sources = x.float() @ (operand.dequantize(torch.float32) if format else weight.float()).T, set()
    for m in [*range(1, 24), *range(24, 300, 23)]:
        assert (wb.linear(x[:m], operand) - right[:m]).norm() < 2**-7 * right[:m].norm()
        sources.add(wb.last_choice().source.partition(" ")[0])
    assert ("shared" in sources) == wb.last_choice().ours
