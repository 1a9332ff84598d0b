"""What every kernel of wb.grouped_linear and wb.moe must get right. A new one joins with no edit here."""

from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests.support.ops import check_op, space_of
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
@pytest.mark.one_in(2)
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


LAYER = wb.Problem(5, 32, 64, op="moe", batch=64, activation="silu", bias=True, options={"chosen": 2})


@pytest.mark.parametrize("target", targets(LAYER))
def test_skipped_slots_and_one_busy_expert(target):
    def prepare(args):
        args.ids.copy_(torch.tensor([[3, 3], [64, 3], [-1, 2**40], [3, -(2**62)], [3, 3]]))
        args.weights[2] = args.gate_up[:3] = torch.nan

    out = check_op(replace(LAYER, device=target[1]), target[0], prepare=prepare).out
    assert out.any(1).tolist() == [True, True, False, True, True]


def layer(m, n, k, experts, chosen, x="bf16", weight=None, **traits):
    options = {"chosen": chosen} | traits.pop("options", {})
    activation = None if options.get("clamped") else "silu"
    return wb.Problem(
        m, n, k, x, weight or x, op="moe", batch=experts, activation=activation, options=options, **traits
    )


# In whole pieces of 16 bytes, as the CUDA kernels need, but with a ragged edge on every tile.
ALIGNED = [
    layer(1, 352, 576, 32, 4, bias=True, residual=True, options={"clamped": True}),
    layer(2, 384, 640, 128, 3, "fp16", "int3/g128/asym", residual=True),
    layer(1, 224, 608, 9, 2, "bf16", "int4/g32", bias=True),
    layer(1, 256, 384, 8, 8, "bf16", "e4m3/128x128"),
    layer(40, 200, 328, 33, 3, "fp16", bias=True, options={"clamped": True}),
    layer(90, 256, 656, 5, 2, "e4m3/g128", "e4m3/128x128"),
    layer(33, 208, 272, 6, 2, "int8/row", bias=True, residual=True),
    layer(30, 192, 320, 4, 2, "bf16", "int2/g64/asym"),
    layer(24, 144, 272, 7, 3, "fp16", "int8/row"),
    layer(1, 224, 608, 9, 2, "bf16", "nvfp4", bias=True),
    layer(2, 192, 320, 64, 2, "bf16", "mxfp4", bias=True, options={"clamped": True}),
    layer(20, 160, 256, 4, 2, "fp16", "nf4/g64"),
    layer(20, 128, 256, 4, 2, "int8/row", "int4/g128/asym"),
    layer(60, 160, 320, 4, 2, "bf16", "mxfp4", bias=True),
]


@pytest.mark.parametrize(("target", "case"), targets_by_case([Case(each) for each in ALIGNED]))
@pytest.mark.one_in(3)
def test_layers_in_every_kind_of_format(target, case):
    check_op(replace(case.problem, device=target[1]), target[0], repeats=2)


ALONG_K_ONLY = ("cpu_grouped", "cuda_ampere_grouped")
SKEWED = {"options": {"hot": 1}}
MANY_ROWS = [
    layer(900, 200, 328, 12, 2, bias=True, **SKEWED),
    layer(700, 256, 1152, 12, 2, "e4m3/g128", "e4m3/128x128", **SKEWED),
    layer(1100, 384, 720, 16, 2, "e4m3/row", "e4m3/128x128", out="fp16", options={"clamped": True}),
    layer(500, 208, 272, 40, 4, "e4m3/row"),
    layer(900, 224, 1056, 12, 2, "bf16", "int4/g32/asym", **SKEWED),
    layer(400, 384, 640, 70, 2, "fp16", "int4/g128"),
    layer(900, 224, 1056, 12, 2, "bf16", "mxfp4", **SKEWED),
    wb.Problem(9000, 264, 272, "int8/row", op="grouped_linear", batch=3, bias=True, out="fp32"),
    wb.Problem(2100, 328, 656, "e4m3/g128", "e4m3/128x128", op="grouped_linear", batch=7, activation="gelu"),
    wb.Problem(3000, 77, 272, "int8/g128", op="grouped_linear", batch=1024, activation="gelu", **SKEWED),
]


@pytest.mark.parametrize(
    ("target", "case"), [each for each in targets_by_case(map(Case, MANY_ROWS)) if each.id.startswith("cuda_")]
)
@pytest.mark.one_in(2)
def test_tiles_of_every_width_and_blocks_that_take_several(target, case):
    problem, kernel = replace(case.problem, device="cuda"), target[0]
    space = space_of(problem, kernel)
    for config in (space[0], space[len(space) // 2], space[-1]):
        check_op(problem, kernel, config, repeats=2)


@pytest.mark.parametrize("target", [each for each in targets(GROUPED) if each.id not in ALONG_K_ONLY])
@pytest.mark.parametrize("layouts", [{"weight": "transposed"}, {"x": "shifted"}], ids=str)
def test_transposed_weights_and_unaligned_x(target, layouts):
    check_op(replace(GROUPED, m=70, n=200, k=136, device=target[1]), target[0], layouts=layouts)
