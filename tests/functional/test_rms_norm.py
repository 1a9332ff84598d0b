import pytest
import torch
import torch.nn.functional as F

import workbench as wb


def operands(device, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(shape, device=device, dtype=dtype) for shape in ((2, 3, 256), (256,), (2, 3, 256))]


def test_it_equals_torch_with_and_without_its_options(device):
    x, weight, residual = operands(device)
    torch.testing.assert_close(wb.rms_norm(x[0, 0]), F.rms_norm(x[0, 0], (256,), eps=1e-6))
    assert wb.last_choice().ours
    result, total = wb.rms_norm(x.transpose(0, 1), weight, eps=0.5, residual=residual.transpose(0, 1))
    assert torch.equal(total, (x + residual).transpose(0, 1))
    torch.testing.assert_close(result, F.rms_norm(total, (256,), weight, 0.5))
    assert wb.rms_norm(x[:, :0], format="int8/row").shape == (2, 0, 256)


@pytest.mark.parametrize("format", ["e4m3/row", "int8/g32", "e5m2/tensor", "int4/g64/asym"])
def test_a_format_gives_the_result_quantized(device, format):
    x, weight, residual = operands(device, torch.bfloat16)
    found, total = wb.rms_norm(x, weight, residual=residual, format=format)
    expected = wb.quantize(wb.rms_norm(total, weight), format)
    assert (found.format, found.shape, found.dtype) == (expected.format, x.shape, x.dtype)
    assert torch.equal(found.dequantize(), expected.dequantize())


def test_gradients_and_one_compiled_graph(device):
    def loss(norm, x, weight, residual):
        result, total = norm(x, weight, residual)
        return (result * residual).sum() + total.sin().sum()

    def ours(x, weight, residual):
        return wb.rms_norm(x, weight, residual=residual)

    given = [each.requires_grad_() for each in operands(device)]
    expected = torch.autograd.grad(loss(lambda x, w, r: (F.rms_norm(x + r, (256,), w, 1e-6), x + r), *given), given)
    for norm in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(torch.autograd.grad(loss(norm, *given), given), expected)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": torch.ones(4, 8).long()}, "x has dtype torch.int64"),
        ({"weight": torch.ones(4)}, r"weight has shape \(4,\); it must have shape \(8,\)"),
        ({"residual": torch.ones(8)}, "residual has shape"),
        ({"residual": torch.ones(4, 8).half()}, "residual has dtype torch.float16"),
        ({"eps": -1.0}, "eps is -1.0"),
        ({"eps": None}, "eps is a NoneType"),
        ({"format": "bf16"}, "has no codes"),
    ],
)
def test_bad_input(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        wb.rms_norm(**{"x": torch.ones(4, 8)} | change)
