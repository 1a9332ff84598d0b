"""A Triton kernel for sm_80 onward that reads operands in place, whatever their strides and alignment.

One block for each tile and split of K, with masked pointer loads. They are as wide as the alignment
allows, so unaligned operands are right, but slow.
"""

import triton
import triton.language as tl

from workbench.core import Config, Launch, Problem, kernel
from workbench.ops.linear import LinearArgs

from ..common.operands import four_axes, grid, matrices, tiling
from ..common.split_k import split_k
from ..common.triton_parts import find_unit, finish, follow_previous_grid, pointers
from .triton_space import check, constants, space


@triton.jit(do_not_specialize=["inner_batch", "outer_batch", "splits"])
def portable_gemm(
    x: tl.tuple, weight: tl.tuple, out: tl.tuple, bias: tl.tuple, residual: tl.tuple, alpha: tl.tensor, beta: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor, inner_batch: tl.tensor, outer_batch: tl.tensor, splits: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
    ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr,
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

    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k_tile in range(split, k_tiles, splits):
        start = tl.cast(k_tile, tl.int64) * BLOCK_K
        inside = terms < tl.minimum(k - start, BLOCK_K).to(tl.int32)
        a = tl.load(x_tile + start * x[4], mask=(rows < m) & inside[None, :], other=0.0)
        b = tl.load(weight_tile + start * weight[4], mask=(cols < n) & inside[:, None], other=0.0)
        sums = tl.dot(a, b, sums, input_precision=PRECISION)

    values = finish(sums, bias, residual, alpha, beta, outer, inner, rows, cols, m, n, ACTIVATION)
    tl.store(pointers(out, split * outer_batch + outer, inner, rows, cols), values, mask=(rows < m) & (cols < n))


@kernel("linear", space, archs=range(80, 1000), needs="a GPU of sm_80 or later", priority=10)
def triton_portable(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    check(config)
    args, total = split_k(four_axes(args), config.split_k)
    outer, inner, m, k = args.x.shape
    tiles = tiling(args, config.block_m, config.block_n, config.split_k)
    operands = map(matrices, (args.x, args.weight, args.out, args.bias, args.residual))
    values = (*operands, args.alpha, args.beta, m, args.out.shape[-1], k, inner, outer, config.split_k)
    fixed = constants(problem, args, config)
    return [Launch(portable_gemm, grid(tiles.tiles), values, fixed, overlap=fixed["OVERLAP"], tiling=tiles), *total]
