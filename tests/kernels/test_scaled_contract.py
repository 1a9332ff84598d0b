"""What every kernel for 8-bit or gated products must get right."""

import random

import pytest
import torch

import workbench as wb
from tests.support.cases import LAYOUTS
from tests.support.scaled import ScaledCase
from tests.support.targets import targets, targets_by_case
from workbench.core.machine import machine_of
from workbench.core.problem import ACTIVATIONS
from workbench.ops import linear

from .test_hopper import knobs

BLOCK = ("e4m3/g128", "e4m3/128x128")
FORMATS = [
    ("e4m3/tensor", "e4m3/tensor"),
    ("e4m3/row", "e4m3/row"),
    ("e5m2/row", "e4m3/tensor"),
    BLOCK,
    ("e5m2/g128", "e5m2/g128"),
    ("int8/row", "int8/row"),
    ("int8/tensor", "int8/row"),
    ("int8/g32", "int8/32x32"),
]


def cases():
    chance = random.Random(0)
    for shape in [*linear.awkward_shapes(), {"m": 256, "n": 256, "k": 192}]:
        for x, weight in [*chance.sample(FORMATS, 3), BLOCK, ("bf16", "bf16")]:
            gated = x == "bf16" or chance.random() < 0.3
            problem = wb.Problem(
                **shape,
                x=x,
                weight=weight,
                op="gated_linear" if gated else "linear",
                out=chance.choice(["bf16", "fp16", "fp32", *["e4m3", "e5m2"] * gated]),
                bias=chance.random() < 0.5,
                residual=not gated and chance.random() < 0.4,
                activation=chance.choice(ACTIVATIONS),
                accumulate=chance.choice(["accurate", "accurate", "fast"]),
            )
            yield ScaledCase(problem, tuple(chance.choice(("plain", *LAYOUTS)) for _ in range(4)))


def is_taken(parameters):
    """cuda_decode leaves a transposed 16-bit operand to the kernels that read it in place."""
    (kernel, _), case = parameters.values
    return kernel.name != "cuda_decode" or not any("transposed" in each for each in case.layouts[:2])


@pytest.mark.parametrize(("target", "case"), [*filter(is_taken, targets_by_case(cases()))])
def test_awkward_shapes_formats_and_layouts(target, case):
    case.check(*target)


def hopper_cases():
    deep = {"block_k": 128}
    shared = [
        knobs(128, 128, **deep),
        knobs(256, 128, cluster_n=2, **deep),
        knobs(192, 64, cluster_m=2, block_k=256),
        knobs(16, 64, swap=1, cluster_k=3, block_k=512),
        knobs(48, 256, swap=1, cluster_k=2, **deep),
    ]
    for formats in (FORMATS[1], BLOCK, FORMATS[5]):
        for config in shared + [knobs(64, 32, split_k=4, **deep)] * (formats != FORMATS[5]):
            yield ScaledCase(wb.Problem(1100, 4136, 1296, *formats, bias=True), config=config)
    for width in (96, 160, 192):  # tiles that start within a block of scales
        yield ScaledCase(wb.Problem(1100, 4136, 1296, *BLOCK), config=knobs(128, width, **deep))
    # K in whole rounds of four steps, so that aligned scales load as vectors.
    whole = wb.Problem(1100, 4136, 2048, *BLOCK)
    tiles = [knobs(256, 128, **deep), knobs(192, 64, block_k=256), *(knobs(128, each, **deep) for each in (96, 192))]
    for config in (*tiles, knobs(64, 32, cluster_k=2, split_k=2, **deep), knobs(64, 8, cluster_k=3, **deep)):
        yield ScaledCase(whole, config=config)
    for layout in ("shifted", "padded", "transposed"):
        yield ScaledCase(whole, ("plain", "plain", "plain", layout), tiles[0])
    for config in (knobs(256, 64, **deep), knobs(128, 96, **deep)):
        yield ScaledCase(wb.Problem(300, 328, 1024, *BLOCK, op="gated_linear", batch=3), config=config)
    for formats, out in ((("fp16", "fp16"), "fp16"), (FORMATS[0], "e4m3"), (BLOCK, "bf16")):
        problem = wb.Problem(1100, 2064, 640, *formats, op="gated_linear", activation="silu", bias=True, out=out)
        for config in (knobs(256, 64, cluster_m=2, **deep), knobs(64, 32, cluster_k=2, **deep)):
            yield ScaledCase(problem, config=config | {"stages": 2})


