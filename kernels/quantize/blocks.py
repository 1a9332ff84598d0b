"""Triton kernels that quantize and dequantize blocks of any shape, with any strides.

A tile has three axes: rows, blocks along the row, and elements of a block. A *unit* is the tiles that share
scales. If it is one tile, one launch reads the data once. Otherwise a first launch leaves each program's largest
magnitude in a small scratch, and a second reduces those and converts, last tile first, while that is still in L2.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from workbench.core import Config, Launch, Machine, Problem, Space, cdiv
from workbench.ops.quantize import ScalingArgs, format_of

from ..common.operands import check_chip, grid, matrices, require
from ..common.triton_parts import follow_previous_grid, pointers, to_fp8
from .shared import check_nearest, quantizer, with_batch_axes

INFINITY = tl.constexpr(float("inf"))
ONE_PASS, MEASURE, CONVERT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
LARGEST_TILE = 16384
MOST_PARTS = 1024


@triton.jit
def locate(
    unit: tl.tensor, tile: tl.tensor, sizes: tl.tuple, counts: tl.tuple,
    ROWS: tl.constexpr, BLOCKS: tl.constexpr, TERMS: tl.constexpr, SPANS_ROWS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile's matrix, rows, columns and mask; then the place and mask of its scales."""
    m, k, inner_batch, height, width = sizes
    units_down, units_across, tiles_down, tiles_across = counts
    down, across = (unit // units_across % units_down).to(tl.int64), (unit % units_across).to(tl.int64)
    matrix = unit // units_across // units_down + tile // tiles_across // tiles_down
    in_rows = (tile // tiles_across % tiles_down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    in_block = (tile % tiles_across).to(tl.int64) * TERMS + tl.arange(0, TERMS)[None, None, :]
    blocks = across * BLOCKS + tl.arange(0, BLOCKS)[None, :, None]
    rows, cols = down * height + in_rows, blocks * width + in_block
    inside = (rows < m) & (in_rows < height) & (cols < k) & (in_block < width)
    scale_rows = down + tl.zeros((1, 1, 1), tl.int64) if SPANS_ROWS else rows
    has_scale = (blocks * width < k) & (scale_rows < m)
    return matrix // inner_batch, matrix % inner_batch, rows, cols, inside, scale_rows, blocks, has_scale


@triton.jit
def signed_largest(values: tl.tensor, SPANS_ROWS: tl.constexpr, MARK: tl.constexpr) -> tl.tensor:
    """The largest finite magnitude of each block; if MARK, with its sign bit set if any value is not finite."""
    finite = tl.abs(values) < INFINITY
    largest = tl.max(tl.where(finite, tl.abs(values), 0.0), 2, keep_dims=True)
    if SPANS_ROWS:
        largest = tl.max(largest, 0, keep_dims=True)
    bits = largest.to(tl.int32, bitcast=True)
    if MARK:
        lost = tl.max(tl.where(finite, 0, 1), 2, keep_dims=True)
        if SPANS_ROWS:
            lost = tl.max(lost, 0, keep_dims=True)
        bits |= lost << 31
    return bits


@triton.jit
def merge(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # The bits of non-negative floats are ordered as integers are.
    return tl.maximum(a & 0x7FFFFFFF, b & 0x7FFFFFFF) | ((a | b) >> 31 << 31)


@triton.jit
def encode(values: tl.tensor, scale: tl.tensor, CODE: tl.constexpr, SATURATE: tl.constexpr) -> tl.tensor:
    """As int8, whatever the code."""
    scaled = tl.div_rn(values, tl.broadcast_to(scale, values.shape))
    if tl.int8 == CODE:
        clamped = tl.minimum(tl.maximum(tl.where(scaled == scaled, scaled, 0.0), -128.0), 127.0)
        # Adding 1.5 · 2²³ rounds to the nearest even integer, and leaves it in the low bits.
        return (clamped + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        kept = values == values if SATURATE else tl.abs(values) < INFINITY
        return tl.where(kept, to_fp8(scaled, CODE).to(tl.int8, bitcast=True), 0x7F).to(tl.int8)


@triton.jit(do_not_specialize=["counts", "parts", "tiles"])
def quantize_blocks(
    x: tl.tuple, out: tl.tuple, scales: tl.tuple, given: tl.tuple, partials: tl.tensor, sizes: tl.tuple,
    counts: tl.tuple, parts: tl.tensor, tiles: tl.tensor, floor: tl.tensor,
    ROWS: tl.constexpr, BLOCKS: tl.constexpr, TERMS: tl.constexpr, SPANS_ROWS: tl.constexpr, PASS: tl.constexpr,
    PARTS: tl.constexpr, LARGEST: tl.constexpr, SATURATE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    CODE: tl.constexpr = out[0].dtype.element_ty
    HELD: tl.constexpr = 1 if SPANS_ROWS else ROWS
    unit, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    held = tl.arange(0, HELD)[:, None, None] * BLOCKS + tl.arange(0, BLOCKS)[None, :, None]
    outer, inner, rows, cols, inside, scale_rows, blocks, has_scale = locate(
        unit, part * 0, sizes, counts, ROWS, BLOCKS, TERMS, SPANS_ROWS
    )
    follow_previous_grid(OVERLAP)

    bits = tl.zeros((HELD, BLOCKS, 1), tl.int32)
    if PASS == ONE_PASS:
        values = tl.load(pointers(x, outer, inner, rows, cols), mask=inside, other=0.0).to(tl.float32)
        bits = signed_largest(values, SPANS_ROWS, tl.int8 == CODE)
    elif PASS == MEASURE:
        for tile in range(part, tiles, parts):
            o, i, r, c, mask, _r, _b, _h = locate(unit, tile, sizes, counts, ROWS, BLOCKS, TERMS, SPANS_ROWS)
            some = tl.load(pointers(x, o, i, r, c), mask=mask, other=0.0).to(tl.float32)
            bits = merge(bits, signed_largest(some, SPANS_ROWS, tl.int8 == CODE))
        tl.store(partials + tl.program_id(0).to(tl.int64) * (HELD * BLOCKS) + held, bits)
    elif partials is not None:
        others = tl.arange(0, PARTS)[None, None, :]
        found = tl.load(partials + (unit.to(tl.int64) * parts + others) * (HELD * BLOCKS) + held, others < parts, 0)
        bits = tl.max(found & 0x7FFFFFFF, 2, keep_dims=True) | (tl.min(found, 2, keep_dims=True) >> 31 << 31)

    if PASS != MEASURE:
        if given is None:
            largest = (bits & 0x7FFFFFFF).to(tl.float32, bitcast=True)
            scale = tl.maximum(tl.div_rn(largest, tl.full(largest.shape, LARGEST, tl.float32)), floor)
            scale = scale.to(scales[0].dtype.element_ty).to(tl.float32)
        else:
            scale = tl.load(pointers(given, outer, inner, scale_rows, blocks), mask=has_scale, other=1.0)
        published = tl.where(bits < 0, float("nan"), scale)
        tl.store(pointers(scales, outer, inner, scale_rows, blocks), published, mask=has_scale & (part == 0))
        if PASS == ONE_PASS:
            target = pointers(out, outer, inner, rows, cols).to(tl.pointer_type(tl.int8))
            tl.store(target, encode(values, scale, CODE, SATURATE), mask=inside)
        else:
            for step in range(part, tiles, parts):
                o, i, r, c, mask, _r, _b, _h = locate(
                    unit, tiles - 1 - step, sizes, counts, ROWS, BLOCKS, TERMS, SPANS_ROWS
                )
                some = tl.load(pointers(x, o, i, r, c), mask=mask, other=0.0).to(tl.float32)
                place = pointers(out, o, i, r, c).to(tl.pointer_type(tl.int8))
                tl.store(place, encode(some, scale, CODE, SATURATE), mask=mask)


@triton.jit(do_not_specialize=["counts", "tiles"])
def dequantize_blocks(
    x: tl.tuple, out: tl.tuple, scales: tl.tuple, sizes: tl.tuple, counts: tl.tuple, tiles: tl.tensor,
    ROWS: tl.constexpr, BLOCKS: tl.constexpr, TERMS: tl.constexpr, SPANS_ROWS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    outer, inner, rows, cols, inside, scale_rows, blocks, has_scale = locate(
        tl.program_id(0) // tiles, tl.program_id(0) % tiles, sizes, counts, ROWS, BLOCKS, TERMS, SPANS_ROWS
    )
    follow_previous_grid(OVERLAP)
    scale = tl.load(pointers(scales, outer, inner, scale_rows, blocks), mask=has_scale).to(tl.float32)
    values = tl.load(pointers(x, outer, inner, rows, cols), mask=inside).to(tl.float32) * scale
    tl.store(pointers(out, outer, inner, rows, cols), values, mask=inside)


def _space(problem: Problem, machine: Machine) -> Space:
    """Small tensors need small tiles to reach every SM."""
    fill = max(1024, min(8192, triton.next_power_of_2(problem.batch * problem.m * problem.k // machine.sms)))
    tiles = sorted((1024, 2048, 4096, 8192, 16384), key=lambda tile: abs(tile - fill))
    return Space(tile=tiles, per_thread=[32, 16, 8] if fill == 8192 else [8, 16, 32], programs_per_sm=[4, 8])


def _cut(problem: Problem, args: ScalingArgs, tile: int) -> tuple[dict[str, Any], tuple[Any, ...], int, int]:
    """The tile's constants, the kernels' `sizes` and `counts`, the units, and the tiles of each."""
    form, (outer, inner, m, k) = format_of(problem), args.x.shape
    spans_rows = form.block_rows != 1
    height, width = min(form.block_rows or m, m), min(form.block_cols or k, k)
    up = triton.next_power_of_2
    if up(height) * up(width) <= LARGEST_TILE and not form.per_tensor:
        tile = max(tile, up(height) * up(width))  # read once, even if that takes a larger tile
    terms = min(up(width), tile)
    # Blocks one column wide lie side by side, so there a tile is wide before it is tall.
    rows = min(up(height), max(1, tile // max(terms, min(64, up(k)))) if up(height) * terms > tile else tile)
    blocks = min(up(cdiv(k, width)), tile // (rows * terms))
    if not spans_rows:
        rows = height = min(up(m), tile // (blocks * terms))
    counts = cdiv(m, height), cdiv(k, width * blocks), cdiv(height, rows), cdiv(width, terms)
    units, tiles = counts[0] * counts[1], counts[2] * counts[3]
    units, tiles = (units, tiles * outer * inner) if form.per_tensor else (units * outer * inner, tiles)
    constants = {"ROWS": rows, "BLOCKS": blocks, "TERMS": terms, "SPANS_ROWS": spans_rows}
    return constants, ((m, k, inner, height, width), counts), units, tiles


@quantizer(("quantize", "dequantize"), _space, priority=10, declines=check_chip)
def triton_blocks(problem: Problem, args: ScalingArgs, config: Config) -> list[Launch]:
    require(config, tile=[2**power for power in range(7, 15)], per_thread=(4, 8, 16, 32), programs_per_sm=range(1, 33))
    check_nearest(args)
    args, overlap = with_batch_axes(args), args.machine.arch >= 90
    constants, geometry, units, tiles = _cut(problem, args, config.tile)
    size = constants["ROWS"] * constants["BLOCKS"] * constants["TERMS"]
    constants |= {"num_warps": max(1, min(16, size // (32 * config.per_thread))), "OVERLAP": overlap}
    x, out, scales, given = map(matrices, (args.x, args.out, args.scales, args.given))
    if problem.op == "dequantize":
        values = x, out, scales, *geometry, tiles
        return [Launch(dequantize_blocks, grid(units * tiles), values, constants, overlap=overlap)]

    form = format_of(problem)
    held = constants["BLOCKS"] * (1 if constants["SPANS_ROWS"] else constants["ROWS"])
    parts = max(1, min(tiles, cdiv(config.programs_per_sm * args.machine.sms, units), MOST_PARTS, 4096 // held))
    # A given scale needs no measuring, unless it must show the NaN that an integer cannot.
    measured = tiles > 1 and (args.given is None or form.is_integer)
    partials = args.x.new_empty(units * parts * held, dtype=torch.int32) if measured else None
    values = x, out, scales, given, partials, *geometry, parts, tiles, args.options.floor
    constants |= {"PARTS": triton.next_power_of_2(parts), "LARGEST": form.largest}
    constants |= {"SATURATE": args.options.saturate_infinity}
    passes = [ONE_PASS] if tiles == 1 else [MEASURE] * measured + [CONVERT]
    return [
        Launch(quantize_blocks, grid(units * parts), values, constants | {"PASS": each.value}, overlap=overlap)
        for each in passes
    ]
