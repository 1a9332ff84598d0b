"""What every attention kernel must get right, forward and backward. A new one joins with no edit here."""

import math
import random

import pytest
import torch

import workbench as wb
from tests.support.cases import LAYOUTS, laid_out
from tests.support.ops import check_op, plain_attention, space_of
from tests.support.targets import targets
from workbench.core import Config
from workbench.ops import attention
from workbench.selection.catalog import find

FORWARD, BACKWARD = (targets(wb.Problem(64, 64, 64, op=op)) for op in attention.SIGNATURES)
SPLITTING = [each for each in FORWARD if each.id.startswith("triton")]
forward = pytest.mark.parametrize("target", FORWARD)


def op_of(kernel, index=0):
    return [op for op in kernel.ops if op in attention.SIGNATURES][index % 2 if kernel.peer else 0]


def operands(device, m=70, n=150, size=32, heads=(2, 2)):
    torch.manual_seed(0)
    shapes = [(2, heads[0], m, size), *[(2, heads[1], n, size)] * 2]
    return [torch.randn(shape, device=device).half() for shape in shapes]


def is_for_gluon(shape):
    return shape["k"] <= 128 and "window" not in shape.get("options", {})


@pytest.mark.parametrize(
    ("target", "shape"),
    [
        pytest.param(*each.values, shape, id=f"{each.id}-{shape}", marks=each.marks)
        for each in FORWARD + BACKWARD
        for shape in attention.awkward_shapes()
        if is_for_gluon(shape) or not each.id.startswith("gluon")
    ],
)
@pytest.mark.parametrize("draw", range(2))
@pytest.mark.one_in(2)
def test_awkward_shapes_and_layouts(target, shape, draw):
    kernel, device = target
    chance = random.Random(str(shape))
    if kernel.name.startswith("gluon"):
        shape = shape | {"k": shape["k"] + -shape["k"] % 8}  # it leaves other sizes to the next kernel
    problem = wb.Problem(**shape, x=("bf16", "fp16")[draw], op=op_of(kernel, draw), device=device)
    layouts = {name: chance.choice(LAYOUTS) for name in ("q", "k", "v", "out_gradient")} if draw else {}
    check_op(problem, kernel, layouts=layouts)


@pytest.mark.parametrize("target", [each for each in FORWARD + BACKWARD if each.marks])
@pytest.mark.parametrize(("size", "causal"), [(128, True), (128, False), (64, True), (16, False)])
def test_long_walks_repeat_bit_for_bit_in_drawn_configurations(target, size, causal):
    kernel, device = target
    options = {"causal": causal, "group": 2}
    problem = wb.Problem(1100, 1350, size, op=op_of(kernel), batch=34, device=device, options=options)
    default, *others = space_of(problem, kernel)
    for config in (default, random.Random(size + causal).choice(others[:5])):
        check_op(problem, kernel, config, repeats=3)


@pytest.mark.parametrize("target", SPLITTING)
@pytest.mark.parametrize(("m", "n", "splits"), [(3, 700, 4), (150, 70, 2), (70, 150, 7)])
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"causal": True, "window": 60}], ids=str)
def test_splits_of_the_keys_even_empty_ones(target, m, n, splits, mask):
    kernel, device = target
    problem = wb.Problem(m, n, 24, op="attention", batch=2, device=device, options=mask | {"group": 2})
    config = Config(block_m=64, block_n=32, num_warps=4, num_stages=2, splits=splits)
    check_op(problem, kernel, config, repeats=2)


@pytest.mark.parametrize(
    ("target", "config"),
    [
        pytest.param(*each.values, config, id=f"{each.id}-{config}", marks=each.marks)
        for kernels, config in ((FORWARD, None), (SPLITTING, {"splits": 3, "block_n": 32}))
        for each in kernels
    ],
)
@pytest.mark.parametrize("causal", [False, True])
def test_nan_stays_in_the_rows_or_the_column_that_meet_it(target, config, causal):
    kernel, device = target
    q, k, v = operands(device)
    q[0, 0, 5, 3], k[0, 1, 100, 0], v[1, 0, 0, 7], q[1, 1, 69, 0] = math.nan, math.nan, math.nan, math.inf
    affected = torch.zeros_like(q, dtype=torch.bool)
    affected[0, 0, 5], affected[0, 1, 20 * causal :], affected[1, 0, :, 7], affected[1, 1, 69] = (True,) * 4
    assert torch.equal(~wb.attention(q, k, v, causal=causal, kernel=kernel, config=config).isfinite(), affected)


