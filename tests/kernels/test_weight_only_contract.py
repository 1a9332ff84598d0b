"""What every GPU kernel for unquantized x and a quantized weight must get right."""

import random
from functools import partial

import pytest
import torch

import workbench as wb
from tests.support.mixed import MixedCase, at_random
from tests.support.targets import on_a_card, takers, targets_by_case
from tests.support.targets import targets as any_targets
from workbench.core.machine import machine_of
from workbench.formats import DTYPES, parse
from workbench.formats.names import INTEGERS
from workbench.functional.quantized_operands import emulation
from workbench.kernels.ampere.block import Knobs
from workbench.ops import linear
from workbench.selection.catalog import find

BLOCKS = ("row", "g32", "g64", "g128")
FORMATS = [f"{element}/{block}{mode}" for element in INTEGERS for block in BLOCKS for mode in ("", "/asym")]
FORMATS += [f"e4m3/{block}" for block in (*BLOCKS, "128x128")]
FORMATS += ["e5m2/g64", "int4/tensor/asym", "int4/g96", "int3/g256", "int2/32x384/asym", "int4/g20/asym", "int8/column"]


def gpu_targets(problem):
    """What the CPU emulates never reaches a kernel, so the interpreter cannot see it."""
    for name, (kernel, device), marks in takers(problem):
        if device == "cuda" or (name.endswith("interpreted") and not emulation(problem.x, problem.weight, on_cpu=True)):
            yield name, (kernel, device), marks


targets, by_case = partial(any_targets, takers=gpu_targets), partial(targets_by_case, takers=gpu_targets)


def format_cases():
    """K ends in a short group, and for the widest in a short step too."""
    chance = random.Random(0)
    for place, weight in enumerate(FORMATS):
        yield at_random(chance, {"m": (1, 3, 4, 2, 1)[place % 5], "n": 75, "k": (1184, 1240, 1089)[place % 3]}, weight)
        if place % 2:  # beyond 32 rows, the Hopper kernel scales the weights and not their sums
            yield at_random(chance, {"m": 70, "n": 75, "k": 1240}, weight)


def shape_cases():
    chance = random.Random(1)
    for shape in [*linear.awkward_shapes(), {"m": 2, "n": 33, "k": 192, "batch": 5}]:
        for x in ("bf16", "fp16", "fp32"):
            yield at_random(chance, shape, chance.choice(FORMATS), x)


@pytest.mark.parametrize(("target", "case"), by_case(format_cases()))
@pytest.mark.one_in(3)
def test_every_width_block_and_zero_point_mode(target, case):
    case.check(*target)


@pytest.mark.parametrize(("target", "case"), by_case(shape_cases()))
@pytest.mark.one_in(2)
def test_awkward_shapes_and_layouts(target, case):
    case.check(*target)


def other_cases():
    """Floats and tables, scales of one byte, and 8-bit x. Each meets a few rows of x, and many."""
    chance = random.Random(2)
    weights = [
        "mxfp4",
        "nvfp4",
        "mxfp8",
        "nf4/g64",
        "nf4/g128",
        "nf4/row",
        "e2m1/g128",
        "e1m1/g32",
        "e2m0/g64/scale:e4m3",
    ]
    weights += [
        "e1m0/g128/scale:e8m0",
        "codebook:-1:1/g32",
        "int4/g32/scale:e8m0",
        "int8/g64/asym/scale:e4m3",
        "nf4/g20",
    ]
    for place, weight in enumerate(weights):
        for m, x in zip((1 + place % 4, 70), ("bf16", "fp16")[:: 1 if place % 2 else -1], strict=True):
            yield at_random(chance, {"m": m, "n": 75, "k": 1184 if weight == "nvfp4" else 1240}, weight, x)
    for m, x, weight in [(2, "bf16", "mxfp4"), (70, "fp16", "mxfp4"), (4, "fp16", "nvfp4"), (70, "bf16", "nvfp4")]:
        yield at_random(chance, {"m": m, "n": 40, "k": 1184, "batch": 2}, weight, "fp16" if x == "bf16" else "bf16")
    for place, weight in enumerate(
        ["int4/g128", "int4/g32/asym", "int4/row", "int4/g256/asym", "int4/g64", "int4/g96"]
    ):
        for x in ("int8/row", ("e4m3/row", "e5m2/tensor")[place % 3 == 2]):
            yield at_random(chance, {"m": (3, 70, 150)[place % 3], "n": 75, "k": (1240, 1089)[place % 2]}, weight, x)
    for m, k in ((12, 1216), (40, 64), (150, 1088)):  # MXFP4's scales then go in pairs
        yield at_random(chance, {"m": m, "n": 75, "k": k}, "mxfp4", "bf16")


