"""A Triton kernel for sm_80 onward that reads operands in place, whatever their strides and alignment.

One block for each tile and split of K, with masked pointer loads. They are as wide as the alignment
allows, so unaligned operands are right, but slow. It takes every product: 8-bit codes with scales in blocks of
any size, and gated ones. A step of K never crosses from one scale to the next.
"""

from typing import Any

import triton
import triton.language as tl

from workbench.core import Config, Launch, Machine, Problem, kernel
from workbench.core.problem import PRODUCTS
from workbench.formats import DTYPES, parse
from workbench.formats.names import BYTES
from workbench.ops.linear import LinearArgs

from ..common.operands import check_chip, check_whole_sums, four_axes, grid, matrices, require, tiling, weight_blocks
from ..common.split_k import split_k
from ..common.triton_parts import block_scales, find_unit, finish, follow_previous_grid, pointers, to_fp8
from .triton_space import SIDES, check, constants, deepest_step, space


@triton.jit
def load_terms(tile: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if tile.dtype.element_ty.is_int():
        return tl.load(tile, mask=mask, other=0)
    else:
        return tl.load(tile, mask=mask, other=0.0)


@triton.jit
def add_step(
    sums: tl.tensor, a: tl.tensor, b: tl.tensor, factors: tl.tensor, PRECISION: tl.constexpr, PROMOTED: tl.constexpr
) -> tl.tensor:
    if factors is not None:
        return sums + tl.dot(a, b).to(tl.float32) * factors
    elif PROMOTED == "here":
        return sums + tl.dot(a, b, max_num_imprecise_acc=a.shape[1])  # which keeps Triton from merging the two
    elif PROMOTED:
        return tl.dot(a, b, sums, max_num_imprecise_acc=a.shape[1])  # Triton's own default never promotes
    else:
        return tl.dot(a, b, sums, input_precision=PRECISION, out_dtype=sums.dtype)


@triton.jit(do_not_specialize=["inner_batch", "outer_batch", "splits"])
def portable_gemm(
    x: tl.tuple, weight: tl.tuple, up: tl.tuple, x_scales: tl.tuple, weight_scales: tl.tuple, up_scales: tl.tuple,
    out: tl.tuple, bias: tl.tuple, up_bias: tl.tuple, residual: tl.tuple, out_scale: tl.tensor, alpha: tl.tensor,
    beta: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor, inner_batch: tl.tensor, outer_batch: tl.tensor,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, X_ROWS: tl.constexpr, X_TERMS: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr, WEIGHT_TERMS: tl.constexpr, WHOLE_SUMS: tl.constexpr, PROMOTED: tl.constexpr,
    PRECISION: tl.constexpr, ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    # In 64 bits, because rounding up can pass 2³¹ where the size does not.
    tiles_m = tl.cdiv(tl.cast(m, tl.int64), BLOCK_M).to(tl.int32)
    tiles_n = tl.cdiv(tl.cast(n, tl.int64), BLOCK_N).to(tl.int32)
    k_tiles = tl.cdiv(tl.cast(k, tl.int64), BLOCK_K).to(tl.int32)
    tile_m, tile_n, inner, outer, split = find_unit(tl.program_id(0), tiles_m, tiles_n, inner_batch, outer_batch, 8)
    rows = tile_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tile_n.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    terms = tl.arange(0, BLOCK_K)
    x_tile = pointers(x, outer, inner, rows, terms[None, :])
    weight_tile = pointers(weight, outer, inner, cols, terms[:, None])
    follow_previous_grid(OVERLAP)

    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if WHOLE_SUMS else tl.float32)
    up_sums = sums
    for k_tile in range(split, k_tiles, splits):
        start = tl.cast(k_tile, tl.int64) * BLOCK_K
        inside = terms < tl.minimum(k - start, BLOCK_K).to(tl.int32)
        a = load_terms(x_tile + start * x[4], (rows < m) & inside[None, :])
        b = load_terms(weight_tile + start * weight[4], (cols < n) & inside[:, None])
        factors = None
        if X_TERMS + WEIGHT_TERMS > 0:
            x_factors = block_scales(x_scales, outer, inner, rows, m, start, X_ROWS, X_TERMS)
            factors = x_factors * block_scales(weight_scales, outer, inner, cols, n, start, WEIGHT_ROWS, WEIGHT_TERMS)
        sums = add_step(sums, a, b, factors, PRECISION, PROMOTED)
        if up is not None:
            b = load_terms(pointers(up, outer, inner, cols, start + terms[:, None]), (cols < n) & inside[:, None])
            if X_TERMS + WEIGHT_TERMS > 0:
                factors = x_factors * block_scales(up_scales, outer, inner, cols, n, start, WEIGHT_ROWS, WEIGHT_TERMS)
            up_sums = add_step(up_sums, a, b, factors, PRECISION, PROMOTED)

    target, stored = pointers(out, split * outer_batch + outer, inner, rows, cols), (rows < m) & (cols < n)
    if target.dtype.element_ty == tl.int32:
        tl.store(target, sums, mask=stored)
    else:
        values, up_values = sums.to(tl.float32), up_sums.to(tl.float32)
        if weight_scales is not None and X_TERMS + WEIGHT_TERMS == 0:
            x_factors = 1.0 if x_scales is None else block_scales(x_scales, outer, inner, rows, m, 0, X_ROWS, 0)
            values = values * x_factors * block_scales(weight_scales, outer, inner, cols, n, 0, WEIGHT_ROWS, 0)
            if up is not None:
                up_values = up_values * x_factors * block_scales(up_scales, outer, inner, cols, n, 0, WEIGHT_ROWS, 0)
        values = finish(values, bias, residual, alpha, beta, outer, inner, rows, cols, m, n, ACTIVATION)
        if up is not None:
            values *= finish(up_values, up_bias, None, alpha, beta, outer, inner, rows, cols, m, n, None)
        if out_scale is not None:
            values = values / tl.load(out_scale) + 0 * values  # 0 · infinity is NaN, which survives the saturation
            values = to_fp8(values, target.dtype.element_ty)
        tl.store(target, values, mask=stored)


def _declines(problem: Problem, machine: Machine) -> str:
    if deepest_step(problem) < 32:
        return f"the scales of {problem.x} by {problem.weight} change within 32 terms, the tensor cores' least step"
    return check_chip(problem, machine) or check_whole_sums(problem)


@kernel(
    PRODUCTS,
    space,
    formats=(*DTYPES, *BYTES),
    archs=range(80, 1000),
    needs="a GPU of sm_80 or later",
    priority=10,
    declines=_declines,
)
def triton_portable(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    check(config)
    x, weight = parse(problem.x), weight_blocks(problem, args)
    if x.quantized:
        require(config, block_k=[s for s in SIDES if s >= 32 and (s <= deepest_step(problem) or not problem.promoted)])
    if problem.gated:
        require(config, split_k=(1,))
    whole_sums = x.is_integer and not problem.scaled_along_k
    args, total = split_k(four_axes(args), config.split_k, whole_sums)
    outer, inner, m, k = args.x.shape
    tiles = tiling(args, config.block_m, config.block_n, config.split_k)
    operands = (args.x, args.weight, args.up, args.x_scales, args.weight_scales, args.up_scales)
    tensors = *map(matrices, (*operands, args.out, args.bias, args.up_bias, args.residual)), args.out_scale
    values = (*tensors, args.alpha, args.beta, m, args.out.shape[-1], k, inner, outer, config.split_k)
    # Ada's FP8 sums are as short as Hopper's, but Triton promotes only those of wgmma.
    promoted: Any = "here" if problem.promoted and args.machine.arch == 89 else problem.promoted
    fixed = constants(problem, args, config) | {"WHOLE_SUMS": whole_sums, "PROMOTED": promoted}
    fixed |= {"X_ROWS": x.block_rows, "X_TERMS": x.block_cols}
    fixed |= {"WEIGHT_ROWS": weight.block_rows, "WEIGHT_TERMS": weight.block_cols}
    return [Launch(portable_gemm, grid(tiles.tiles), values, fixed, overlap=fixed["OVERLAP"], tiling=tiles), *total]
