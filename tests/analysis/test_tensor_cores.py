import sys
from functools import cache
from importlib.util import find_spec
from unittest.mock import Mock, patch

import pytest
import torch

import workbench as wb
from workbench.formats import parse

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32, "e4m3": E4M3, "e5m2": E5M2}


@cache
def mmasim():
    if not find_spec("mmasim"):
        pytest.skip("needs mmasim")
    with patch.dict(sys.modules, {"mmasim.arithmetic.fma": Mock()}):  # it would build an extension, for fp64
        from mmasim import nv_ptx
    return nv_ptx


def same_bits(first, second):
    return first.shape == second.shape and torch.equal(first.view(torch.int32), second.view(torch.int32))


def hard_values(rows, k, dtype, seed):
    """Rows of every size that the type holds, subnormals among them, with zeros, and with terms that cancel."""
    generator, kind = torch.Generator().manual_seed(seed), torch.finfo(dtype)
    least, most = max(kind.tiny * kind.eps, 2.0**-75), min(kind.max / 8, 2.0**62)
    sizes = torch.logspace(*torch.tensor([least, most]).log2().tolist(), rows, base=2)[:, None]
    values = torch.randn(rows, k, generator=generator) * sizes
    values *= 2.0 ** -torch.randint(0, 12, (rows, k), generator=generator)
    values *= torch.rand(rows, k, generator=generator) > 0.1
    values[::2, 1::2] = values[::2, ::2] * (-1) ** seed
    values[1::4] = values[1::4].abs()
    return values.to(dtype)


INSTRUCTIONS = [
    ("sm_70", "MMA", "Volta", "m8n8k4.f32.f16.f16.f32"),
    ("sm_75", "MMA", "Turing", "m16n8k8.f32.f16.f16.f32"),
    ("sm_80", "MMA", "Ampere", "m16n8k16.f32.f16.f16.f32"),
    ("sm_86", "MMA", "Ampere", "m16n8k16.f32.bf16.bf16.f32"),
    ("sm_87", "MMA", "Ampere", "m16n8k8.f32.tf32.tf32.f32"),
    ("sm_89", "MMA", "Ada Lovelace", "m16n8k16.f32.bf16.bf16.f32"),
    ("sm_89", "MMA", "Ada Lovelace", "m16n8k32.f32.e4m3.e5m2.f32"),
    ("sm_90", "WGMMA", "Hopper", "m64n8k16.f32.f16.f16"),
    ("sm_90", "WGMMA", "Hopper", "m64n8k16.f32.bf16.bf16"),
    ("sm_90", "WGMMA", "Hopper", "m64n8k8.f32.tf32.tf32"),
    ("sm_90", "WGMMA", "Hopper", "m64n8k32.f32.e4m3.e4m3"),
    ("sm_90", "WGMMA", "Hopper", "m64n8k32.f32.e5m2.e4m3"),
    ("sm_100", "TCGen05MMA", "Blackwell", "m64n8k16.kind::f16.f32.bf16.bf16"),
    ("sm_100", "TCGen05MMA", "Blackwell", "m64n8k32.kind::f8f6f4.f32.e4m3.e5m2"),
    ("sm_120", "MMA", "RTX Blackwell", "m16n8k16.f32.f16.f16.f32"),
    ("sm_120", "MMA", "RTX Blackwell", "m16n8k32.kind::f8f6f4.f32.e4m3.e4m3.f32"),
]


@pytest.mark.parametrize(("chip", "family", "name", "shape"), INSTRUCTIONS)
def test_it_has_mmasim_s_bits(chip, family, name, shape):
    instruction = getattr(mmasim(), family)(name, shape)
    x, weight = hard_values(37, 96, instruction.a_type, 1), hard_values(45, 96, instruction.b_type, 2)
    if x.dtype != E4M3:
        x[3, 5], x[4, 40], x[5, 70], x[6, 1], x[6, 60] = torch.nan, torch.inf, -torch.inf, torch.inf, -torch.inf
    if x.dtype in (torch.bfloat16, torch.float32):
        x[7], x[8] = 1e38, 1e-39
    right = instruction(x, weight.T, torch.zeros(37, 45))
    assert same_bits(wb.simulate(x, weight, chip=chip, accumulate="fast"), right)


def codes_for_mmasim(operand):
    form, codes = parse(operand.format), operand.codes
    return codes if form.bits == 8 else codes << (6 - form.bits)