@pytest.mark.parametrize(("target", "case"), by_case(other_cases()))
@pytest.mark.one_in(3)
def test_fp4_tables_scales_of_one_byte_and_8_bit_x(target, case):
    case.check(*target)


def mixed_knobs(block_m, block_n, warpgroups, block_k=128, stages=3, cluster_n=1, cluster_k=1):
    return dict(locals())


MIXED_CONFIGS = [
    mixed_knobs(256, 128, 2, block_k=64, cluster_n=2),
    mixed_knobs(128, 256, 2),
    mixed_knobs(144, 192, 3),
    mixed_knobs(16, 256, 4, block_k=256, cluster_k=3),
    mixed_knobs(40, 128, 1, block_k=256, stages=2),
    mixed_knobs(64, 64, 1, cluster_n=2, cluster_k=4),
    mixed_knobs(8, 128, 2, cluster_k=8),
]


AMPERE_CONFIGS = [(128, 256, 128, 2, 2, 1), (8, 64, 256, 3, 1, 2), (48, 128, 128, 4, 1, 3), (16, 128, 128, 6, 2, 1)]
AMPERE_FORMATS = [
    *(("bf16", weight) for weight in ("int4/g32/asym", "int2/g128", "mxfp4", "nvfp4", "nf4/g128", "int4/row")),
    *(("fp16", "int3/g64"), ("int8/row", "int4/g128"), ("e4m3/row", "int4/g32")),
]


def mechanism_cases():
    for weight in ("int4/g32/asym", "int2/g128", "int4/row"):
        for config in MIXED_CONFIGS:
            yield "cuda_mixed", MixedCase(wb.Problem(600, 8392, 704, "bf16", weight, out="fp32", bias=True), config)
    gated = {"op": "gated_linear", "activation": "silu", "bias": True}
    for config in (mixed_knobs(128, 128, 2, cluster_n=2), mixed_knobs(24, 64, 1, cluster_k=2)):
        yield "cuda_mixed", MixedCase(wb.Problem(600, 4200, 704, "fp16", "int3/g64/asym", **gated), config)
    for x, weight in (("bf16", "mxfp4"), ("bf16", "nvfp4"), ("bf16", "nf4/g128")):
        for config in MIXED_CONFIGS[:4]:
            yield "cuda_mixed", MixedCase(wb.Problem(600, 8392, 704, x, weight, out="fp32", bias=True), config)
    for x in ("int8/row", "e4m3/row"):
        for config in (mixed_knobs(160, 128, 2, cluster_n=2), mixed_knobs(96, 192, 3, 256), MIXED_CONFIGS[3]):
            yield "cuda_mixed", MixedCase(wb.Problem(600, 8392, 704, x, "int4/g128", out="fp32", bias=True), config)
    for place, (x, weight) in enumerate(AMPERE_FORMATS):
        for config in AMPERE_CONFIGS[place % 2 :: 2]:
            problem = wb.Problem(300, 1096, 704, x, weight, out="fp32", bias=True)
            yield "cuda_ampere_mixed", MixedCase(problem, dict(zip(Knobs._fields, config, strict=True)))
    for block_n, warps, stages in ((16, 1, 2), (32, 3, 2), (64, 2, 3), (16, 16, 2)):
        config = {"block_n": block_n, "warps": warps, "stages": stages}
        yield "cuda_decode", MixedCase(wb.Problem(2, 9001, 1600, "bf16", "int4/g128/asym", out="fp32"), config)
    yield "cuda_decode", MixedCase(wb.Problem(3, 20000, 700, "fp16", "int3/g64", **gated), {"block_n": 8})
    yield "dequantize_first", MixedCase(wb.Problem(70, 1100, 2000, "bf16", "int4/96x64/asym", **gated), {"slab": 1})


@pytest.mark.parametrize(
    ("kernel", "case"),
    [pytest.param(name, case, marks=on_a_card(find(name), case.problem)) for name, case in mechanism_cases()],
    ids=str,
)
def test_every_mechanism(kernel, case):
    if kernel == "cuda_decode" and case.config.get("warps") == 16 and machine_of("cuda").arch not in (80, 90):
        pytest.skip("these stages need more than 99 KiB")
    case.check(kernel, "cuda")


