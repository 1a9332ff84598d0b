"""Batch norm, forward and backward, in any dense order.

x is a matrix of `outer` rows, whose columns are each channel's `inner` places in turn. So loads are wide and aligned
even for planes of 7 by 7, and channels-last is just the case of one place. One launch sums runs of rows, column by
column; a small one joins those by channel; the last applies the result. It goes backwards, to meet what L2 still holds.

block_rows, block_cols   what a block loads at once
per_sm                   blocks for each SM, which decides how many runs the rows are cut into
"""

import math
from typing import Any

import triton
import triton.language as tl

from workbench.core import Config, Launch, Machine, Problem, Refusal, Space, Tiling, cdiv, kernel, scratch

from ..common.operands import grid, require
from ..common.triton_parts import follow_previous_grid

POWERS = tuple(2**power for power in range(13))
LEAST_JOINED, MOST_JOINED = 256, 1024  # partial sums that a block takes at once


@triton.jit
def find_tile(block: tl.tensor, rows: tl.tensor, cols: tl.tensor, run: tl.tensor, COLS: tl.constexpr) -> tl.tuple:
    """Its run, that run's first row and end, and its columns."""
    across = tl.cdiv(cols, COLS)
    first = (block // across).to(tl.int64) * run
    return block // across, first, tl.minimum(first + run, rows), (block % across) * COLS + tl.arange(0, COLS)


@triton.jit(do_not_specialize=["rows", "run", "inner"])
def sum_columns(
    x: tl.tensor, gradient: tl.tensor, mean: tl.tensor, firsts: tl.tensor, seconds: tl.tensor, rows: tl.tensor,
    cols: tl.tensor, run: tl.tensor, inner: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr, GROUP: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Of each GROUP of columns: the mean, and the squares around it. With a gradient g: Σ g, and Σ g · (x - mean)."""
    split, first, end, col = find_tile(tl.program_id(0), rows, cols, run, COLS)
    follow_previous_grid(OVERLAP)
    # Sums are taken around a value that is near, or a large mean would drown the squares.
    near = tl.load(x + first * cols + col if gradient is None else mean + col // inner, col < cols, 0).to(tl.float32)
    ones, twos = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
    for start in range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        inside = (row < end) & (col < cols)
        apart = tl.where(inside, tl.load(x + row * cols + col, inside).to(tl.float32) - near, 0)
        factor = apart if gradient is None else tl.load(gradient + row * cols + col, inside, 0).to(tl.float32)
        ones, twos = ones + factor, twos + factor * apart
    one, two = tl.sum(ones, 0), tl.sum(twos, 0)
    if gradient is None:
        count = (end - first).to(tl.float32)
        means, two = (near + one / count).reshape(COLS // GROUP, GROUP), tl.maximum(two - one * one / count, 0)
        one = tl.sum(means, 1) / GROUP
        two = tl.sum(two.reshape(means.shape) + count * (means - one[:, None]) * (means - one[:, None]), 1)
    else:
        one, two = tl.sum(one.reshape(COLS // GROUP, GROUP), 1), tl.sum(two.reshape(COLS // GROUP, GROUP), 1)
    group = tl.program_id(0) % tl.cdiv(cols, COLS) * (COLS // GROUP) + tl.arange(0, COLS // GROUP)
    place = split.to(tl.int64) * (cols // GROUP) + group
    tl.store(firsts + place, one, group < cols // GROUP)
    tl.store(seconds + place, two, group < cols // GROUP)


@triton.jit
def load_parts(
    parts: tl.tensor, start: tl.tensor, channel: tl.tensor, sizes: tl.tuple, PARTS: tl.constexpr
) -> tl.tuple:
    """The next PARTS of each channel, and how many rows each stands for."""
    rows, channels, run, pieces = sizes
    part = start + tl.arange(0, PARTS)[None, :]
    count = tl.minimum(tl.maximum(rows - (part // pieces).to(tl.int64) * run, 0), run)
    place = ((part // pieces).to(tl.int64) * channels + channel[:, None]) * pieces + part % pieces
    return tl.load(parts + place, (count > 0) & (channel[:, None] < channels), 0), count.to(tl.float32)


@triton.jit
def move(old: tl.tensor, new: tl.tensor, value: tl.tensor, momentum: tl.tensor, there: tl.tensor) -> None:
    tl.store(new, (1 - momentum) * tl.load(old, there).to(tl.float32) + momentum * value, there)


@triton.jit(do_not_specialize=["rows", "channels", "run"])
def join_channels(
    firsts: tl.tensor, seconds: tl.tensor, first_out: tl.tensor, second_out: tl.tensor, inverse_std: tl.tensor,
    running: tl.tuple, momentum: tl.tensor, eps: tl.tensor, rows: tl.tensor, channels: tl.tensor, run: tl.tensor,
    pieces: tl.tensor,
    CHANNELS: tl.constexpr, PARTS: tl.constexpr, GROUP: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """To the mean and the inverse deviation; or, given that, to the gradients of the bias and the weight."""
    channel, sizes = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS), (rows, channels, run, pieces)
    there, parts, count = channel < channels, tl.cdiv(rows, run) * pieces, rows.to(tl.float32) * pieces * GROUP
    ones, twos = tl.zeros((CHANNELS, PARTS), tl.float32), tl.zeros((CHANNELS, PARTS), tl.float32)
    follow_previous_grid(OVERLAP)
    if inverse_std is None:
        near = tl.load(firsts + channel.to(tl.int64) * pieces, there, 0)[:, None]
        for start in range(0, parts, PARTS):
            means, weights = load_parts(firsts, start, channel, sizes, PARTS)
            ones += (means - near) * weights
        one = near + tl.sum(ones, 1, keep_dims=True) * GROUP / count
        for start in range(0, parts, PARTS):
            means, weights = load_parts(firsts, start, channel, sizes, PARTS)
            twos += (
                load_parts(seconds, start, channel, sizes, PARTS)[0] + (means - one) * (means - one) * weights * GROUP
            )
        mean, squares = one.reshape(CHANNELS), tl.sum(twos, 1)
        tl.store(first_out + channel, mean, there)
        tl.store(second_out + channel, 1 / tl.sqrt_rn(squares / count + eps), there)
        if running[0] is not None:
            move(running[0] + channel, running[1] + channel, mean, momentum, there)
        if running[2] is not None:
            move(running[2] + channel, running[3] + channel, squares / tl.maximum(count - 1, 1), momentum, there)
    else:
        for start in range(0, parts, PARTS):
            ones += load_parts(firsts, start, channel, sizes, PARTS)[0]
            twos += load_parts(seconds, start, channel, sizes, PARTS)[0]
        tl.store(first_out + channel, tl.sum(ones, 1), there)
        tl.store(second_out + channel, tl.sum(twos, 1) * tl.load(inverse_std + channel, there), there)


@triton.jit
def of_channels(values: tl.tensor, channel: tl.tensor, there: tl.tensor, absent: tl.constexpr) -> tl.tensor:
    return absent if values is None else tl.load(values + channel, there, 1).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "run", "inner"])
def normalize(
    x: tl.tensor, gradient: tl.tensor, out: tl.tensor, mean: tl.tensor, spread: tl.tensor, weight: tl.tensor,
    bias: tl.tensor, weight_gradient: tl.tensor, eps: tl.tensor, rows: tl.tensor, cols: tl.tensor, run: tl.tensor,
    inner: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`spread` is the variance if there is an `eps`, or else the inverse deviation. Backward, `bias` is Σ g."""
    _, first, end, col = find_tile(tl.num_programs(0) - 1 - tl.program_id(0), rows, cols, run, COLS)
    channel, there = col // inner, col < cols
    follow_previous_grid(OVERLAP)
    centre, inverse_std = of_channels(mean, channel, there, 0.0), of_channels(spread, channel, there, 1.0)
    if eps is not None:
        inverse_std = 1 / tl.sqrt_rn(inverse_std + eps)
    scale, shift = inverse_std * of_channels(weight, channel, there, 1.0), of_channels(bias, channel, there, 0.0)
    slope = scale
    if gradient is not None:
        share = -scale / (rows.to(tl.float32) * inner)
        slope, shift = share * inverse_std * of_channels(weight_gradient, channel, there, 0.0), share * shift
    steps = tl.cdiv(end - first, ROWS).to(tl.int32)
    for step in range(steps):
        row = first + (steps - 1 - step) * ROWS + tl.arange(0, ROWS)[:, None]
        place, inside = row * cols + col, (row < end) & there
        if gradient is None or weight_gradient is not None:
            values = (tl.load(x + place, inside, eviction_policy="evict_first").to(tl.float32) - centre) * slope + shift
        else:
            values = tl.zeros((ROWS, COLS), tl.float32)
        if gradient is not None:
            values += tl.load(gradient + place, inside, eviction_policy="evict_first").to(tl.float32) * scale
        tl.store(out + place, values, inside)


def _space(problem: Problem, machine: Machine) -> Space:
    rows, cols = problem.size("outer"), problem.size("channels") * problem.size("inner")
    tiles = [(min(width, triton.next_power_of_2(cols)), area) for width in (128, 64, 256) for area in (4096, 8192)]
    if rows < 32:  # too few to fill such a tile
        tiles = [
            (min(area // triton.next_power_of_2(rows), triton.next_power_of_2(cols)), area) for area in (2048, 1024)
        ]
    return Space.of(
        {"block_rows": min(area // width, triton.next_power_of_2(rows)), "block_cols": width}
        | {"num_warps": 8 if area > 4096 else 4, "per_sm": per_sm}
        for per_sm in (4, 2, 8)
        for width, area in tiles
    )


def _declines(problem: Problem, machine: Machine) -> str:
    return "a row has 2³⁰ places or more" if problem.size("channels") * problem.size("inner") >= 2**30 else ""


@kernel(
    ("batch_norm", "batch_norm_backward"),
    _space,
    formats=("fp16", "bf16", "fp32"),
    archs=range(80, 1000),
    needs="a GPU of sm_80 or later",
    declines=_declines,
)
def triton_batch_norm(problem: Problem, args: Any, config: Config) -> list[Launch]:
    require(config, block_rows=POWERS, block_cols=POWERS, num_warps=POWERS[:5], per_sm=range(1, 65))
    if not all(each.is_contiguous() for each in args if hasattr(each, "stride")):
        raise Refusal("triton_batch_norm needs contiguous tensors")
    (rows, channels, inner), training, overlap = args.x.shape, problem.option("training"), args.machine.arch >= 90
    across = cdiv(cols := channels * inner, config.block_cols)
    runs = max(1, config.per_sm * args.machine.sms // across)
    run = cdiv(cdiv(rows, runs), config.block_rows) * config.block_rows
    blocks, group = grid(across * cdiv(rows, run)), math.gcd(inner, config.block_cols)
    tile = {"ROWS": config.block_rows, "COLS": config.block_cols, "OVERLAP": overlap, "num_warps": config.num_warps}
    tiling = Tiling(blocks[0], 1 - cols / (across * config.block_cols), 0)

    def summing(gradient: Any, mean: Any, *joined: Any) -> list[Launch]:
        parts = [scratch((cdiv(rows, run), cols // group), args.mean.dtype) for _ in range(2)]
        at_once = min(MOST_JOINED, triton.next_power_of_2(parts[0].numel() // channels))
        shape = {"CHANNELS": cdiv(LEAST_JOINED, at_once), "PARTS": at_once, "GROUP": group, "OVERLAP": overlap}
        sums = args.x, gradient, mean, *parts, rows, cols, run, inner
        joining = *parts, *joined, rows, channels, run, inner // group
        return [
            Launch(sum_columns, blocks, sums, tile | {"GROUP": group}, overlap=overlap),
            Launch(join_channels, grid(cdiv(channels, shape["CHANNELS"])), joining, shape, overlap=overlap),
        ]

    def applying(*values: Any) -> Launch:
        return Launch(
            normalize, blocks, (args.x, *values, rows, cols, run, inner), tile, overlap=overlap, tiling=tiling
        )

    if problem.op == "batch_norm_backward":
        totals = args.bias_gradient, args.weight_gradient
        first = summing(args.gradient, args.mean, *totals, args.inverse_std, (None,) * 4, None, None)
        known = args.gradient, args.x_gradient, args.mean, args.inverse_std, args.weight
        return [*first, applying(*known, *(totals if training else (None, None)), None)]
    if not training:
        return [applying(None, args.out, args.running_mean, args.running_var, args.weight, args.bias, None, args.eps)]
    running = args.running_mean, args.new_mean, args.running_var, args.new_var
    first = summing(None, None, args.mean, args.inverse_std, None, running, args.momentum, args.eps)
    return [*first, applying(None, args.out, args.mean, args.inverse_std, args.weight, args.bias, None, None)]
