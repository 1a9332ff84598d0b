import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.formats import packing, parse

EVERY_KIND = [
    "e4m3",
    "e5m2/row",
    "int8/g32",
    "int8/row/asym",
    "int4/g128/asym",
    "int3/column",
    "int2/5x7",
    "mxfp8",
    "mxfp4",
    "nvfp4",
]


@pytest.mark.parametrize(
    ("spelled", "name"),
    [
        ("FP8", "e4m3/tensor"),
        (" Int4/G128/Asym", "int4/g128/asym"),
        ("e5m2/1x128", "e5m2/g128"),
        ("int8/asym", "int8/tensor/asym"),
    ],
)
def test_a_format_has_one_name(spelled, name):
    assert parse(spelled).name == name


@pytest.mark.parametrize("name", ["int9", "e4m3/asym", "int4/g0", "int4/g", "bf16/row", "mxfp4/g16", "int8/row/row", 4])
def test_an_unknown_format_lists_the_valid_ones(name):
    with pytest.raises(ValueError, match=r"format is .*nvfp4.*int2 to int8.*128x128"):
        wb.quantize(torch.ones(2), name)


@given(st.sampled_from([2, 3, 4]), st.integers(0, 70), st.booleans(), st.integers(0, 99))
def test_packing_round_trips(bits, length, signed, seed):
    codes = torch.randint(2**bits, (3, length), generator=torch.Generator().manual_seed(seed)) - signed * 2 ** (
        bits - 1
    )
    codes = codes.to(torch.int8 if signed else torch.uint8)
    assert torch.equal(packing.unpack(packing.pack(codes, bits), bits, length, codes.dtype), codes)


def test_three_bit_codes_pack_as_gptq_does():
    words = packing.pack(torch.arange(8, dtype=torch.uint8).repeat(4), 3, packing.stream).view(torch.uint32)
    assert words.tolist() == [0x88FAC688, 0xC688FAC6, 0xFAC688FA]


@given(
    st.sampled_from(["int8", "int4", "int3", "int2"]),
    st.sampled_from(["tensor", "row", "column", "g8", "g128", "3x5"]),
    st.booleans(),
    st.lists(st.integers(1, 19), min_size=1, max_size=3),
)
def test_an_integer_code_is_within_half_a_step_whatever_the_strides(element, block, asym, shape):
    values = torch.randn(shape[::-1], generator=torch.Generator().manual_seed(0)).permute(*range(len(shape))[::-1]) + 1
    q = wb.quantize(values, f"{element}/{block}" + "/asym" * asym)
    steps = wb.QTensor.from_codes(torch.ones(shape, dtype=torch.int8), q.scales, f"int8/{block}").dequantize()
    if element == "int2" and not asym:  # it clips, by up to one step
        given, values = values, values.clamp(-2 * steps, steps)
        assert ((given - values).abs() <= 1.0001 * steps).all()
    assert ((q.dequantize() - values).abs() <= 0.5001 * steps).all()
    assert torch.equal(wb.QTensor.from_codes(q.codes, q.scales, q.format, q.zeros).dequantize(), q.dequantize())


@pytest.mark.parametrize(("bits", "most"), [(2, 0.405), (3, 0.235), (4, 0.104)])
def test_symmetric_integers_use_every_code_with_positive_scales(bits, most, device):
    values = torch.randn(256, 1024, generator=torch.Generator().manual_seed(0)).to(device)
    q = wb.quantize(values, f"int{bits}/g64")
    assert len(q.codes.unique()) == 2**bits
    assert (q.scales > 0).all()
    assert (q.dequantize() - values).norm() < most * values.norm()
    assert torch.equal(q.scales, wb.quantize(values, f"int{bits}/g64/scale:fp32").scales)  # by the reference


@pytest.mark.parametrize("format", ["int2/row", "int2/row/scale:fp32"])
def test_two_bits_spare_a_value_that_stands_out(format):
    values = torch.tensor([[6.0, 6, 0], [0, -6, 0], [9, -1, 1]])
    assert wb.quantize(values, format).dequantize().tolist() == [[6, 6, 0], [0, -6, 0], [8, 0, 0]]


def test_a_short_last_group_has_its_own_scale(device):
    values = torch.cat([torch.full((2, 128), 127.0), torch.full((2, 64), 254.0)], 1).to(device)
    assert wb.quantize(values, "int8/g128").scales.tolist() == [[1, 2], [1, 2]]


