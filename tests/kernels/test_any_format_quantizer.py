"""The GPU's quantizer for every other format equals the reference, bit for bit."""

import random

import pytest
import torch

import workbench as wb
from tests.kernels.test_quantize_contract import same_bits
from tests.support.cases import LAYOUTS
from tests.support.interpreter import interpreted
from tests.support.scaled import fenced
from workbench.formats import DTYPES, packing, parse, reference
from workbench.functional.scaling import quantize_any
from workbench.kernels.quantize.any_format import triton_any_format
from workbench.selection import choice

UNSORTED = "codebook:0.3:-2:5:0.25:-0.001"
FORMATS = [
    "mxfp4",
    "nvfp4",
    "mxfp8",
    "nf4/g64",
    "int4/g128",
    "int2/g24",
    "int3/row/asym",
    "int5/g32",
    "int6/7x200/asym",
]
FORMATS += ["int7/column", "int8/g32/asym/scale:e4m3", "int8/g32/scale:e8m0", "int4/g32/asym/scale:e8m0", "e3m4/g64"]
FORMATS += ["e3m2/row/scale:fp16", "e5m0/g32", "e1m0/g16/scale:bf16", "e5m2/g128/scale:e4m3", "codebook:-1:1/row"]
FORMATS += [f"{UNSORTED}/g40/scale:e4m3"]
SHAPES = [(1, 1), (5, 1076), (9, 320), (3, 4, 136), (2100,)]


@pytest.fixture
def on(device, monkeypatch):
    kernel = triton_any_format if device == "cuda" else interpreted(triton_any_format)
    monkeypatch.setattr(choice, "applicable", lambda *_: [kernel])
    return device


def check(values, name, tensor_scale=None, draws=None):
    form, given = parse(name), [each if each is None else each.to(values.device) for each in (tensor_scale, draws)]
    found = quantize_any(values, form, options := form.options(values.dtype), *given)
    right = reference.quantize(values.cpu(), form, None, options, None, tensor_scale, draws)
    assert wb.last_choice().kernel.endswith("triton_any_format")
    for part, wanted in right._replace(codes=packing.stored(right.codes, form))._asdict().items():
        assert (
            getattr(found, part) is None if wanted is None else same_bits(getattr(found, part)[None], wanted[None])
        ), part


@pytest.mark.parametrize("name", FORMATS)
def test_any_element_block_and_scale_in_awkward_shapes(on, name):
    chance = random.Random(name)
    torch.manual_seed(0)
    for place, shape in enumerate(chance.sample(SHAPES, 2)):
        values = torch.randn(shape) * 3
        values[..., 64:128], values.flatten()[130:131], values.flatten()[-1:] = 0, torch.nan, -torch.inf
        values = values.to(on, DTYPES[chance.choice(["bf16", "fp16", "fp32"])])
        values = fenced(values, chance.choice(LAYOUTS)) if len(shape) > 1 else values
        check(values, name, draws=torch.rand(shape) if place else None)


@pytest.mark.parametrize("name", FORMATS)
def test_every_16_bit_value_from_subnormals_to_the_largest(on, name):
    """Shuffled within windows, so that each meets scales near enough to give it a code other than zero."""
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    nearby = (torch.arange(2**16) + 1500 * torch.rand(2**16, generator=torch.Generator().manual_seed(0))).argsort()
    for dtype in (torch.bfloat16, torch.float16):
        values = torch.cat([patterns, patterns[nearby]]).view(dtype).view(256, 512)
        check(values.nan_to_num(0, torch.inf, -torch.inf)[:: 1 if on == "cuda" else 21].to(on), name)


def test_a_given_second_level_is_kept_and_saturates(on):
    torch.manual_seed(0)
    check(torch.randn(6, 96).bfloat16().to(on) * 9, "nvfp4", tensor_scale=torch.tensor(0.002))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nvfp4", "int4/g128/asym", "e4m3/row", "nf4/g64"])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_the_public_call_takes_our_kernels_and_gives_what_the_cpu_gives(name, rounding):
    values = torch.randn(300, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()

    def quantized(device):
        generator = torch.Generator().manual_seed(1) if rounding == "stochastic" else None
        return wb.quantize(values.to(device), name, rounding=rounding, generator=generator)

    right, found = quantized("cpu"), quantized("cuda")
    assert wb.last_choice().ours
    assert same_bits(found.codes, right.codes)
    assert same_bits(found.dequantize(), right.dequantize())