@pytest.mark.hopper
@pytest.mark.parametrize("case", list(hopper_cases()), ids=str)
def test_every_mechanism_of_the_hopper_kernel(case):
    case.check("cuda_hopper", "cuda")


@pytest.mark.parametrize(
    ("target", "splits"),
    [
        pytest.param(*each.values, splits, id=f"{each.id}-{splits}", marks=each.marks)
        for each in targets(wb.Problem(8, 8, 8, "int8"))
        for splits in ((1,) if each.id.startswith("cuda_ampere") else (1, 3))  # that one never splits integer sums
    ],
)
def test_int8_sums_are_exact_at_full_range(target, splits):
    """The first half of K sums far past what fp32 holds exactly, and the second half takes it back."""
    kernel, device = target
    torch.manual_seed(0)
    x, weight = (torch.randint(100, 128, (rows, 3000), device=device, dtype=torch.int8) for rows in (5, 24))
    x, weight = torch.cat([x, x], 1), torch.cat([weight, -weight], 1)
    x[:, -1], weight[:, 0] = -128, -128
    knob = {"cuda_hopper": "cluster_k", "cpu_generated": "threads"}.get(kernel.name, "split_k")
    operands = [wb.QTensor.from_codes(codes, 1.0, "int8") for codes in (x, weight)]
    out = wb.linear(*operands, kernel=kernel, config=None if kernel.peer else {knob: splits})
    assert torch.equal(out.double(), x.double() @ weight.double().T)


@pytest.mark.parametrize("target", targets(wb.Problem(8, 8, 8, "e4m3")))
def test_accurate_sums_keep_small_terms_beside_a_large_one(target):
    kernel, device = target
    x = torch.ones(16, 4096, device=device)
    x[:, 0] = 448
    q = wb.quantize(x, "e4m3", scale=1.0)
    out = wb.linear(q, q, kernel=kernel, config=None if kernel.peer else {"split_k": 1})
    assert 204672 <= out.min() <= out.max() <= 204799


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("kernel", "config"), [("cuda_hopper", {"cluster_k": 1}), ("triton_portable", {"block_m": 64, "block_n": 64})]
)
def test_fast_sums_lose_them(kernel, config):
    x = torch.ones(64, 4096, device="cuda")
    x[:, 0] = 448
    q = wb.quantize(x, "e4m3", scale=1.0)
    assert wb.linear(q, q, accumulate="fast", kernel=kernel, config={"split_k": 1, **config}).max() < 201000


@pytest.mark.parametrize("form", ["e4m3/row", "e4m3/tensor", "e4m3/g128", "int8/row"])
def test_zero_rows_give_zeros_and_nan_stays_in_its_row_or_column(device, form):
    torch.manual_seed(0)
    x, weight = torch.randn(20, 320, device=device), torch.randn(24, 320, device=device)
    x[3, 319], weight[17, 0], x[5] = torch.nan, torch.inf, 0
    out = wb.linear(wb.quantize(x, form), wb.quantize(weight, form))
    affected = torch.zeros_like(out, dtype=torch.bool)
    affected[3], affected[:, 17] = True, True
    assert torch.equal(~out.isfinite(), affected)
    assert not out[5, :17].any()
    assert wb.last_choice().ours == (form == "int8/row" or machine_of(device).arch >= 89)
