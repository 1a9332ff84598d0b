"""What every kernel in the catalog must get right. A new kernel joins with no edit here."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests.support.cases import LAYOUTS, Case, assert_right
from tests.support.targets import targets
from workbench.core.machine import machine_of
from workbench.core.problem import ACTIVATIONS
from workbench.formats import DTYPES
from workbench.ops import linear

SAMPLE = wb.Problem(64, 64, 64, "fp16")


@pytest.fixture(params=targets(SAMPLE))
def target(request):
    return request.param


def awkward_cases():
    """Every shape with every layout of every tensor, and seeded choices of the rest."""
    chance = random.Random(0)
    for shape in linear.awkward_shapes():
        columns = [chance.sample(LAYOUTS, len(LAYOUTS)) for _ in range(4)]
        for layouts in [("plain",) * 4, *zip(*columns, strict=True)]:
            yield Case(
                **shape,
                layouts=layouts,
                out=chance.choice(["", "", "fp32"]),
                bias=chance.random() < 0.5,
                residual=chance.random() < 0.5,
                activation=chance.choice(ACTIVATIONS),
            )
    yield Case(40, 48, 72, layouts=("broadcast", "broadcast", "plain", "broadcast"), residual=True)


@pytest.mark.parametrize(("index", "case"), list(enumerate(awkward_cases())), ids=str)
def test_awkward_shapes_and_layouts(target, index, case):
    kernel, device = target
    elements = [name for name in kernel.formats if name in DTYPES]
    replace(case, element=elements[index % len(elements)]).check(kernel, device)


@pytest.mark.parametrize("shape", [(5, 200, 1500), (300, 520, 136)])
@pytest.mark.parametrize("draw", range(4))
def test_configurations_drawn_from_the_space(target, shape, draw):
    kernel, device = target
    space = list(kernel.space(wb.Problem(*shape, "fp16"), machine_of(device)))
    config = random.Random(draw).choice(space[: 1 + len(space) * 3 // 4])  # what cannot fit comes last
    Case(*shape, element="fp16", bias=True, config=dict(config)).check(kernel, device)


@pytest.mark.parametrize(("k", "splits"), [(320, 4), (16, 8), (2000, 3), (8200, 100)])
@pytest.mark.parametrize("batch", [1, 2])
def test_split_k_runs_the_epilogue_once_even_with_empty_splits(target, k, splits, batch):
    kernel, device = target
    config = {"split_k": splits} if "split_k" in kernel.knobs(SAMPLE, machine_of(device)) else {}
    Case(9, 27, k, batch, bias=True, residual=True, activation="silu", config=config).check(kernel, device)


@pytest.mark.parametrize(
    ("a", "b"), [((2, 1, 9, 16), (3, 16, 24)), ((3, 9, 16), (2, 1, 16, 24)), ((2, 1, 2, 9, 11), (3, 1, 11, 5))]
)
def test_batches_broadcast(target, a, b):
    kernel, device = target
    torch.manual_seed(0)
    a, b = torch.randn(a, device=device).half(), torch.randn(b, device=device).half()
    assert_right(wb.matmul(a, b, alpha=0.125, out_dtype=torch.float32, kernel=kernel), a, b.mT, alpha=0.125)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_and_infinity_stay_in_their_own_row_or_column(target, activation):
    kernel, device = target
    torch.manual_seed(0)
    x, weight = torch.rand(20, 72, device=device).bfloat16() + 1, torch.rand(24, 72, device=device).bfloat16() + 1
    x[3, 71], weight[17, 0], x[5] = torch.nan, torch.inf, 0
    out = wb.linear(x, weight, activation=activation, kernel=kernel)
    affected = torch.zeros_like(out, dtype=torch.bool)
    affected[3], affected[:, 17] = True, True
    assert torch.equal(~out.isfinite(), affected)
    assert not out[5, :17].any()


def test_fp32_keeps_all_its_bits(target):
    kernel, device = target
    numbers = torch.arange(46 * 46.0, device=device).view(46, 46)
    if "fp32" in kernel.formats:
        assert torch.equal(wb.matmul(torch.eye(46, device=device), numbers, kernel=kernel), numbers)
    else:
        with pytest.raises(ValueError, match="not fp32"):
            wb.matmul(numbers, numbers, kernel=kernel)


def test_adding_in_place_repeats_bit_for_bit(target):
    kernel, device = target
    torch.manual_seed(0)
    a, b, c = (torch.randn(shape, device=device).bfloat16() for shape in [(24, 2048), (2048, 40), (24, 40)])
    results = [c.clone() for _ in range(3)]
    for result in results:
        wb.matmul(a, b, beta=2, c=result, out=result, kernel=kernel)
    assert_right(results[0], a, b.T, residual=c, beta=2)
    assert all(torch.equal(*pair) for pair in itertools.pairwise(results))
