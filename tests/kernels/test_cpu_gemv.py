"""The CPU's kernel for a few rows of int8 x, or of an unquantized weight."""

import pytest
import torch

import workbench as wb
from tests.support.ops import check_op, space_of
from tests.support.weight_only import VECTOR_BITS
from workbench.core import Config
from workbench.selection.catalog import find

CASES = [
    wb.Problem(1, 91, 768, "int8/g32", "int4/g32", out="fp32", residual=True),
    wb.Problem(3, 5, 512, "int8/row", "int2/g256/asym", out="fp16", bias=True),
    wb.Problem(2, 130, 256, "int8/g64", "int8/24x128", op="gated_linear", activation="gelu_tanh", bias=True),
    wb.Problem(4, 40, 256, "int8/tensor", "int8/row/asym"),
    wb.Problem(6, 37, 101, "fp16", options={"chained": True}),
]


@pytest.mark.parametrize("vector_bits", VECTOR_BITS)
@pytest.mark.parametrize("problem", CASES, ids=lambda problem: problem.label)
@pytest.mark.sampled
def test_each_width_in_each_instruction_set(problem, vector_bits):
    problem, kernel = wb.Problem(**problem.key.to_record(), device="cpu"), find("cpu_gemv")
    check_op(problem, kernel, Config(space_of(problem, kernel)[0], vector_bits=vector_bits), {"x": "padded"})


@pytest.mark.parametrize("code", [-128, 127])
def test_the_largest_codes_do_not_saturate(code):
    x, weight = (wb.QTensor.from_codes(torch.full((1, 128), each), 1.0, "int8/tensor") for each in (-128, code))
    assert wb.linear(x, weight, kernel="cpu_gemv").item() == -128 * code * 128
