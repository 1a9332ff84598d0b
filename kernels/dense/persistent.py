"""A persistent Triton kernel for Hopper, fed by TMA.

Each block walks many tiles, and the two loops are flattened into one, so that the next tile's loads
overlap this tile's epilogue. wgmma reads 16-bit operands along either axis; TF32 only along K, so there
a transposed operand is repacked first.
"""

import triton
import triton.language as tl

from workbench.core import Config, Launch, Problem, TensorMap, cdiv, kernel
from workbench.ops.linear import LinearArgs

from ..common.operands import batch_steps, four_axes, grid, matrices, tiling
from ..common.repack import tma_operands
from ..common.split_k import split_k
from ..common.tma import check_extents, storable
from ..common.triton_parts import find_unit, finish, follow_previous_grid, pointers
from .triton_space import check, constants, space


@triton.jit
def load_tile(
    source: tl.tensor_descriptor, outer: tl.tensor, inner: tl.tensor, row: tl.tensor, term: tl.tensor,
    ROWS: tl.constexpr, TERMS: tl.constexpr, K_MAJOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if K_MAJOR:
        return source.load([outer, inner, row, term]).reshape(ROWS, TERMS)
    else:
        return source.load([outer, inner, term, row]).reshape(TERMS, ROWS).T


@triton.jit(do_not_specialize=["m", "units", "k_steps", "inner_batch", "outer_batch", "steps"])
def persistent_gemm(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, out_map: tl.tensor_descriptor, out: tl.tuple, bias: tl.tuple,
    residual: tl.tuple, alpha: tl.tensor, beta: tl.tensor, m: tl.tensor, n: tl.tensor, units: tl.tensor,
    k_steps: tl.tensor, inner_batch: tl.tensor, outer_batch: tl.tensor, steps: tl.tuple,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, X_K_MAJOR: tl.constexpr,
    WEIGHT_K_MAJOR: tl.constexpr, PRECISION: tl.constexpr, ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    follow_previous_grid(OVERLAP)
    for unit in tl.range(tl.program_id(0), units, tl.num_programs(0), flatten=True):
        tile_m, tile_n, inner, outer, split = find_unit(unit, tiles_m, tiles_n, inner_batch, outer_batch, 8)
        row, col = tile_m * BLOCK_M, tile_n * BLOCK_N
        sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        # Every split takes the same number of steps: past the end of K, TMA loads zeros.
        for step in range(k_steps):
            term = (split * k_steps + step) * BLOCK_K
            a = load_tile(x, outer * steps[0], inner * steps[1], row, term, BLOCK_M, BLOCK_K, X_K_MAJOR)
            b = load_tile(weight, outer * steps[2], inner * steps[3], col, term, BLOCK_N, BLOCK_K, WEIGHT_K_MAJOR)
            sums = tl.dot(a, b.T, sums, input_precision=PRECISION)

        rows, cols = row + tl.arange(0, BLOCK_M)[:, None], col + tl.arange(0, BLOCK_N)[None, :]
        values = finish(sums, bias, residual, alpha, beta, outer, inner, rows, cols, m, n, ACTIVATION)
        slab = split * outer_batch + outer
        if out_map is None:
            tl.store(pointers(out, slab, inner, rows, cols), values, mask=(rows < m) & (cols < n))
        else:
            out_map.store([slab, inner, row, col], values.to(out_map.dtype).reshape(1, 1, BLOCK_M, BLOCK_N))


@kernel("linear", space, formats=("fp16", "bf16", "tf32"), archs=(90,), needs="an sm_90 GPU", priority=20)
def triton_persistent(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    check(config)
    check_extents(args)
    args = four_axes(args)
    outer, inner, m, k = args.x.shape
    operands, repack = tma_operands(args, transposed_too=problem.x != "tf32")
    args, total = split_k(args, config.split_k)

    maps = [
        TensorMap(view, (1, 1, side, config.block_k) if k_major else (1, 1, config.block_k, side))
        for (view, k_major), side in zip(operands, (config.block_m, config.block_n), strict=True)
    ]
    # A TMA store stages the whole tile, and an fp32 tile would crowd out the stages.
    out_view = storable(args.out) if args.out.element_size() == 2 else None
    out_map = None if out_view is None else TensorMap(out_view, (1, 1, config.block_m, config.block_n))
    tiles = tiling(args, config.block_m, config.block_n, config.split_k)
    grid(2 * tiles.tiles)  # the kernel counts units in 32 bits, one stride past the last
    sizes = m, args.out.shape[-1], tiles.tiles, cdiv(k, config.block_k * config.split_k), inner, outer
    steps = batch_steps(*(view for view, _ in operands))
    product = Launch(
        persistent_gemm,
        (min(tiles.tiles, args.machine.sms),),
        (*maps, out_map, *map(matrices, (args.out, args.bias, args.residual)), args.alpha, args.beta, *sizes, steps),
        constants(problem, args, config) | {"X_K_MAJOR": operands[0][1], "WEIGHT_K_MAJOR": operands[1][1]},
        overlap=True,
        tiling=tiles,
    )
    return [*repack, product, *total]
