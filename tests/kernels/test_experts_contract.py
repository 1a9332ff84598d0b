"""What every kernel of wb.grouped_linear and wb.moe must get right. A new one joins with no edit here."""

from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests.support.ops import check_op
from tests.support.targets import targets, targets_by_case
from workbench.ops import grouped_linear, moe

from .test_decoding_contract import Case

FORMATS = [("bf16", "bf16"), ("fp32", "int3/g64/asym"), ("int8/g32", "int4/g32"), ("e4m3/g128", "e4m3/row")]


def drawn(op, index, shape, draw):
    x, weight = FORMATS[(index + 2 * draw) % 4]
    clamped = op == "moe" and draw == 1 and index > 0
    shape = shape | ({"options": shape["options"] | {"clamped": True}} if clamped else {"activation": "silu"})
    return Case(wb.Problem(**shape, x=x, weight=weight, op=op, bias=draw == 1), ("plain", "padded")[draw])


AWKWARD = [
    drawn(op, index, shape, draw)
    for op, module in (("grouped_linear", grouped_linear), ("moe", moe))
    for index, shape in enumerate(module.awkward_shapes())
    for draw in range(2)
]


@pytest.mark.parametrize(("target", "case"), targets_by_case(AWKWARD))
def test_awkward_shapes_and_formats(target, case):
    check_op(replace(case.problem, device=target[1]), target[0], layouts={"x": case.layout}, repeats=2)


GROUPED = wb.Problem(9, 40, 64, op="grouped_linear", batch=4, bias=True)


@pytest.mark.parametrize("target", targets(GROUPED))
@pytest.mark.parametrize("counts", [(0, 0, 0, 0), (0, 0, 9, 0), (2, -5, 0, 3), (4, 2**31 - 1, 2**31 - 1, 1)], ids=str)
def test_counts_that_do_not_add_up_stay_in_bounds(target, counts):
    out = check_op(
        replace(GROUPED, device=target[1]), target[0], prepare=lambda args: args.counts.copy_(torch.tensor(counts))
    ).out
    assert out.any(1).sum() == min(9, sum(max(0, each) for each in counts))


LAYER = wb.Problem(5, 32, 64, op="moe", batch=4, activation="silu", bias=True, options={"chosen": 2})


@pytest.mark.parametrize("target", targets(LAYER))
def test_skipped_slots_and_one_busy_expert(target):
    def prepare(args):
        args.ids.copy_(torch.tensor([[3, 3], [4, 3], [-1, 2**40], [3, -(2**62)], [3, 3]]))
        args.weights[2] = args.gate_up[:3] = torch.nan

    out = check_op(replace(LAYER, device=target[1]), target[0], prepare=prepare).out
    assert out.any(1).tolist() == [True, True, False, True, True]
