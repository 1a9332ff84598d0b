"""What every kernel of wb.gram must get right. A new one joins with no edit here."""

import math
import random

import pytest
import torch
from scipy.linalg.lapack import dlauum

import workbench as wb
from tests.support.cases import LAYOUTS
from tests.support.ops import check_op, space_of
from tests.support.targets import targets
from workbench.core import Config
from workbench.ops import gram

TARGETS = targets(wb.Problem(64, 64, op="gram"))
FORMATS = gram.SIGNATURES["gram"].formats


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param


@pytest.mark.parametrize(("index", "shape"), list(enumerate(gram.awkward_shapes())), ids=str)
@pytest.mark.parametrize("draw", range(3))
def test_awkward_shapes_and_layouts(target, index, shape, draw):
    kernel, device = target
    problem = wb.Problem(**shape, x=FORMATS[(index + draw) % 4], op="gram", device=device)
    out = check_op(problem, kernel, layouts={"x": LAYOUTS[(index // 4 + 2 * draw + index) % len(LAYOUTS)]}).out
    assert torch.equal(out, out.mT)


@pytest.mark.parametrize("squares", range(1, 6))
def test_every_tile_is_found_whatever_their_count(target, squares):
    kernel, device = target
    problem = wb.Problem(20, 32 * squares - 3, op="gram", batch=2, device=device)
    config = space_of(problem, kernel)[0]
    check_op(problem, kernel, config and Config(config, block_m=16, block_n=32, num_warps=4))


@pytest.mark.parametrize(("m", "splits"), [(700, 3), (20, 4)])
@pytest.mark.parametrize("element", ["fp16", "fp64"])
def test_split_k_even_with_empty_splits(target, m, splits, element):
    kernel, device = target
    problem = wb.Problem(m, 70, x=element, op="gram", batch=2, device=device)
    config = space_of(problem, kernel)[0]
    out = check_op(problem, kernel, config and Config(config, split_k=splits), repeats=2).out
    assert torch.equal(out, out.mT)


@pytest.mark.parametrize("target", [each for each in TARGETS if each.marks])
@pytest.mark.parametrize("element", FORMATS)
@pytest.mark.parametrize("triangular", gram.TRIANGLES)
def test_many_tiles_in_drawn_configurations(target, element, triangular):
    kernel, device = target
    problem = wb.Problem(4360, 4360, x=element, op="gram", device=device, options={"triangular": triangular})
    default, *others = space_of(problem, kernel)
    for config in (default, random.Random(problem.key).choice(others[:5])):
        out = check_op(problem, kernel, config, repeats=2).out
        assert torch.equal(out, out.mT)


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


def test_nan_stays_in_its_own_row_and_column(target):
    kernel, device = target
    x = torch.ones(72, 40, device=device, dtype=torch.bfloat16)
    x[71, 3], x[0, 37], x[:, 5] = math.nan, math.inf, 0
    affected = torch.zeros(40, 40, dtype=torch.bool, device=device)
    affected[[3, 37]], affected[:, [3, 37]] = True, True
    out = wb.gram(x, kernel=kernel)
    assert torch.equal(~out.isfinite(), affected)
    assert not out[5, 6:37].any()


@pytest.mark.parametrize("shape", [(2, 3), (2, 1, 3)])
def test_batches_with_any_strides(target, shape):
    kernel, device = target
    x = torch.randint(-3, 4, (3, 24, 16), device=device).half().expand(*shape, -1, -1)
    assert torch.equal(wb.gram(x, kernel=kernel).float(), x.float().mT @ x.float())


@pytest.mark.gpu
def test_past_two_to_the_31_outputs():
    x = torch.randint(-3, 4, (16, 46400), device="cuda").half()
    out = wb.gram(x)
    assert torch.equal(out[-200:], x.T[-200:] @ x)
    assert torch.equal(out[:, -200:], x.T @ x[:, -200:])
