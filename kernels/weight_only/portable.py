"""The idea of a weight-only product, in Triton, for sm_80 onward and for blocks of any shape.

Each step loads a tile of codes, takes them apart with shifts, and multiplies. The product is transposed, so that the
decoded tile is the operand that tensor cores take from registers. Where a step lies within one group, the codes go in
exact, and their sums are scaled. Otherwise the weights are scaled, and rounded to x's dtype. x may also be fp32, or
8-bit codes, which fp16 holds exactly.
"""

import math
from functools import partial

import triton
import triton.language as tl

from workbench.core import Config, Launch, Machine, Problem, Space, cdiv
from workbench.core.kernel import W4A8
from workbench.formats import DTYPES, parse
from workbench.ops.linear import LinearArgs

from ..common.cost_model import soft_max
from ..common.operands import four_axes, grid, matrices, require, tiling
from ..common.split_k import split_k
from ..common.triton_parts import block_scales, find_unit, finish, follow_previous_grid, pointers, to_fp8
from ..dense import triton_space
from ..dense.portable import load_terms
from .operands import WEIGHTS, declines, in_weight_order, weight_only_kernel, with_whole_words
from .triton_decode import decoding, fp16_range, inverse, load_weights, parts_of

WEIGHTS_PER_CLOCK = 10  # that an SM decodes