def test_an_asymmetric_range_includes_zero():
    q = wb.quantize(torch.tensor([[5.0, 15.0], [-5.0, 10.0]]), "int4/row/asym")
    assert (q.codes.tolist(), q.zeros.tolist(), q.scales.tolist()) == ([[5, 15], [0, 15]], [[0], [5]], [[1], [1]])


def test_given_scales_saturate(device):
    values = torch.tensor([448, 464, 465, 1000, -1000], device=device).half()
    assert wb.quantize(values, "e4m3", scale=1).dequantize().tolist() == [448, 448, 448, 448, -448]
    assert wb.quantize(torch.tensor([torch.inf, 510, -200], device=device), "int8", scale=1).codes.tolist() == [
        127,
        127,
        -128,
    ]


def test_mxfp4_takes_the_floor_rule_and_rounds_ties_to_even():
    q = wb.quantize(torch.tensor([[7, 5, 3.5, 2.5, 1.75, 1.25, 0.75, -0.25], [40, 4, 0, 0, 0, 0, 0, 0]]), "mxfp4")
    assert q.scales.float().tolist() == [[1], [8]]
    assert q.dequantize().tolist() == [[6, 4, 4, 2, 2, 1, 1, 0], [32, 4, 0, 0, 0, 0, 0, 0]]
    assert wb.quantize(torch.tensor([2.0**-125]), "mxfp8").dequantize().item() == 2.0**-125


def test_nvfp4_has_two_levels_of_scale():
    q = wb.quantize(torch.tensor([2688.0] * 16 + [12.0, 3.0]), "nvfp4")
    assert (q.tensor_scale.item(), q.scales.float().tolist(), q.codes[-2:].tolist()) == (1, [448, 2], [7, 3])
    assert q.dequantize()[-3:].tolist() == [2688, 12, 3]


@pytest.mark.parametrize("name", EVERY_KIND)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_zeros_stay_zeros_and_nothing_non_finite_is_hidden(device, name, dtype):
    values = torch.zeros(12, 40, device=device, dtype=dtype)
    q = wb.quantize(values, name)
    assert (q.scales.float() > 0).all()
    assert torch.equal(q.dequantize(), values)
    values[0, 0], values[0, 39] = torch.nan, torch.inf
    back = wb.quantize(values, name).dequantize()
    assert not back[0, [0, 39]].isfinite().any()
    assert back[5:, 1:39].isfinite().all()


@pytest.mark.parametrize("name", EVERY_KIND)
@pytest.mark.parametrize("shape", [(0, 128), (3, 0)])
def test_empty_tensors_quantize_and_multiply(device, name, shape):
    q = wb.quantize(torch.empty(shape, device=device), name)
    assert q.dequantize().shape == shape
    assert torch.equal(wb.linear(q, q), torch.zeros(shape[0], shape[0], device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVERY_KIND)
def test_the_card_and_the_cpu_agree(name):
    values = torch.randn(70, 200, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert torch.equal(wb.quantize(values.cuda(), name).to("cpu").dequantize(), wb.quantize(values, name).dequantize())


def test_narrow_codes_are_held_packed():
    assert wb.quantize(torch.ones(64, 256).half(), "int3/g128").nbytes == 64 * (256 * 3 // 8 + 2 * 2)


X = torch.ones(4, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.quantize(X, "bf16"), "has no codes"),
        (lambda: wb.quantize(X.int(), "int8"), "tensor has dtype torch.int32"),
        (lambda: wb.quantize(X, "int8", scale=0), "scale is 0; it must be positive"),
        (lambda: wb.quantize(X, "int8/row", scale=torch.ones(1, 4)), r"scale has shape \(1, 4\).*must be \(4, 1\)"),
        (lambda: wb.QTensor.from_codes(X.int() * 8, 1.0, "int4"), "codes runs from 8 to 8; int4/tensor holds -8 to 7"),
        (lambda: wb.QTensor.from_codes(X, 1.0, "e4m3"), "codes has dtype torch.float32"),
        (lambda: wb.QTensor.from_codes(X.int(), 1.0, "int4/asym"), "zeros is None"),
        (lambda: wb.quantize(X, "int8").to(torch.float16), "use dequantize"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
