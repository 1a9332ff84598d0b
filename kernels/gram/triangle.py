"""xᵀ · x in Triton, from the tiles of the lower triangle alone. Each is stored twice, the second time mirrored.

The triangle is cut into squares of `block_n`, and each square into tiles of `block_m` rows. For a triangular x, a tile
skips the terms that are zero and masks those at the diagonal. `split_k` cuts a tall x, through a workspace.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from workbench.core import Config, Launch, Machine, Problem, Space, TensorMap, cdiv, kernel
from workbench.formats import parse
from workbench.ops.gram import GramArgs, oriented

from ..common.operands import grid, matrices, require
from ..common.repack import Repacker
from ..common.triton_parts import find_unit, follow_previous_grid, pointers
from . import shared
from .shared import count_tiles

SIDES = (16, 32, 64, 128, 256)
SUMMED_SIDE = 32


@triton.jit
def find_tile(
    n: tl.tensor, inner_batch: tl.tensor, outer_batch: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """The triangle's short rows fill out its long ones into a rectangle, which is walked as any product's tiles are."""
    PARTS: tl.constexpr = BLOCK_N // BLOCK_M
    squares = tl.cdiv(n, BLOCK_N)
    half = squares // 2
    down, back, inner, outer, split = find_unit(
        tl.program_id(0) // PARTS, squares - half, 2 * half + 1, inner_batch, outer_batch, 8
    )
    is_long = back >= half - down
    row, col = tl.where(is_long, half + down, half - 1 - down), tl.where(is_long, 2 * half - back, back)
    return row * BLOCK_N + tl.program_id(0) % PARTS * BLOCK_M, col * BLOCK_N, inner, outer, split


@triton.jit
def load_columns(
    x: tl.tuple, place: tl.tuple, term: tl.tensor, first: tl.tensor,
    TERMS: tl.constexpr, COLS: tl.constexpr, TRANSPOSED: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    outer, inner, m, n = place
    terms, cols = term + tl.arange(0, TERMS)[:, None], first + tl.arange(0, COLS)[None, :]
    if not isinstance(x, tl.tensor_descriptor):
        tile = tl.load(pointers(x, outer, inner, terms, cols), mask=(terms < m) & (cols < n), other=0.0)
    elif TRANSPOSED:
        tile = x.load([outer, inner, first, term]).reshape(COLS, TERMS).T
    else:
        tile = x.load([outer, inner, term, first]).reshape(TERMS, COLS)
    if MASKED:
        tile = tl.where(terms >= cols, tile, 0.0)
    return tile


@triton.jit
def add_terms(
    sums: tl.tensor, left: tl.tuple, right: tl.tuple, place: tl.tuple, row: tl.tensor, col: tl.tensor, begin: tl.tensor,
    end: tl.tensor,
    BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    for term in tl.range(begin, end, BLOCK_K, num_stages=1 if MASKED else None):
        a = load_columns(left, place, term, row, BLOCK_K, sums.shape[0], TRANSPOSED, MASKED)
        b = load_columns(right, place, term, col, BLOCK_K, sums.shape[1], TRANSPOSED, MASKED)
        sums = tl.dot(a.T, b, sums, input_precision="ieee", out_dtype=sums.dtype)
    return sums


@triton.jit
def store_both(out: tl.tensor, values: tl.tensor, row: tl.tensor, col: tl.tensor, n: tl.tensor) -> None:
    """Every output has one writer, so the result is symmetric to the bit."""
    down, across = tl.arange(0, values.shape[0]), tl.arange(0, values.shape[1])
    rows, cols, values = row + down, col + across, values.to(out.dtype.element_ty)
    straight = out + rows[:, None].to(tl.int64) * n + cols[None, :]
    mirrored = out + cols[:, None].to(tl.int64) * n + rows[None, :]
    if row >= col + values.shape[1]:  # the usual tile, whose stores can be wide
        tl.store(straight, values, mask=rows[:, None] < n)
        tl.store(mirrored, values.T, mask=rows[None, :] < n)
    else:
        tl.store(straight, values, mask=(rows[:, None] < n) & (rows[:, None] >= cols[None, :]))
        tl.store(mirrored, values.T, mask=(rows[None, :] < n) & (rows[None, :] > cols[:, None]))


@triton.jit(do_not_specialize=["inner_batch", "outer_batch"])
def gram_tiles(
    left: tl.tuple, right: tl.tuple, out: tl.tensor, m: tl.tensor, n: tl.tensor, inner_batch: tl.tensor,
    outer_batch: tl.tensor, split_terms: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr,
    TRIANGULAR: tl.constexpr, SPLIT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, col, inner, outer, split = find_tile(n, inner_batch, outer_batch, BLOCK_M, BLOCK_N)
    place, begin = (outer, inner, m, n), split * split_terms
    follow_previous_grid(OVERLAP)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float64 if out.dtype.element_ty == tl.float64 else tl.float32)
    if TRIANGULAR:
        begin = row + max(BLOCK_M, BLOCK_K)
        sums = add_terms(sums, left, right, place, row, col, row, begin, BLOCK_K, TRANSPOSED, True)
    end = m if TRIANGULAR else min(begin + split_terms, m)
    sums = add_terms(sums, left, right, place, row, col, begin, end, BLOCK_K, TRANSPOSED, False)
    target = out + ((split * outer_batch + outer) * inner_batch + inner).to(tl.int64) * n * n
    if SPLIT:
        rows, cols = row + tl.arange(0, BLOCK_M)[:, None], col + tl.arange(0, BLOCK_N)[None, :]
        tl.store(target + rows.to(tl.int64) * n + cols, sums, mask=(rows < n) & (cols < n))
    else:
        store_both(target, sums, row, col, n)


@triton.jit(do_not_specialize=["batch", "splits"])
def gram_sum(
    parts: tl.tensor, out: tl.tensor, n: tl.tensor, batch: tl.tensor, splits: tl.tensor,
    SIDE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, col, matrix, _, _ = find_tile(n, batch, 1, SIDE, SIDE)
    rows, cols = row + tl.arange(0, SIDE)[:, None], col + tl.arange(0, SIDE)[None, :]
    follow_previous_grid(OVERLAP)
    sums = tl.zeros((SIDE, SIDE), parts.dtype.element_ty)
    for split in tl.range(splits, num_stages=4):
        part = parts + ((split * batch + matrix).to(tl.int64) * n + rows) * n + cols
        sums += tl.load(part, mask=(rows < n) & (cols < n), other=0.0)
    store_both(out + matrix.to(tl.int64) * n * n, sums, row, col, n)


def space(problem: Problem, machine: Machine) -> Space:
    depth, configs = 64 if parse(problem.x).bits == 16 else 16, []
    for block_m, block_n in ((128, 256), (128, 128), (64, 128), (64, 64), (32, 32)):
        filling = machine.sms // count_tiles(problem, block_m, block_n)
        splits = {1} | {min(each, problem.m // 256) for each in (filling, 2 * filling) if not problem.options}
        is_wide = problem.x == "fp64" and block_n >= (128 if machine.arch == 90 else 64)  # four warps would spill
        warps = 8 if block_m == 128 or is_wide else 4
        tile = {"block_m": block_m, "block_n": block_n, "block_k": depth, "num_warps": warps}
        configs += [Config(tile, num_stages=s, split_k=split) for split in sorted(splits - {0}) for s in (4, 3)]
    return Space.of(sorted(configs, key=lambda config: shared.microseconds(problem, machine, config)))


def _sources(problem: Problem, args: GramArgs, config: Config, repacker: Repacker) -> tuple[list[Any], bool]:
    """x for each side of the product, and whether TMA sees it transposed."""
    x = oriented(problem, args.x)
    if x.element_size() > 2:
        return [matrices(x)] * 2, False
    view, transposed = shared.tma_view(x, repacker)
    if args.machine.arch != 90 or view.shape[:2] != x.shape[:2]:
        return [matrices((view.mT if transposed else view).expand(x.shape))] * 2, False
    boxes = [
        (side, config.block_k) if transposed else (config.block_k, side) for side in (config.block_m, config.block_n)
    ]
    return [TensorMap(view, (1, 1, *box)) for box in boxes], transposed


@kernel(
    "gram",
    space,
    formats=("bf16", "fp16", "fp32", "fp64"),
    archs=range(80, 1000),
    needs="a GPU of sm_80 or later",
    priority=10,
    declines=shared.declines,
    estimate=shared.microseconds,
)
def triton_gram(problem: Problem, args: GramArgs, config: Config) -> list[Launch]:
    triangular, splits, (m, n, _) = bool(problem.option("triangular")), config.split_k, problem.mnk
    require(config, block_n=SIDES[1:], block_k=SIDES, num_warps=(1, 2, 4, 8, 16), num_stages=range(1, 17))
    require(config, block_m=[s for s in SIDES if s <= config.block_n], split_k=(1,) if triangular else range(1, 1025))
    repacker, overlap, (outer, inner) = Repacker(args.machine), args.machine.arch >= 90, args.x.shape[:2]
    sources, transposed = _sources(problem, args, config, repacker)
    target = args.out
    if splits > 1:
        target = target.new_empty(splits, *target.shape, dtype=torch.promote_types(target.dtype, torch.float32))
    tiles = shared.tiling(problem, config.block_m, config.block_n, splits)
    constants = {f"BLOCK_{axis.upper()}": config[f"block_{axis}"] for axis in "mnk"}
    constants |= {"TRANSPOSED": transposed, "TRIANGULAR": triangular, "SPLIT": splits > 1, "OVERLAP": overlap}
    product = Launch(
        gram_tiles,
        grid(tiles.tiles),
        (*sources, target, m, n, inner, outer, cdiv(m, splits * config.block_k) * config.block_k),
        constants | {"num_warps": config.num_warps, "num_stages": config.num_stages},
        overlap=overlap,
        tiling=tiles,
    )
    blocks, values = grid(count_tiles(problem, SUMMED_SIDE, SUMMED_SIDE)), (target, args.out, n, problem.batch, splits)
    total = Launch(gram_sum, blocks, values, {"SIDE": SUMMED_SIDE, "OVERLAP": overlap}, overlap=overlap)
    return [*repacker.launches(), product, *[total] * (splits > 1)]
