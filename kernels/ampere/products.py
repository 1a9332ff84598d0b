"""Products on chips without wgmma: sm_80, sm_86 and sm_89, and Blackwell, which has other instructions in its place.

All warps copy a ring of stages by `cp.async`. Each multiplies 16 or 32 rows of the weight by the whole tile of x, which
it reads by `ldmatrix`. Quantized weights are decoded in registers, from the same packed layout as on Hopper.

block_m, block_n, block_k   the tile
warpgroups                  of four warps, that share its block_n rows of the weight, 64 or 128 each
stages                      of the ring
split_k                     splits K through a workspace
"""

import math
from functools import partial
from typing import Any

from workbench.core import Config, Launch, Machine, Problem, Space, cdiv, kernel
from workbench.core.kernel import W4A8
from workbench.core.problem import PRODUCTS
from workbench.formats.names import BYTES
from workbench.ops.linear import LinearArgs

from ..common.operands import check_chip, check_whole_sums, four_axes, tiling
from ..common.split_k import split_k
from ..common.tiles.parts import check_scales, fused_epilogue
from ..common.tma import check_extents
from ..weight_only.operands import WEIGHTS, aligned, declines_narrow
from .block import checked
from .launch import ampere_launch
from .model import estimate, space

CHIPS: dict[str, Any] = {
    "archs": frozenset(range(80, 1000)) - {90},
    "needs": "a GPU of sm_80 or later, other than sm_90",
}


def _space(problem: Problem, machine: Machine) -> Space:
    return space(problem, machine, problem.gated)


def _product(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    knobs = checked(problem, problem.gated, config)
    check_extents(args)
    args, before = aligned(four_axes(args))
    args, total = split_k(args, knobs.split_k)
    epilogue = fused_epilogue(args, chunk_cols := math.gcd(knobs.block_m, 32), transposed=True)
    product = ampere_launch(
        problem,
        args,
        knobs,
        epilogue._replace(macros={**epilogue.macros, "CHUNK_COLS": chunk_cols, "CHUNK_SLOTS": 1}),
        units=(cdiv(problem.n, knobs.block_n), cdiv(problem.m, knobs.block_m)),
        tiling=tiling(args, knobs.block_m, knobs.block_n, knobs.split_k),
    )
    return [*before, product, *total]


def _declines(problem: Problem, machine: Machine) -> str:
    return check_scales(problem) or check_chip(problem, machine) or check_whole_sums(problem)


@kernel(PRODUCTS, _space, formats=("fp16", "bf16", *BYTES), priority=5, declines=_declines, estimate=estimate, **CHIPS)
def cuda_ampere(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return _product(problem, args, config)


@kernel(
    PRODUCTS,
    _space,
    formats=("fp16", "bf16", *WEIGHTS, W4A8),
    any_integers=True,
    priority=30,
    declines=partial(declines_narrow, takes_w4a8=True),
    estimate=estimate,
    **CHIPS,
)
def cuda_ampere_mixed(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return _product(problem, args, config)
