"""Experts in Triton, for sm_80 onward, with any strides and any format that the dense Triton kernels take.

A program finds its group from the counts. There are programs for the most tiles that any routing can make, and those
that are left over end at once. The product is transposed, since a group has few rows.
"""

from typing import Any

import triton
import triton.language as tl

from workbench.core import Config, Launch, Machine, Problem, Space, cdiv, kernel
from workbench.core.kernel import W4A8
from workbench.formats import DTYPES, parse
from workbench.ops import moe
from workbench.ops.grouped_linear import plain_product, usual_rows
from workbench.ops.linear import LinearArgs
from workbench.ops.moe import MoeArgs

from ..common.operands import grid, matrices, require
from ..common.triton_parts import block_scales, finish, follow_previous_grid, pointers, times_sigmoid
from ..dense import portable as dense
from ..dense import triton_space
from ..quantize.blocks import triton_blocks
from ..weight_only import portable as mixed
from ..weight_only.operands import WEIGHTS, with_whole_words
from ..weight_only.triton_decode import decoding, parts_of
from .layer import layer, stacked_axes, too_many
from .sort import Sorted, triton_sort

MOST_GROUPS = 4096
TRAITS: dict[str, Any] = {
    "formats": (*DTYPES, *WEIGHTS, W4A8),
    "any_integers": True,
    "archs": range(80, 1000),
    "needs": "a GPU of sm_80 or later",
    "priority": 10,
}


