"""Autograd, torch.compile, and tensors without data."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad

import workbench as wb
from workbench.functional.library import product

ACTIVATIONS = {
    None: lambda values: values,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda values: F.gelu(values, approximate="tanh"),
    "silu": F.silu,
}


def leaves(device, *shapes, dtype=torch.float32):
    torch.manual_seed(0)
    return [(torch.randn(shape, device=device, dtype=dtype) / 2).requires_grad_() for shape in shapes]


def assert_same_gradients(ours, plain, tensors, tolerance=1e-5):
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    out, expected = ours(*tensors), plain(*wide)
    upstream = torch.randn_like(out)
    found = [out, *torch.autograd.grad(out, tensors, upstream)]
    for value, right in zip(found, [expected, *torch.autograd.grad(expected, wide, upstream.double())], strict=True):
        assert value.shape == right.shape
        assert (value - right).norm() <= tolerance * right.norm()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 6e-3)])
def test_linear_has_the_right_gradients(device, activation, dtype, tolerance):
    assert_same_gradients(
        lambda x, weight, bias, residual: wb.linear(x, weight, bias, residual=residual, activation=activation),
        lambda x, weight, bias, residual: ACTIVATIONS[activation](F.linear(x, weight, bias) + residual),
        leaves(device, (2, 8, 16), (24, 16), (24,), (8, 24), dtype=dtype),
        tolerance,
    )


@pytest.mark.parametrize("shapes", [((2, 1, 3, 4), (5, 4, 6), (6,)), ((4,), (2, 4, 3), (3,)), ((3, 4), (4,), (3,))])
def test_matmul_has_the_right_gradients_through_broadcasts(device, shapes):
    assert_same_gradients(
        lambda a, b, c: wb.matmul(a, b, alpha=0.5, beta=-2, c=c),
        lambda a, b, c: a @ b / 2 - 2 * c,
        leaves(device, *shapes),
    )


def test_second_derivatives_are_right():
    def penalty(linear):
        return lambda x, weight: torch.autograd.grad(linear(x, weight).sum(), x, create_graph=True)[0]

    ours, plain = (lambda x, weight: wb.linear(x, weight, activation="silu")), (lambda x, weight: F.silu(x @ weight.T))
    assert_same_gradients(penalty(ours), penalty(plain), leaves("cpu", (3, 4), (5, 4)))


def test_a_gradient_is_never_dropped_in_silence():
    a, b = leaves("cpu", (3, 3), (3, 3))
    assert wb.matmul(a, b, out=torch.empty(3, 3)).requires_grad
    with forward_ad.dual_level(), pytest.raises(TypeError, match="forward-mode"):
        wb.matmul(forward_ad.make_dual(a.detach(), b.detach()), b.detach())
    saved = torch.ones(3, 3)
    loss = (a * saved).sum()
    wb.matmul(b.detach(), b.detach(), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_into_one_graph(device, dynamic, backend):
    def block(x, weight, bias):
        hidden = wb.linear(x, weight, bias, activation="gelu")
        return wb.matmul(hidden, weight, alpha=0.5, beta=1.0, c=x, out=torch.empty_like(x))

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend=backend)
    for rows in (8, 24):
        assert_same_gradients(
            compiled,
            lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)) @ weight / 2 + x,
            leaves(device, (rows, 16), (32, 16), (32,)),
        )


def test_a_forced_choice_survives_compiling():
    compiled = torch.compile(
        lambda a: wb.matmul(a, a, kernel="pytorch", config={"block_m": 64}), fullgraph=True, backend="eager"
    )
    with pytest.raises(ValueError, match="pytorch has no knob 'block_m'"):
        compiled(torch.ones(2, 2))


def test_meta_and_fake_tensors_get_a_shape_and_dtype():
    out = wb.linear(torch.empty(2, 3, 4, device="meta"), torch.empty(5, 4, device="meta"), out_dtype=torch.float16)
    assert (out.shape, out.dtype, out.device.type) == ((2, 3, 5), torch.float16, "meta")
    with FakeTensorMode():
        out = wb.matmul(torch.empty(7, 3, 4, device="cuda"), torch.empty(4, 5, device="cuda"))
    assert (out.shape, out.device.type) == ((7, 3, 5), "cuda")


def test_the_op_passes_torchs_own_checks(device):
    args = (*leaves(device, (2, 3, 8), (8, 5), (5,), (3, 5)), 0.5, 2.0, "silu", torch.float32, False)
    assert set(torch.library.opcheck(product, args).values()) == {"SUCCESS"}
