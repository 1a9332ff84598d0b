"""wb.linear and wb.gated_linear on QTensors, as a user calls them."""

import pytest
import torch
import torch.nn.functional as F

import workbench as wb

from .test_library import assert_same_gradients, leaves


def normal(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, torch.bfloat16)


def exact(operand):
    return operand.dequantize(torch.float64) if isinstance(operand, wb.QTensor) else operand.double()


def assert_close(out, right, tolerance=1e-3):
    assert out.shape == right.shape
    assert (out - right).norm() < tolerance * right.norm()


@pytest.mark.parametrize("form", ["e4m3/tensor", "e4m3/row", "e4m3/g128", "e4m3/128x128", "int8/row"])
@pytest.mark.parametrize("leading", [(), (5,), (2, 130), (2, 1, 3, 4)])
def test_scales_follow_any_leading_axes(device, form, leading):
    x = normal(device, *leading, 256) * normal(device, *leading, 1)
    x, weight = wb.quantize(x, form), wb.quantize(normal(device, 40, 256), form)
    assert_close(wb.linear(x, weight, out_dtype=torch.float32), exact(x) @ exact(weight).T)
    assert wb.linear(x, weight).dtype == torch.bfloat16


def test_a_batch_of_weights_broadcasts(device):
    x, weight = (wb.quantize(normal(device, *shape), "e4m3/row") for shape in ((2, 1, 2, 5, 64), (3, 1, 24, 64)))
    assert_close(wb.linear(x, weight, out_dtype=torch.float32), exact(x) @ exact(weight).mT)


@pytest.mark.parametrize(
    ("x_form", "form"),
    [("mxfp4",) * 2, ("nvfp4",) * 2, (None, "e3m2/g32"), ("e4m3", "int3/g32/asym"), ("int8", "e4m3")],
)
def test_other_formats_are_emulated_and_say_so(device, x_form, form):
    x, weight = normal(device, 9, 80), wb.quantize(normal(device, 24, 80), form)
    x = wb.quantize(x, x_form) if x_form else x
    assert_close(wb.linear(x, weight, out_dtype=torch.float32), exact(x) @ exact(weight).T, 1e-6)
    out = wb.gated_linear(x, weight, weight)
    assert (out.dtype, wb.last_choice().source[:8], wb.last_choice().ours) == (torch.bfloat16, "emulated", False)


def test_a_gated_fp8_output_saturates_and_feeds_the_next_layer(device):
    x, gate, up, down = (wb.quantize(normal(device, rows, 64), "e4m3") for rows in (8, 64, 64, 32))
    hidden = wb.gated_linear(x, gate, up, activation="gelu", out_dtype=torch.float8_e4m3fn, out_scale=0.25)
    right = F.gelu(exact(x) @ exact(gate).T) * (exact(x) @ exact(up).T)
    assert right.abs().max() > 112
    assert_close(exact(hidden), right.clamp(-112, 112), 0.04)
    assert_close(wb.linear(hidden, down), exact(hidden) @ exact(down).T, 4e-3)


def test_a_gated_product_has_the_right_gradients(device):
    assert_same_gradients(
        lambda x, gate, up, bias: wb.gated_linear(x, gate, up, up_bias=bias),
        lambda x, gate, up, bias: F.silu(x @ gate.T) * (x @ up.T + bias),
        leaves(device, (8, 16), (24, 16), (24, 16), (24,)),
    )


def test_quantizing_never_drops_a_gradient_in_silence():
    x, weight, bias = leaves("cpu", (4, 32), (8, 32), (8,))
    frozen = wb.quantize(weight.detach(), "e4m3")
    for out in (wb.quantize(x, "int4").dequantize(), wb.linear(wb.quantize(x, "e4m3"), frozen)):
        with pytest.raises(RuntimeError, match="no gradient"):
            out.sum().backward()
    with pytest.raises(RuntimeError, match="no gradient"):
        wb.linear(frozen, frozen, bias).sum().backward()
    wb.linear(x, frozen).sum().backward()
    assert_close(x.grad, exact(frozen).sum(0).expand(4, 32), 1e-6)


def block(x, weight):
    hidden = wb.gated_linear(wb.quantize(x, "e4m3/row"), weight, weight)
    return wb.linear(wb.quantize(hidden, "e4m3/tensor"), weight) + weight.dequantize()[0]


def test_a_quantized_block_compiles_into_one_graph(device):
    x, weight = normal(device, 8, 64), wb.quantize(normal(device, 64, 64), "e4m3/row")
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x, weight), block(x, weight))
    assert block(x.to("meta"), weight.to("meta")).shape == (8, 64)


@pytest.mark.hopper
def test_a_quantized_block_replays_in_a_cuda_graph():
    x, weight = normal("cuda", 300, 1024), wb.quantize(normal("cuda", 1024, 1024), "e4m3/row")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = block(x, weight)
    x.normal_()
    for _ in range(10):
        graph.replay()
    assert torch.equal(out, block(x, weight))


X = torch.ones(4, 6)
Q = wb.QTensor.from_codes(X.to(torch.int8), 1.0, "int8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.linear(Q, wb.quantize(X.T, "int8")), r"weight has shape \(6, 4\)"),
        (lambda: wb.linear(Q, [1]), "weight is a list"),
        (lambda: wb.matmul(Q, X), "a is a QTensor"),
        (lambda: wb.gated_linear(X, X, X[:2]), r"up has shape \(2, 6\) and gate \(4, 6\)"),
        (lambda: wb.gated_linear(X, X, X, up_bias=X[0]), r"up_bias has shape \(6,\)"),
        (lambda: wb.gated_linear(X, X, X, out_dtype=torch.float8_e5m2), "out_scale go together"),
        (lambda: wb.sweep(wb.Problem(1, 8, 8, "mxfp4", device="cpu")), "no kernel takes"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_missing_up_weight_is_named():
    with pytest.raises(TypeError, match="up is a NoneType"):
        wb.gated_linear(torch.ones(2, 32), wb.quantize(torch.ones(4, 32), "int4/g32"), None)