@triton.jit
def add_step(
    sums: tl.tensor, values: tl.tensor, weight: tl.tuple, outer: tl.tensor, inner: tl.tensor, rows: tl.tensor,
    start: tl.tensor, n: tl.tensor, k: tl.tensor, FORM: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    codes, factors = load_weights(weight, outer, inner, rows, start, n, k, FORM)
    if values.dtype.primitive_bitwidth == 8:
        values = values.to(tl.float16)
    if FORM.span == FORM.terms:
        return sums + tl.dot(codes.to(values.dtype), values, input_precision=PRECISION) * factors
    elif values.dtype == tl.float16:
        power = fp16_range(tl.max(tl.abs(factors), 1, keep_dims=True), FORM)
        return sums + tl.dot((codes * (factors * inverse(power))).to(tl.float16), values) * power
    else:
        return tl.dot((codes * factors).to(values.dtype), values, sums, input_precision=PRECISION)


@triton.jit(do_not_specialize=["inner_batch", "outer_batch", "splits"])
def mixed_gemm(
    x: tl.tuple, x_scales: tl.tuple, weight: tl.tuple, up: tl.tuple, out: tl.tuple, bias: tl.tuple, up_bias: tl.tuple,
    residual: tl.tuple, out_scale: tl.tensor, alpha: tl.tensor, beta: tl.tensor, m: tl.tensor, n: tl.tensor,
    k: tl.tensor, inner_batch: tl.tensor, outer_batch: tl.tensor, splits: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, FORM: tl.constexpr, PRECISION: tl.constexpr,
    ACTIVATION: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    TERMS: tl.constexpr = FORM.terms
    # In 64 bits, because rounding up can pass 2³¹ where the size does not.
    tiles_m = tl.cdiv(tl.cast(m, tl.int64), BLOCK_M).to(tl.int32)
    tiles_n = tl.cdiv(tl.cast(n, tl.int64), BLOCK_N).to(tl.int32)
    k_tiles = tl.cdiv(tl.cast(k, tl.int64), TERMS).to(tl.int32)
    tile_m, tile_n, inner, outer, split = find_unit(tl.program_id(0), tiles_m, tiles_n, inner_batch, outer_batch, 8)
    tokens = tile_m.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    rows = tile_n.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    follow_previous_grid(OVERLAP)

    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up_sums = sums
    for k_tile in range(split, k_tiles, splits):
        start = tl.cast(k_tile, tl.int64) * TERMS
        terms = start + tl.arange(0, TERMS)[:, None]
        values = load_terms(pointers(x, outer, inner, tokens, terms), (tokens < m) & (terms < k))
        sums = add_step(sums, values, weight, outer, inner, rows, start, n, k, FORM, PRECISION)
        if up is not None:
            up_sums = add_step(up_sums, values, up, outer, inner, rows, start, n, k, FORM, PRECISION)

    if x_scales is not None:
        x_factors = block_scales(x_scales, outer, inner, tokens, m, 0, 1, 0)
        sums, up_sums = sums * x_factors, up_sums * x_factors
    result = finish(sums, bias, residual, alpha, beta, outer, inner, tokens, rows, m, n, ACTIVATION)
    if up is not None:
        result *= finish(up_sums, up_bias, None, alpha, beta, outer, inner, tokens, rows, m, n, None)
    if out_scale is not None:
        result = result / tl.load(out_scale) + 0 * result  # 0 · infinity is NaN, which survives the saturation
        result = to_fp8(result, out[0].dtype.element_ty)
    tl.store(pointers(out, split * outer_batch + outer, inner, tokens, rows), result, mask=(tokens < m) & (rows < n))


def _estimate(problem: Problem, machine: Machine, config: Config) -> float:
    """Rough: enough to order the space, and to tell where dequantizing first is faster."""
    tiles = problem.batch * cdiv(problem.m, config.block_m) * cdiv(problem.n, config.block_n) * config.split_k
    rate = machine.architecture.fp32_flops if problem.x == "fp32" else machine.architecture.tensor_flops
    weights = config.block_n * (1 + problem.gated) * cdiv(problem.k, config.block_k * config.split_k) * config.block_k
    clocks = weights * (1 / WEIGHTS_PER_CLOCK + 4 * config.block_m / rate)
    # A block alone on its SM mostly waits for its loads.
    rounds = soft_max(2, cdiv(tiles, machine.sms), 2)
    summing = (config.split_k > 1) * (2 + problem.batch * problem.m * problem.n * config.split_k / 4e5)
    return 2 + rounds * clocks / (machine.clock_mhz or 1700) + summing


def depths(problem: Problem) -> list[int]:
    """Beside 8-bit x no weight may be rounded, so a step lies within a group."""
    return [side for side in triton_space.SIDES[1:] if not (problem.w4a8 and parse(problem.weight).block_cols % side)]


def _space(problem: Problem, machine: Machine) -> Space:
    """A step is a whole group where it can be."""
    block_k = max(32, math.gcd(parse(problem.weight).block_cols, 32 if problem.x == "fp32" else 128))
    most_splits = 1 if problem.gated else max(1, problem.k // 512)
    every = Space(
        block_m=[side for side in (16, 32, 64) if side < max(32, 2 * problem.m)],
        block_n=[64, 32] if problem.gated or problem.x == "fp32" else [64, 128],
        block_k=block_k,
        num_warps=4,
        num_stages=3,
        split_k=[splits for splits in (1, 2, 4, 8, 16) if splits <= most_splits],
    )
    return Space.of(sorted(every, key=lambda config: _estimate(problem, machine, config)))


@weight_only_kernel(
    _space,
    formats=(*DTYPES, *WEIGHTS, W4A8),
    priority=10,
    declines=partial(declines, takes_w4a8=True),
    estimate=_estimate,
)
def triton_mixed(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    triton_space.check(config)
    require(config, block_k=depths(problem), **{"split_k": (1,)} if problem.gated else {})
    args, gather = in_weight_order(four_axes(args))
    args, repack = with_whole_words(problem, args)
    a, total = split_k(args, config.split_k)
    outer, inner, m, k = a.x.shape
    tiles = tiling(a, config.block_m, config.block_n, config.split_k)
    operands = matrices(a.x), matrices(a.x_scales), parts_of(a, "weight"), parts_of(a, "up")
    tensors = *operands, *map(matrices, (a.out, a.bias, a.up_bias, a.residual)), a.out_scale
    values = *tensors, a.alpha, a.beta, m, a.out.shape[-1], k, inner, outer, config.split_k
    fixed = triton_space.constants(problem, a, config)
    fixed["FORM"] = decoding(problem, a, fixed.pop("BLOCK_K"))
    product = Launch(mixed_gemm, grid(tiles.tiles), values, fixed, overlap=fixed["OVERLAP"], tiling=tiles)
    return [*gather, *repack, product, *total]