def every_code(element):
    form = parse(element)
    return torch.arange(2**form.bits).byte() if form.asym else form.element.every_code()


@pytest.mark.parametrize(
    ("target", "weight", "x"),
    [
        pytest.param(target, weight, x, id=f"{name}-{weight}-{x}", marks=marks)
        for weight in (
            "int2/row",
            "int3/row/asym",
            "int4/row",
            "int8/row",
            "int8/row/asym",
            "e4m3/row",
            "e5m2/row",
            "e2m1/row",
            "e3m0/row",
            "e1m1/row",
            "codebook:3:-96:0.5/row",
        )
        for x in ("bf16", "fp16")
        for name, target, marks in gpu_targets(wb.Problem(4, 8, 8, x, weight))
    ],
)
def test_every_code_decodes_exactly_in_every_place(target, weight, x):
    """Rows of the identity read the weight back. Three-bit codes straddle words, so each place is its own case."""
    (kernel, device), values = target, every_code(weight)
    codes = values[(torch.arange(len(values))[:, None] + 5 * torch.arange(32)) % len(values)]
    zeros = torch.arange(len(values)).flip(0)[:, None] if "asym" in weight else None
    q = wb.QTensor.from_codes(codes, 1.0, weight, zeros).to(device)
    rows = torch.eye(32, dtype=DTYPES[x], device=device).split(4)
    read = torch.cat([wb.linear(each, q, out_dtype=torch.float32, kernel=kernel) for each in rows]).T.cpu()
    assert torch.equal(read, parse(weight).element.decode(codes) - (0 if zeros is None else zeros))


def ways_to_cut_k():
    """For each kernel: tiles wider than a group, splits that straddle groups, and more splits than K has tiles."""
    ways = {
        "cuda_decode": [{"warps": 1}, {"warps": 8}],
        "cuda_mixed": [
            mixed_knobs(8, 64, 1, block_k, 3, 1, splits) for block_k, splits in ((256, 1), (64, 4), (64, 8))
        ],
        "cuda_ampere_mixed": [
            {"block_m": 8, "block_n": 64, "warpgroups": 1, "block_k": block_k, "stages": 3, "split_k": splits}
            for block_k, splits in ((256, 1), (64, 4), (64, 8))
        ],
        "triton_mixed": [{"block_k": 128, "split_k": 1}, {"block_k": 64, "split_k": 4}, {"block_k": 32, "split_k": 8}],
    }
    for name, (kernel, device), marks in gpu_targets(wb.Problem(1, 8, 8, "bf16", "int4/g32")):
        for config in ways.get(name.removesuffix("-interpreted"), [None]):
            yield pytest.param(kernel, device, config, id=f"{name}-{[*(config or {}).values()]}", marks=marks)


@pytest.mark.parametrize(("kernel", "device", "config"), list(ways_to_cut_k()))
@pytest.mark.parametrize(("group", "k"), [(32, 320), (64, 16), (128, 192), (256, 1408)])
def test_each_group_meets_its_own_scale_and_the_epilogue_runs_once(kernel, device, config, group, k):
    """Every other group counts against the sum, so a relu, or a bias, in each split would show."""
    groups = torch.arange(k) // group
    scales = (-1.0) ** groups.unique() * (groups.unique() + 1)
    weight = wb.QTensor.from_codes(torch.ones(40, k).char(), scales.repeat(40, 1).bfloat16(), f"int4/g{group}")
    x, bias = torch.ones(1, k, device=device).bfloat16(), torch.full((40,), 1000.0, device=device)
    torch.full((1 << 16,), torch.nan, device=device)  # for a workspace to be made of
    options = {"activation": "relu", "out_dtype": torch.float32, "kernel": kernel, "config": config}
    assert wb.linear(x, weight.to(device), bias, **options).unique().tolist() == [scales[groups].sum() + 1000]


