"""What every kernel of wb.gram must get right. A new one joins with no edit here."""

import math
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from scipy.linalg.lapack import dlauum

import workbench as wb
from tests.support.cases import LAYOUTS
from tests.support.ops import check_op, space_of
from tests.support.targets import targets, targets_by_case
from workbench.core import Config
from workbench.ops import gram
from workbench.selection.catalog import find

everywhere = pytest.mark.parametrize("target", targets(wb.Problem(64, 64, op="gram")))
FORMATS = gram.SIGNATURES["gram"].formats


class Case(NamedTuple):
    problem: wb.Problem
    layout: str = "plain"

    def __str__(self):
        return f"{self.problem.label} {self.layout}"


def drawn(index, shape, draw):
    problem = wb.Problem(**shape, x=FORMATS[(index + draw) % 4], op="gram")
    return Case(problem, LAYOUTS[(index // 4 + 2 * draw + index) % len(LAYOUTS)])


AWKWARD = [drawn(index, shape, draw) for index, shape in enumerate(gram.awkward_shapes()) for draw in range(3)]
LAID_OUT = [Case(wb.Problem(136, n, op="gram", batch=2), layout) for n in (520, 301) for layout in LAYOUTS]
LARGE = [
    Case(wb.Problem(4360, 4360, x=element, op="gram", options={"triangular": triangular}))
    for element in FORMATS
    for triangular in gram.TRIANGLES
]


def on_the_card(cases):
    return [each for each in targets_by_case(cases) if each.marks]


def check_symmetric(problem, *more, **options):
    out = check_op(problem, *more, **options).out
    assert torch.equal(out, out.mT)


@pytest.mark.parametrize(("target", "case"), targets_by_case(AWKWARD) + on_the_card(LAID_OUT))
def test_awkward_shapes_and_layouts(target, case):
    kernel, device = target
    check_symmetric(replace(case.problem, device=device), kernel, layouts={"x": case.layout})


@everywhere
@pytest.mark.parametrize("squares", range(1, 6))
def test_every_tile_is_found_whatever_their_count(target, squares):
    kernel, device = target
    default = space_of(wb.Problem(20, 20, op="gram", device=device), kernel)[0]
    tile = Config(block_m=128, block_n=256, stages=3) if "stages" in default else Config(block_m=16, block_n=32)
    problem = wb.Problem(20, tile.block_n * squares - 3, op="gram", batch=2, device=device)
    check_op(problem, kernel, default and Config(default, **tile))


@pytest.mark.parametrize("target", targets(wb.Problem(64, 64, x="fp64", op="gram")))
@pytest.mark.parametrize(("m", "splits"), [(700, 3), (20, 4)])
@pytest.mark.parametrize("element", ["fp16", "fp64"])
def test_split_k_even_with_empty_splits(target, m, splits, element):
    kernel, device = target
    problem = wb.Problem(m, 70, x=element, op="gram", batch=2, device=device)
    config = space_of(problem, kernel)[0]
    check_symmetric(problem, kernel, config and Config(config, split_k=splits), repeats=2)


@pytest.mark.hopper
@pytest.mark.parametrize(("side", "parts", "m"), [(64, 8, 300), (64, 3, 3000), (128, 4, 3000)])
def test_a_cluster_s_sums_are_symmetric_on_the_diagonal_too(side, parts, m):
    config = Config(block_m=side, block_n=side, stages=6, cluster_k=parts)
    check_symmetric(wb.Problem(m, 328, op="gram", batch=2), find("cuda_gram"), config, repeats=2)


@pytest.mark.parametrize(("target", "case"), on_the_card(LARGE))
def test_many_tiles_in_each_of_the_likeliest_shapes(target, case):
    kernel, device = target
    problem = replace(case.problem, device=device)
    by_tile = {(each.block_m, each.block_n): each for each in reversed(space_of(problem, kernel)[:6])}
    for config in by_tile.values():
        check_symmetric(problem, kernel, config, repeats=2)


@pytest.mark.parametrize("target", targets(wb.Problem(64, 64, op="gram", options={"triangular": "lower"})))
@pytest.mark.parametrize("triangular", ["lower", "upper"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 1e-5), (torch.half, 1e-3)])
def test_a_triangle_gives_what_lauum_does_whatever_lies_in_the_other(target, triangular, dtype, tolerance):
    kernel, device = target
    torch.manual_seed(0)
    x = (torch.randn(104, 104, dtype=torch.float64) / 10).to(dtype)
    half = torch.from_numpy(dlauum(x.double().numpy(), lower=triangular == "lower")[0])
    half = half.tril() if triangular == "lower" else half.triu()
    other = torch.ones_like(x, dtype=torch.bool).triu(1)
    x[other if triangular == "lower" else other.T] = math.nan
    out = wb.gram(x.to(device), triangular=triangular, kernel=kernel)
    assert out.dtype == dtype
    torch.testing.assert_close(out.cpu().double(), half + half.T - half.diag().diag(), atol=tolerance, rtol=0)


@everywhere
def test_nan_stays_in_its_own_row_and_column(target):
    kernel, device = target
    x = torch.ones(72, 40, device=device, dtype=torch.bfloat16)
    x[71, 3], x[0, 37], x[:, 5] = math.nan, math.inf, 0
    affected = torch.zeros(40, 40, dtype=torch.bool, device=device)
    affected[[3, 37]], affected[:, [3, 37]] = True, True
    out = wb.gram(x, kernel=kernel)
    assert torch.equal(~out.isfinite(), affected)
    assert not out[5, 6:37].any()


@everywhere
@pytest.mark.parametrize("shape", [(2, 3), (2, 1, 3)])
def test_batches_with_any_strides(target, shape):
    kernel, device = target
    x = torch.randint(-3, 4, (3, 24, 16), device=device).half().expand(*shape, -1, -1)
    assert torch.equal(wb.gram(x, kernel=kernel).float(), x.float().mT @ x.float())


@pytest.mark.parametrize(("target", "case"), on_the_card([Case(wb.Problem(16, 46400, x="fp16", op="gram"))]))
def test_past_two_to_the_31_outputs(target, case):
    x = torch.randint(-3, 4, case.problem.mnk[:2], device="cuda").half()
    out = wb.gram(x, kernel=target[0])
    assert torch.equal(out[-200:], x.T[-200:] @ x)
    assert torch.equal(out[:, -200:], x.T @ x[:, -200:])