@forward
@pytest.mark.parametrize("scale", [0, -0.3, 40])
def test_any_scale(target, scale):
    kernel, device = target
    q, k, v = operands(device, heads=(2, 1))
    found = wb.attention(q, k, v, causal=True, scale=scale, kernel=kernel)
    torch.testing.assert_close(found.double(), plain_attention(q, k, v, True, scale), atol=4e-3, rtol=0)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_tutorials_case(device, causal):
    """That of Triton's fused-attention tutorial."""
    torch.manual_seed(20)
    given = [torch.empty(6, 9, 1024, 64, dtype=torch.float16, device=device).normal_(0, 0.5) for _ in range(3)]
    gradient = torch.randn_like(given[0])
    out = wb.attention(*(each.requires_grad_() for each in given), causal=causal, scale=0.5)
    assert wb.last_choice().ours == (device == "cuda")
    found = [out, *torch.autograd.grad(out, given, gradient)]
    for sequence in range(6):
        wide = [each[sequence, None].detach().double().requires_grad_() for each in given]
        right = plain_attention(*wide, causal, 0.5)
        wanted = [right, *torch.autograd.grad(right, wide, gradient[sequence, None].double())]
        for ours, exact in zip(found, wanted, strict=True):
            torch.testing.assert_close(ours[sequence, None].double(), exact, atol=1e-2, rtol=0)


@pytest.mark.parametrize("layout", ["heads_inside", "expanded", "stepped", "no_keys_seen"])
def test_gradients_of_views_and_groups(device, layout):
    q, k, v = operands(device, *((150, 70) if layout == "no_keys_seen" else ()), heads=(4, 2))
    if layout == "heads_inside":
        q, k, v = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in (q, k, v))
    elif layout == "expanded":
        k, v = (each[:1, :1].expand(2, 4, -1, -1) for each in (k, v))
    elif layout == "stepped":
        q, k, v = (laid_out(each, "stepped")[0] for each in (q, k, v))
    given = [each.detach().requires_grad_() for each in (q, k, v)]
    wide = [each.detach().double().requires_grad_() for each in given]
    out, right = wb.attention(*given, causal=True), plain_attention(*wide, True, 32**-0.5)
    found, wanted = ([y, *torch.autograd.grad(y.sum(), x)] for y, x in ((out, given), (right, wide)))
    for ours, exact in zip(found, wanted, strict=True):
        torch.testing.assert_close(ours.double(), exact, atol=1e-2, rtol=2e-3)


@pytest.mark.parametrize(
    ("m", "n", "size", "window"),
    [(70, 150, 256, 33), (150, 70, 32, 9), (1, 150, 32, 40), (3, 90, 32, 7), (40, 40, 32, 1), (40, 50, 32, 2**40)],
)
def test_a_window_and_its_gradients(device, m, n, size, window):
    given = [each.requires_grad_() for each in operands(device, m, n, size, heads=(4, 2))]
    wide = [each.detach().double().requires_grad_() for each in given]
    out, right = wb.attention(*given, causal=True, window=window), plain_attention(*wide, True, size**-0.5, window)
    found, wanted = ([y, *torch.autograd.grad(y.sum(), x)] for y, x in ((out, given), (right, wide)))
    for ours, exact in zip(found, wanted, strict=True):
        torch.testing.assert_close(ours.double(), exact, atol=1e-2, rtol=2e-3)


@pytest.mark.parametrize(
    ("options", "error"),
    [({"window": 4}, ValueError), ({"window": 0, "causal": True}, ValueError), ({"window": 4.0}, TypeError)],
)
def test_a_bad_window_is_named(options, error):
    with pytest.raises(error, match="window is"):
        wb.attention(*operands("cpu"), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "copies"), [((1, 1, 65536, 64), 6), pytest.param((4, 32, 4096, 128), 8, id="q's gradient in fp32")]
)
def test_memory_is_linear_in_the_length(shape, copies):
    given = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    wb.attention(*given, causal=True).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < copies * given[0].nbytes


@pytest.mark.parametrize("target", [each for each in FORWARD if each.marks])
def test_past_two_to_the_31_elements(target):
    kernel, device = target
    q, k, v = operands(device, 128, 40, 128, (1, 1))
    small = wb.attention(q, k, v, kernel=kernel)
    large = wb.attention(q.repeat(1, 2**16 + 1, 1, 1), k, v, kernel=kernel)
    assert all(torch.equal(large[:, head], small[:, 0]) for head in (0, 2**16))


@pytest.mark.parametrize("shape", attention.awkward_shapes(), ids=str)
def test_fp32_on_the_cpu(shape):
    problem = wb.Problem(**shape, x="fp32", op="attention", device="cpu")
    check_op(problem, find("cpu_attention"), layouts={"q": "stepped", "v": "transposed"}, repeats=2)