@pytest.mark.parametrize(
    ("x_format", "weight_format", "shape"),
    [
        ("mxfp8", "mxfp8", "k32.kind::mxf8f6f4.block32.f32.e4m3.e4m3.ue8m0"),
        ("e3m2/g32/scale:e8m0", "mxfp4", "k32.kind::mxf8f6f4.block32.f32.e3m2.e2m1.ue8m0"),
        ("e2m3/g32/scale:e8m0", "mxfp8", "k32.kind::mxf8f6f4.block32.f32.e2m3.e4m3.ue8m0"),
        ("mxfp4", "mxfp4", "k64.kind::mxf4.block32.f32.e2m1.e2m1.ue8m0"),
        ("nvfp4", "nvfp4", "k64.kind::mxf4nvf4.block16.f32.e2m1.e2m1.ue4m3"),
    ],
)
def test_blackwell_applies_block_scales_as_in_mmasim(x_format, weight_format, shape):
    instruction = mmasim().TCGen05MMABlockScale("Blackwell", f"m128n8{shape}")
    dtype = torch.float16 if x_format == "nvfp4" else torch.bfloat16
    x, weight = (
        wb.quantize(hard_values(21, 192, dtype, seed).float() * torch.arange(1, 193) ** 2, name)
        for seed, name in enumerate((x_format, weight_format))
    )
    step, right = instruction.k, torch.zeros(21, 21)
    codes = [
        each.codes[:, ::2] << 4 | each.codes[:, 1::2] if step == 64 else codes_for_mmasim(each) for each in (x, weight)
    ]
    for a, b, a_scales, b_scales in zip(
        *(each.chunk(192 // step, 1) for each in (*codes, x.scales, weight.scales)), strict=True
    ):
        right = instruction(a, b.T, right, a_scales, b_scales.T)
    if x_format == "nvfp4":
        right = right * x.tensor_scale * weight.tensor_scale
    assert same_bits(wb.simulate(x, weight, chip="sm_100"), right)


def test_an_accurate_sum_starts_from_zero_every_128_terms():
    x, weight = torch.ones(2, 1, 300), torch.ones(1, 300)
    x[..., 0] = weight[0, 0] = 128
    x, weight = x.to(E4M3), weight.to(E4M3)
    assert wb.simulate(x, weight, accumulate="fast").tolist() == [[[2**14]]] * 2
    assert wb.simulate(x[0, 0], weight).tolist() == [2**14 + 300 - 128]
    assert wb.simulate(x[0, 0], weight, chip="sm_100", accumulate="fast").tolist() == [2**14 + 299]


@pytest.mark.parametrize(
    ("x_format", "weight_format", "chip"),
    [
        ("e4m3/row", "e5m2/tensor", "sm_90"),
        ("e4m3/g128", "e4m3/128x128", "sm_90"),
        ("e4m3/row", "e4m3/g64", "sm_89"),
        ("e3m2/row", "e2m1/g32", "sm_120"),
    ],
)
def test_scales_are_applied_at_any_size(x_format, weight_format, chip):
    torch.manual_seed(0)
    x, weight = (torch.randn(*shape, 333) * torch.rand(*shape, 1) for shape in ((2, 3), (130,)))
    x, weight = wb.quantize(x, x_format), wb.quantize(weight, weight_format)
    exact = x.dequantize(torch.float64) @ weight.dequantize(torch.float64).T
    assert 0 < (wb.simulate(x, weight, chip=chip) - exact).norm() < 3e-4 * exact.norm()


def test_strides_and_empty_operands():
    x, weight = torch.randn(70, 9).half().T, torch.randn(70, 66).half().T[::2]
    assert same_bits(wb.simulate(x, weight), wb.simulate(x.contiguous(), weight.contiguous()))
    assert wb.simulate(x[:0], weight).shape == (0, 33)
    assert wb.simulate(x[:, :0], weight[:, :0]).equal(torch.zeros(9, 33))


ONES = torch.ones(4, 64)


@pytest.mark.parametrize(
    ("x", "weight", "options", "words"),
    [
        (ONES, ONES, {"chip": "H100"}, "chip is 'H100'; it must be one of 'sm_70'"),
        (ONES, ONES, {"accumulate": "exact"}, "accumulate is 'exact'"),
        (ONES, ONES[:, :9], {}, r"must be \[N, 64\]"),
        (ONES.double(), ONES, {}, "x has dtype torch.float64"),
        (ONES.half(), ONES.bfloat16(), {}, "no chip's do"),
        (ONES.to(E4M3), ONES.to(E4M3), {"chip": "sm_80"}, "those of sm_89, sm_90, sm_100, sm_120 do"),
        (ONES, "int8/row", {}, "Sums of integers are exact"),
        (ONES.to(E4M3), "e4m3/g16", {}, "a multiple of 32"),
    ],
)
def test_what_no_tensor_core_does_is_refused(x, weight, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        wb.simulate(x, wb.quantize(ONES, weight) if isinstance(weight, str) else weight, **options)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("dtype", "formats", "accumulate"),
    [
        (torch.float16, None, "accurate"),
        (torch.bfloat16, None, "accurate"),
        (E4M3, ("e4m3/row", "e4m3/row"), "fast"),
        (E4M3, ("e4m3/row", "e4m3/row"), "accurate"),
        (E5M2, ("e5m2/tensor", "e5m2/tensor"), "fast"),
        (E4M3, ("e4m3/g128", "e4m3/128x128"), "accurate"),
    ],
)
def test_a_million_outputs_have_the_bits_of_our_kernel_on_hopper(dtype, formats, accumulate):
    x, weight = (hard_values(1024, 592, dtype, seed).cuda() for seed in (1, 2))
    if formats:
        x, weight = (
            wb.QTensor.from_codes(codes, torch.rand(parse(name).scale_shape(codes.shape), device="cuda") + 0.5, name)
            for codes, name in zip((x, weight), formats, strict=True)
        )
    whole = {"swap": 0, "split_k": 1, "cluster_k": 1}
    measured = wb.linear(x, weight, accumulate=accumulate, out_dtype=torch.float32, kernel="cuda_hopper", config=whole)
    assert same_bits(wb.simulate(x, weight, accumulate=accumulate), measured.cpu())
