"""A QTensor is checked where it is made, and nothing changes it unseen."""

import pytest
import torch

import workbench as wb
from tests.support.models import error
from workbench.formats import reference


@pytest.mark.parametrize("part", ["scales", "zeros", "tensor_scale", "shape", "dtype", "codes", "format"])
def test_a_part_cannot_be_replaced(part):
    with pytest.raises(AttributeError):
        setattr(wb.quantize(torch.randn(8, 64), "int4/g32/asym"), part, torch.ones(8, 2))


@pytest.mark.parametrize("format", ["int4/g32", "int8/row", "mxfp4"])
def test_an_edit_of_the_codes_takes_effect_or_raises(format, device):
    q = wb.quantize(torch.randn(8, 64, device=device), format)
    if format == "int8/row":
        q.codes[0].zero_()
    else:
        with pytest.raises(TypeError, match="would be lost"):
            q.codes[0].zero_()
    assert bool(wb.linear(torch.ones(1, 64, device=device), q)[0, 0] == 0) == (format == "int8/row")


def test_scales_that_are_reshaped_in_place_are_refused(device):
    x, q = torch.randn(2, 64, device=device), wb.quantize(torch.randn(8, 64, device=device), "int4/g32")
    wb.linear(x, q)
    q.scales.resize_(4, 2)
    with pytest.raises(ValueError, match="scales"):
        wb.linear(x, q)


def test_a_bias_is_never_known_by_its_address(device):
    layer = wb.convert(torch.nn.Sequential(torch.nn.Linear(64, 8, device=device)), "int8/row")[0]
    x, memory = torch.zeros(1, 64, device=device), torch.zeros(8, device=device)
    for dtype in (torch.float32, torch.float16):
        layer.bias = torch.nn.Parameter(memory.view(dtype)[:8].fill_(3), requires_grad=False)
        with torch.no_grad():
            assert layer(x).tolist() == [[3] * 8]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_scales_may_come_as_bytes(format):
    q = wb.quantize(torch.randn(8, 64), format)
    made = wb.QTensor.from_codes(q.codes, q.scales.view(torch.uint8), format, tensor_scale=q.tensor_scale)
    assert torch.equal(made.dequantize(torch.float32), q.dequantize())


@pytest.mark.parametrize("format", ["int2/g32/asym", "int4/g32", "int4/row/asym", "int8/row/asym"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_largest_values_stay_finite(format, dtype, device):
    values = (torch.linspace(-1, 1, 64, device=device) * torch.finfo(dtype).max).to(dtype)[None]
    assert wb.quantize(values, format).dequantize().isfinite().all()


@pytest.mark.parametrize("format", ["int3/column/asym", "int4/tensor", "e4m3/5x16", "nvfp4"])
def test_working_in_slabs_changes_no_bit(format, monkeypatch):
    values = torch.randn(2, 23, 48)
    whole = wb.quantize(values, format).dequantize()
    monkeypatch.setitem(reference.SLAB, "cpu", 200)
    assert torch.equal(wb.quantize(values, format).dequantize(), whole)


def test_a_gradient_beyond_fp16_s_range_is_not_lost_on_the_way(device):
    x, weight = ((torch.randn(8, 32, device=device) / 1000).half().requires_grad_() for _ in range(2))
    gradient = torch.randn(8, 8, device=device) * 1e6
    wb.linear(x, weight, out_dtype=torch.float32).backward(gradient)
    assert error(x.grad, gradient @ weight.float()) < 2e-3
