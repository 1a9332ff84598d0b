"""What every registered element keeps to."""

import pickle

import numpy as np
import pytest
import torch

import workbench as wb
from workbench.formats import ELEMENTS, packing
from workbench.formats.names import CODES

every_element = pytest.mark.parametrize("element", [each for each in ELEMENTS.values() if each.largest], ids=str)


@every_element
def test_each_code_is_its_own_nearest_and_the_largest_saturates(element):
    values = element.decode(element.every_code())
    assert values.max() == element.largest
    assert torch.equal(element.decode(element.encode(values)), values)
    assert element.decode(element.encode(torch.tensor([4.0 * element.largest]))) == element.largest
    assert not element.clips(values).any()
    assert element.clips(torch.tensor(4.0 * element.largest))
    rising = values.unique()
    below, above = element.neighbours(torch.cat([rising, rising[:-1].lerp(rising[1:], 0.75)]))
    assert torch.equal(below, torch.cat([rising, rising[:-1]]))
    assert torch.equal(above, torch.cat([rising, rising[1:]]))
    assert torch.equal(element.decode(element.encode(rising[:-1].lerp(rising[1:], 0.51))), rising[1:])
    assert torch.equal(element.decode(element.encode(rising[:-1].lerp(rising[1:], 0.49))), rising[:-1])
    assert pickle.loads(pickle.dumps(element)) is element


@pytest.mark.parametrize("element", [each for each in ELEMENTS.values() if each.bits < 8], ids=str)
@pytest.mark.parametrize("layout", [packing.lanes, packing.stream])
def test_each_code_packs_in_each_place(element, layout):
    every = element.every_code()
    codes = every[(torch.arange(len(every))[:, None] + torch.arange(70)) % len(every)]
    assert torch.equal(
        packing.unpack(packing.pack(codes, element.bits, layout), element.bits, 70, codes.dtype, layout), codes
    )


@pytest.mark.parametrize(
    "theirs", ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e3m4", "float8_e4m3fn", "float8_e5m2"]
)
def test_the_standard_floats_equal_ml_dtypes_bit_for_bit(theirs):
    element, dtype = ELEMENTS[theirs[7:11]], getattr(pytest.importorskip("ml_dtypes"), theirs)
    codes = np.arange(2**element.bits, dtype=np.uint8)
    np.testing.assert_array_equal(
        element.decode(torch.tensor(codes).view(element.dtype)), codes.view(dtype).astype("f")
    )
    every_half = torch.arange(2**16).short().view(torch.float16).float()  # which holds every tie
    values = torch.cat([every_half, every_half.nextafter(2 * every_half), every_half.nextafter(0 * every_half)])
    values = values[values.abs() <= element.largest]
    np.testing.assert_array_equal(element.encode(values).view(torch.uint8), values.numpy().astype(dtype).view(np.uint8))


SAMPLE = [
    each for name, each in CODES.items() if each.is_integer or each.usual_blocks or name in ("e1m0", "e7m0", "e3m2")
]


@pytest.mark.parametrize("element", SAMPLE, ids=str)
def test_its_own_values_are_quantized_and_multiplied_exactly(element):
    values = element.decode(element.every_code())[None]
    weight = wb.quantize(values, f"{element.name}/row", scale=1)
    assert torch.equal(weight.dequantize(), values)
    assert torch.equal(wb.linear(torch.eye(values.shape[1]), weight), values.T)
