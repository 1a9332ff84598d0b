"""What every registered element keeps to."""

import pickle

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
    assert element.largest - values[values < element.largest].max() == element.last_step
    assert torch.equal(element.decode(element.encode(values)), values)
    assert element.decode(element.encode(torch.tensor([4.0 * element.largest]))) == element.largest
    assert not element.clips(values).any()
    assert element.clips(torch.tensor(element.largest + element.last_step))
    assert pickle.loads(pickle.dumps(element)) is element


@pytest.mark.parametrize("element", [each for each in ELEMENTS.values() if each.bits < 8], ids=str)
@pytest.mark.parametrize("layout", [packing.lanes, packing.stream])
def test_each_code_packs_in_each_place(element, layout):
    every = element.every_code()
    codes = every[(torch.arange(len(every))[:, None] + torch.arange(70)) % len(every)]
    assert torch.equal(
        packing.unpack(packing.pack(codes, element.bits, layout), element.bits, 70, codes.dtype, layout), codes
    )


@pytest.mark.parametrize("element", CODES.values(), ids=str)
def test_its_own_values_are_quantized_and_multiplied_exactly(element):
    values = element.decode(element.every_code())[None]
    weight = wb.quantize(values, f"{element.name}/row", scale=1)
    assert torch.equal(weight.dequantize(), values)
    assert torch.equal(wb.linear(torch.eye(values.shape[1]), weight), values.T)