@pytest.mark.parametrize("target", targets(wb.Problem(4, 8, 8, "bf16", "int4/g32")))
@pytest.mark.parametrize("form", ["int4/g128/asym", "int3/g32", "int8/row", "mxfp4", "nvfp4", "nf4/g64"])
def test_zeros_stay_zeros_and_nan_stays_in_its_row_or_column(target, form):
    kernel, device = target
    torch.manual_seed(0)
    x, weight = (torch.randn(rows, 352 if form == "nvfp4" else 328).to(device, torch.bfloat16) for rows in (4, 24))
    x[3, 327], x[1, 0], weight[17, 327], x[2], weight[9] = torch.nan, torch.inf, torch.inf, 0, 0
    out = wb.linear(x, wb.quantize(weight, form), kernel=kernel)
    affected = torch.zeros_like(out, dtype=torch.bool)
    affected[[1, 3]], affected[:, 17] = True, True
    assert torch.equal(~out.isfinite(), affected)
    assert not out[2, :17].any()
    assert not out[0, 9]


@pytest.mark.parametrize("target", targets(wb.Problem(4, 8, 64, "fp16", "int8/g32")))
@pytest.mark.parametrize(("x", "size"), [("fp16", 1e-3), ("fp16", 1e4), ("bf16", 1e-30), ("bf16", 1e30)])
def test_weights_near_the_ends_of_x_s_range_lose_no_more_than_their_rounding(target, x, size):
    """At 1e-3, an int8 scale is a subnormal of fp16."""
    kernel, device = target
    torch.manual_seed(0)
    weight = wb.quantize(torch.randn(24, 64).to(device) * size, "int8/g32")
    out = wb.linear(torch.eye(4, 64).to(device, DTYPES[x]), weight, out_dtype=torch.float32, kernel=kernel)
    number = torch.finfo(DTYPES[x])
    torch.testing.assert_close(out, weight.dequantize().T[:4], rtol=0.51 * number.eps, atol=number.tiny * number.eps)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["int4/g128", "int3/g32", "int2/g64", "int8/g128", "mxfp4", "e2m1/g64"])
def test_a_few_large_scales_among_small_ones_round_each_weight_once(form):
    """Scales from 2 up cannot be folded into the decoding."""
    torch.manual_seed(0)
    group = parse(form).block_cols
    sizes = torch.where(torch.rand(256, 1024 // group) < 0.01, 3e3, 0.02).repeat_interleave(group, 1)
    weight = wb.quantize((torch.randn(256, 1024) * sizes).to("cuda", torch.bfloat16), form)
    rows, right = torch.eye(1024).to("cuda", torch.bfloat16), weight.dequantize().T.bfloat16()
    mixed = "cuda_mixed" if machine_of("cuda").arch == 90 else "cuda_ampere_mixed"
    assert torch.equal(wb.linear(rows, weight, kernel=mixed), right)
    assert torch.equal(wb.linear(rows[::257].contiguous(), weight, kernel="cuda_decode"), right[::257])


@pytest.mark.parametrize("target", targets(wb.Problem(4, 8, 64, "fp16", "int8/g32")))
@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        ("int4/g128", torch.float32),
        ("int3/g32/asym", torch.bfloat16),
        ("e5m2/g32", torch.float32),
        ("int8/g16", torch.float32),
        ("mxfp4", torch.bfloat16),
        ("codebook:-7680:-3328:-1280:384:1664:4864:8064/g64", torch.float32),
    ],
)
def test_weights_beyond_fp16_s_range_multiply_fp16_rightly(target, form, dtype):
    """Each row has a size of its own, from far below fp16's range to far above."""
    kernel, device = target
    is_emulated = emulation("fp16", form, on_cpu=device == "cpu")
    if is_emulated or kernel.refusal(wb.Problem(4, 8, 64, "fp16", form), machine_of(device)):
        pytest.skip(f"{kernel} does not take {form}")
    torch.manual_seed(0)
    m, n, k = (72, 80, 1280) if device == "cuda" else (4, 24, 256)
    gate, up = ((torch.randn(n, k) * torch.logspace(-9, 9, n)[:, None]).to(device, dtype) for _ in range(2))
    x, gate, up = torch.randn(m, k).half().to(device), wb.quantize(gate, form), wb.quantize(up, form)
    by_gate, by_up = (x.double() @ each.dequantize(torch.float64).T for each in (gate, up))
    options, calls = {"out_dtype": torch.float32, "kernel": kernel}, x.split(4 if kernel.name == "cuda_decode" else m)
    for out, right in [
        (torch.cat([wb.linear(each, gate, **options) for each in calls]), by_gate),
        (torch.cat([wb.gated_linear(each, gate, up, activation=None, **options) for each in calls]), by_gate * by_up),
    ]:
        assert ((out - right).norm(dim=0) <= 2e-3 * right.norm(dim=0)).all()
