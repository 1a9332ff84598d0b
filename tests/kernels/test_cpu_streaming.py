"""The CPU's kernel for one or two rows."""

import pytest
import torch

import workbench as wb
from tests.support.weight_only import VECTOR_BITS, drawn, streamed

pytestmark = pytest.mark.skipif(512 not in VECTOR_BITS, reason="needs AVX-512")


@pytest.mark.parametrize(
    ("m", "x", "weight", "cols"),
    [
        (1, "fp32", "int4/g128/asym", 4),
        (2, "bf16", "int4/row", 2),
        (1, "fp16", "int2/g32/asym", 1),
        (2, "fp32", "int2/24x96", 4),
        (1, "fp32", "int4/tensor", 4),
        (1, "bf16", "nf4/g64", 4),
        (2, "fp32", "e2m1/g32/scale:e4m3", 2),
        (1, "fp32", "e1m0/g96/scale:e8m0", 4),
    ],
)
def test_ragged_shapes_layouts_epilogues_and_act_order(m, x, weight, cols):
    for case in streamed(m, x, weight, cols):
        case.check()


@pytest.mark.parametrize(("m", "kernel"), [(1, "cpu_streaming"), (2, "cpu_streaming"), (3, "cpu_generated")])
def test_it_is_the_default_up_to_two_rows_also_when_gated(m, kernel):
    torch.manual_seed(0)
    x, bias = torch.randn(m, 1056), torch.randn(50)
    (gate, gate_values), (up, up_values) = (drawn((50, 1056), "int4/g128/asym") for _ in range(2))
    right = torch.nn.functional.silu(x.double() @ gate_values.T) * (x.double() @ up_values.T + bias)
    assert (wb.gated_linear(x, gate, up, up_bias=bias) - right).norm() < 1e-5 * right.norm()
    assert wb.last_choice().kernel == kernel


def test_no_result_depends_on_the_number_of_threads():
    x, weight = torch.randn(1, 1024), drawn((300, 1024), "int4/g128/asym")[0]
    alone, together = (wb.linear(x, weight, kernel="cpu_streaming", config={"threads": count}) for count in (1, 0))
    assert torch.equal(alone, together)


def test_nan_in_x_stays_in_its_row():
    x, weight = torch.randn(2, 100), drawn((9, 100), "int2/row")[0]
    x[1, 99] = torch.nan
    assert wb.linear(x, weight, kernel="cpu_streaming").isnan().tolist() == [[False] * 9, [True] * 9]