@triton.jit
def find_tile(
    counts: tl.tensor, groups: tl.tensor, m: tl.tensor, tiles_n: tl.tensor, BLOCK_M: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tuple:
    """Its group, first row, the group's end, and its tile along N. The rows after the last group are one more."""
    every = tl.arange(0, GROUPS)
    sizes = tl.maximum(tl.load(counts + every, mask=every < groups, other=m), 0).to(tl.int64)
    sums = tl.cumsum(sizes)
    starts, ends = tl.minimum(sums - sizes, m), tl.minimum(sums, m)
    tiles = tl.cdiv(ends - starts, BLOCK_M)
    before = tl.cumsum(tiles) * tiles_n <= tl.program_id(0)
    group = tl.sum(before.to(tl.int32))
    within = tl.program_id(0) - tl.sum(tl.where(before, tiles, 0)) * tiles_n
    start, end = tl.sum(tl.where(before, ends - starts, 0)), tl.min(tl.where(before, m, ends))
    height = tl.maximum(tl.cdiv(end - start, BLOCK_M), 1)
    return group, start + within % height * BLOCK_M, end, within // height


@triton.jit
def add_step(
    sums: tl.tensor, values: tl.tensor, x_factors: tl.tensor, weight: tl.tuple, group: tl.tensor, rows: tl.tensor,
    start: tl.tensor, n: tl.tensor, k: tl.tensor, FORM: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if len(weight[1]) > 0 and x_factors is None:
        return mixed.add_step(sums, values, weight, 0, group, rows, start, n, k, FORM, PRECISION)
    elif FORM.bits < 8:
        return sums + x_factors * mixed.add_step(
            tl.zeros_like(sums), values, weight, 0, group, rows, start, n, k, FORM, PRECISION
        )
    else:
        terms = start + tl.arange(0, FORM.terms)[None, :]
        tile, factors = dense.load_terms(pointers(weight[0], 0, group, rows, terms), (rows < n) & (terms < k)), None
        if len(weight[1]) > 0:
            factors = x_factors * block_scales(weight[1], 0, group, rows, n, start, FORM.block_rows, FORM.group)
        return dense.add_step(sums, tile, values, factors, PRECISION, False)


@triton.jit
def with_bias(sums: tl.tensor, bias: tl.tuple, group: tl.tensor, rows: tl.tensor, n: tl.tensor) -> tl.tensor:
    if bias is not None:
        sums += tl.load(pointers(bias, 0, group, rows * 0, rows), mask=rows < n).to(tl.float32)
    return sums


@triton.jit(do_not_specialize=["m"])
def grouped_gemm(
    x: tl.tuple, x_scales: tl.tuple, weight: tl.tuple, up: tl.tuple, out: tl.tuple, bias: tl.tuple, up_bias: tl.tuple,
    counts: tl.tensor, tokens: tl.tensor, groups: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FORM: tl.constexpr, X_TERMS: tl.constexpr, GROUPS: tl.constexpr,
    PRECISION: tl.constexpr, ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    TERMS: tl.constexpr = FORM.terms
    follow_previous_grid(OVERLAP)
    group, first, end, tile_n = find_tile(counts, groups, m, tl.cdiv(n, BLOCK_N), BLOCK_M, GROUPS)
    if first >= end:
        return
    slots, rows = first + tl.arange(0, BLOCK_M)[None, :], tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    result = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    if group < groups:
        sources = tl.minimum(slots, end - 1)
        if tokens is not None:
            sources = tl.load(tokens + sources)
        sums, up_sums = result, result
        for k_tile in range(tl.cdiv(k, TERMS)):
            start = tl.cast(k_tile, tl.int64) * TERMS
            terms = start + tl.arange(0, TERMS)[:, None]
            values, x_factors = dense.load_terms(pointers(x, 0, 0, sources, terms), terms < k), None
            if x_scales is not None:
                x_factors = block_scales(x_scales, 0, 0, sources, m, start, 1, X_TERMS)
            sums = add_step(sums, values, x_factors, weight, group, rows, start, n, k, FORM, PRECISION)
            if up is not None:
                up_sums = add_step(up_sums, values, x_factors, up, group, rows, start, n, k, FORM, PRECISION)
        result, up_sums = with_bias(sums, bias, group, rows, n), with_bias(up_sums, up_bias, group, rows, n)
        if ACTIVATION == "clamped":
            result = tl.where(result > 7, 7.0, result)
            up_sums = tl.where(up_sums > 7, 7.0, tl.where(up_sums < -7, -7.0, up_sums)) + 1
            result = times_sigmoid(result, 1.702 * result)
        result = finish(result, None, None, 1.0, 1.0, 0, 0, slots, rows, m, n, ACTIVATION)
        if up is not None:
            result *= up_sums
    tl.store(pointers(out, 0, 0, slots, rows), result, mask=(slots < end) & (rows < n))


def _declines(problem: Problem, machine: Machine) -> str:
    if problem.batch >= MOST_GROUPS or parse(problem.x).block_rows > 1:
        return f"it takes fewer than {MOST_GROUPS} groups, and no x in blocks of several rows"
    single = mixed.triton_mixed if problem.weight_only or problem.w4a8 else dense.triton_portable
    return too_many(problem) or single.refusal(plain_product(problem, 1), machine)


def _space(problem: Problem, machine: Machine) -> Space:
    step = moe.products(problem)[0] if problem.op == "moe" else problem
    is_wide = problem.x in ("fp32", "tf32")
    depth = 32 if is_wide else max(32, triton_space.deepest_step(problem)) if parse(problem.weight).quantized else 64
    rows = min(
        max(16, triton.next_power_of_2(usual_rows(step))), 64 if is_wide or problem.weight_only or problem.w4a8 else 128
    )
    heights = [rows, 2 * rows if rows < 64 else rows // 2]
    return Space(
        block_m=heights,
        block_n=[64, 32, 128],
        block_k=depth,
        num_warps=[4, 8][:: 1 if rows < 128 else -1],
        num_stages=[3, 2],
    )


def _product(problem: Problem, args: LinearArgs, config: Config, slots: Sorted | None = None) -> list[Launch]:
    require(config, block_m=triton_space.SIDES, block_n=triton_space.SIDES, num_warps=(1, 2, 4, 8, 16))
    deepest = triton_space.deepest_step(problem) if parse(problem.x).quantized else 256
    least = 32 if parse(problem.weight).quantized else 16
    require(config, block_k=[side for side in triton_space.SIDES if least <= side <= deepest], num_stages=range(1, 17))
    a, repack = with_whole_words(problem, stacked_axes(args))
    values = (
        *map(matrices, (a.x, a.x_scales)),
        *(parts_of(a, name) for name in ("weight", "up")),
        *map(matrices, (a.out, a.bias, a.up_bias)),
        a.counts,
        slots.tokens if slots and a.up is not None else None,
    )
    fixed = triton_space.constants(problem, a, config)
    fixed["FORM"] = decoding(problem, a, fixed.pop("BLOCK_K"))
    fixed |= {"X_TERMS": parse(problem.x).block_cols, "GROUPS": triton.next_power_of_2(problem.batch + 1)}
    tiles = min(problem.m, problem.m // config.block_m + problem.batch + 1) * cdiv(problem.n, config.block_n)
    return [
        *repack,
        Launch(grouped_gemm, grid(tiles), (*values, problem.batch, *problem.mnk), fixed, overlap=fixed["OVERLAP"]),
    ]


@kernel("grouped_linear", _space, declines=_declines, **TRAITS)
def triton_grouped(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    return _product(problem, args, config)


@kernel("moe", _space, declines=_declines, **TRAITS)
def triton_moe(problem: Problem, args: MoeArgs, config: Config) -> list[Launch]:
    return layer(
        problem, args, triton_sort, triton_blocks, lambda step, given, slots: _product(step, given, config, slots)
    )
