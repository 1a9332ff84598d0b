"""Batch norm, forward and backward, in any dense order.

A channel's `outer` times `inner` places are numbered in turn, and a block owns one run of them, for a few channels. It
walks its run twice: to sum, and then backwards, to meet what L2 still holds, to apply the result. With channels enough
to fill the card, a run is a whole channel, and that is one launch. Otherwise a first launch sums, and each block of a
second joins the runs' sums for itself.

block_places, block_channels   what a block loads at once
per_sm                         blocks for each SM, which decides how many runs there are
num_stages                     tiles that a block keeps loading
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from workbench.core import Config, Launch, Machine, Problem, Refusal, Space, Tiling, cdiv, kernel, scratch

from ..common.operands import grid, require
from ..common.triton_parts import follow_previous_grid

POWERS = tuple(2**power for power in range(15))
MOST_JOINED = 8192  # sums of runs, over a block's channels
WIDEST_LOAD = 8
SIZES = "outer", "channels", "inner"


@triton.jit
def find_run(sizes: tl.tuple, PLACES: tl.constexpr, CHANNELS: tl.constexpr, PIECE: tl.constexpr) -> tl.tuple:
    """Its number, its channels, and how to walk it. `inner` comes in pieces, which shows how wide a load can be."""
    outer, channels, pieces, run_steps = sizes
    inner, across = pieces * PIECE, tl.cdiv(channels, CHANNELS)
    run, channel = tl.program_id(0) // across, tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS)
    steps = tl.minimum(run_steps, tl.cdiv(outer * inner, PLACES) - run * run_steps)
    return run, channel, (run * run_steps, steps, outer * inner, channel, channels, inner)


@triton.jit
def find_tile(walk: tl.tuple, step: tl.tensor, PLACES: tl.constexpr) -> tl.tuple:
    """Offsets of [places, channels], and which are inside."""
    first_step, _, count, channel, channels, inner = walk
    place = (first_step + step) * PLACES + tl.arange(0, PLACES)[:, None]
    row = tl.cast(place // inner, tl.int64) * (channels * inner)
    return row + (channel[None, :] * inner + place % inner), (place < count) & (channel[None, :] < channels)


@triton.jit
def merged(means: tl.tensor, squares: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """Each channel's mean, and its squares around that, from those of parts with so many values."""
    counts = counts.to(tl.float32)[:, None]
    total = tl.sum(counts)
    near = tl.sum(means * (counts / total), 0)
    apart = tl.where(counts > 0, means - near[None, :], 0)
    rest = tl.sum(apart * counts, 0)
    return near + rest / total, tl.maximum(tl.sum(squares + apart * apart * counts, 0) - rest * rest / total, 0)


@triton.jit
def moments(x: tl.tensor, walk: tl.tuple, PLACES: tl.constexpr, STAGES: tl.constexpr) -> tl.tuple:
    """By Welford's method, in each place of the tile. In plain sums, a large mean would drown the squares."""
    first_step, steps, count, channel, _, _ = walk
    means = tl.zeros((PLACES, channel.shape[0]), tl.float32)
    squares = tl.zeros_like(means)
    for step in tl.range(steps, num_stages=STAGES):
        offsets, inside = find_tile(walk, step, PLACES)
        values = tl.load(x + offsets, inside, 0).to(tl.float32)
        apart = tl.where(inside, values - means, 0)
        means += apart * (1.0 / (step + 1))
        squares += apart * (values - means)
    return merged(means, squares, tl.minimum(steps, tl.cdiv(count - tl.arange(0, PLACES), PLACES) - first_step))


@triton.jit
def pulls(
    x: tl.tensor, gradient: tl.tensor, mean: tl.tensor, walk: tl.tuple, PLACES: tl.constexpr, STAGES: tl.constexpr
) -> tl.tuple:
    """Σ g, and Σ g · (x - mean)."""
    ones = tl.zeros((PLACES, mean.shape[0]), tl.float32)
    twos = tl.zeros_like(ones)
    for step in tl.range(walk[1], num_stages=STAGES):
        offsets, inside = find_tile(walk, step, PLACES)
        pull = tl.load(gradient + offsets, inside, 0).to(tl.float32)
        ones, twos = ones + pull, twos + pull * (tl.load(x + offsets, inside, 0).to(tl.float32) - mean[None, :])
    return tl.sum(ones, 0), tl.sum(twos, 0)


@triton.jit
def load_runs(parts: tl.tuple, walk: tl.tuple, run_places: tl.tensor, RUNS: tl.constexpr) -> tl.tuple:
    """The two sums of each run, and its count of places."""
    _, _, count, channel, channels, _ = walk
    run = tl.arange(0, RUNS)
    counts = tl.minimum(tl.maximum(count - run.to(tl.int64) * run_places, 0), run_places)
    offsets, there = run[:, None] * channels + channel[None, :], (counts[:, None] > 0) & (channel[None, :] < channels)
    return tl.load(parts[0] + offsets, there, 0), tl.load(parts[1] + offsets, there, 0), counts


@triton.jit
def of_channels(values: tl.tensor, channel: tl.tensor, there: tl.tensor, absent: tl.constexpr) -> tl.tensor:
    if values is None:
        return tl.full(channel.shape, absent, tl.float32)
    else:
        return tl.load(values + channel, there, absent).to(tl.float32)


@triton.jit
def apply(
    x: tl.tensor, gradient: tl.tensor, out: tl.tensor, factors: tl.tuple, walk: tl.tuple,
    PLACES: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """(x - mean) · slope + shift, plus gradient · scale. Either tensor may be absent."""
    mean, slope, shift, scale = factors
    for step in tl.range(walk[1], num_stages=STAGES):
        offsets, inside = find_tile(walk, walk[1] - 1 - step, PLACES)
        values = tl.zeros(offsets.shape, tl.float32)
        if x is not None:
            values = tl.load(x + offsets, inside, eviction_policy="evict_first").to(tl.float32) - mean[None, :]
            values = values * slope[None, :] + shift[None, :]
        if gradient is not None:
            values += tl.load(gradient + offsets, inside, eviction_policy="evict_first").to(tl.float32) * scale[None, :]
        tl.store(out + offsets, values, inside, eviction_policy="evict_first")


@triton.jit
def sum_runs(
    x: tl.tensor, gradient: tl.tensor, mean: tl.tensor, parts: tl.tuple, sizes: tl.tuple,
    PLACES: tl.constexpr, CHANNELS: tl.constexpr, PIECE: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    run, channel, walk = find_run(sizes, PLACES, CHANNELS, PIECE)
    there = channel < sizes[1]
    follow_previous_grid(OVERLAP)
    if gradient is None:
        one, two = moments(x, walk, PLACES, STAGES)
    else:
        one, two = pulls(x, gradient, of_channels(mean, channel, there, 0.0), walk, PLACES, STAGES)
    tl.store(parts[0] + run * sizes[1] + channel, one, there)
    tl.store(parts[1] + run * sizes[1] + channel, two, there)


@triton.jit
def normalize(
    x: tl.tensor, out: tl.tensor, weight: tl.tensor, bias: tl.tensor, old: tl.tuple, new: tl.tuple, found: tl.tuple,
    momentum: tl.tensor, eps: tl.tensor, parts: tl.tuple, sizes: tl.tuple,
    PLACES: tl.constexpr, CHANNELS: tl.constexpr, PIECE: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
    RUNS: tl.constexpr, TRAINING: tl.constexpr,
) -> None:  # fmt: skip
    """`old` and `new` are the running mean and variance. `found` takes the batch's mean and inverse deviation."""
    run, channel, walk = find_run(sizes, PLACES, CHANNELS, PIECE)
    there, count = channel < sizes[1], tl.cast(walk[2], tl.float32)
    follow_previous_grid(OVERLAP)
    gain, shift = of_channels(weight, channel, there, 1.0), of_channels(bias, channel, there, 0.0)
    if not TRAINING:
        mean, variance = of_channels(old[0], channel, there, 0.0), of_channels(old[1], channel, there, 1.0)
    else:
        if parts is None:
            mean, squares = moments(x, walk, PLACES, STAGES)
        else:
            means, parts_squares, counts = load_runs(parts, walk, sizes[3] * PLACES, RUNS)
            mean, squares = merged(means, parts_squares, counts)
        variance = squares / count
    inverse_std = 1 / tl.sqrt_rn(variance + eps)
    apply(x, None, out, (mean, inverse_std * gain, shift, gain), walk, PLACES, STAGES)
    if TRAINING:
        there &= run == 0
        tl.store(found[0] + channel, mean, there)
        tl.store(found[1] + channel, inverse_std, there)
        batch = mean, squares / tl.maximum(count - 1, 1)
        for i in tl.static_range(2):
            if old[i] is not None:
                moved = (1 - momentum) * of_channels(old[i], channel, there, 0.0) + momentum * batch[i]
                tl.store(new[i] + channel, moved, there)


@triton.jit
def pull_back(
    x: tl.tensor, gradient: tl.tensor, out: tl.tensor, weight: tl.tensor, found: tl.tuple, totals: tl.tuple,
    parts: tl.tuple, sizes: tl.tuple,
    PLACES: tl.constexpr, CHANNELS: tl.constexpr, PIECE: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
    RUNS: tl.constexpr, TRAINING: tl.constexpr,
) -> None:  # fmt: skip
    """`totals` take the gradients of the bias and the weight."""
    run, channel, walk = find_run(sizes, PLACES, CHANNELS, PIECE)
    there = channel < sizes[1]
    follow_previous_grid(OVERLAP)
    mean, inverse_std = of_channels(found[0], channel, there, 0.0), of_channels(found[1], channel, there, 1.0)
    scale = inverse_std * of_channels(weight, channel, there, 1.0)
    if parts is None:
        one, two = pulls(x, gradient, mean, walk, PLACES, STAGES)
    else:
        ones, twos, _ = load_runs(parts, walk, sizes[3] * PLACES, RUNS)
        one, two = tl.sum(ones, 0), tl.sum(twos, 0)
    two *= inverse_std
    tl.store(totals[0] + channel, one, there & (run == 0))
    tl.store(totals[1] + channel, two, there & (run == 0))
    share = -scale / tl.cast(walk[2], tl.float32)
    factors = mean, share * inverse_std * two, share * one, scale
    if TRAINING:
        apply(x, gradient, out, factors, walk, PLACES, STAGES)
    else:
        apply(None, gradient, out, factors, walk, PLACES, STAGES)


class Pace(NamedTuple):
    warps: int
    per_sm: int
    values: int  # of each thread, in a step
    stages: int


TWO_BLOCKS, ONE_BLOCK, FOUR_BLOCKS, UNSTAGED = (
    Pace(8, 2, 16, 3),
    Pace(16, 1, 16, 4),
    Pace(4, 4, 16, 4),
    Pace(8, 2, 32, 1),
)


def _favourite(problem: Problem, machine: Machine) -> tuple[int, Pace]:
    """And its block_channels, from sweeps on an H100. Narrow tiles leave few sums to join; wide ones load faster."""
    (outer, channels, inner), is_backward = map(problem.size, SIZES), problem.op == "batch_norm_backward"
    if inner > 1:
        width = cdiv(32, triton.next_power_of_2(inner))
        if (blocks := cdiv(channels, width)) < 0.9 * machine.sms:
            return width, TWO_BLOCKS
        warps = min(max(triton.next_power_of_2(8 * machine.sms // blocks), 2), 16)  # up to 16 on each SM
        return width, Pace(warps, 1, 32, 1) if is_backward else Pace(warps, 1, 8, 5)
    if is_backward:
        return 64, ONE_BLOCK if channels <= 128 else FOUR_BLOCKS if outer < 64 * machine.sms else UNSTAGED
    return 64 if channels >= 1024 else 32, ONE_BLOCK if channels <= 128 else TWO_BLOCKS


def _space(problem: Problem, machine: Machine) -> Space:
    (outer, channels, inner), (usual, favourite) = map(problem.size, SIZES), _favourite(problem, machine)
    widths = (usual, 32, 64, 128) if inner == 1 else (usual,)
    return Space.of(
        {"block_places": min(32 * pace.warps * pace.values // width, triton.next_power_of_2(outer * inner))}
        | {"block_channels": width, "num_warps": pace.warps, "per_sm": pace.per_sm, "num_stages": pace.stages}
        for width in (min(width, triton.next_power_of_2(channels)) for width in widths)
        for pace in (favourite, TWO_BLOCKS, ONE_BLOCK, FOUR_BLOCKS, UNSTAGED, Pace(2, 8, 16, 1))
    )


def _declines(problem: Problem, machine: Machine) -> str:
    most = max(problem.size("outer"), problem.size("channels")) * problem.size("inner")
    return "a channel or a sample has 2³⁰ places or more" if most >= 2**30 else ""


@kernel(
    ("batch_norm", "batch_norm_backward"),
    _space,
    formats=("fp16", "bf16", "fp32"),
    archs=range(80, 1000),
    needs="a GPU of sm_80 or later",
    declines=_declines,
)
def triton_batch_norm(problem: Problem, args: Any, config: Config) -> list[Launch]:
    require(config, block_places=POWERS, block_channels=POWERS[:9], num_warps=POWERS[:5])
    require(config, per_sm=range(1, 65), num_stages=range(1, 9))
    if not all(each.is_contiguous() for each in args if hasattr(each, "stride")):
        raise Refusal("triton_batch_norm needs contiguous tensors")
    (outer, channels, inner), training, overlap = args.x.shape, problem.option("training"), args.machine.arch >= 90
    across, steps = cdiv(channels, config.block_channels), cdiv(outer * inner, config.block_places)
    most_runs = min(config.per_sm * args.machine.sms // across, MOST_JOINED // config.block_channels)
    runs = cdiv(steps, run_steps := cdiv(steps, max(1, most_runs)))
    sizes = outer, channels, inner // (piece := math.gcd(inner, WIDEST_LOAD)), run_steps
    tile = {"PLACES": config.block_places, "CHANNELS": config.block_channels, "PIECE": piece}
    tile |= {"STAGES": config.num_stages, "OVERLAP": overlap, "num_warps": config.num_warps}
    blocks, is_backward = grid(across * runs), problem.op == "batch_norm_backward"

    first, parts = [], None
    if runs > 1 and (training or is_backward):
        parts = tuple(scratch((runs, channels), args.mean.dtype) for _ in range(2))
        given = (args.gradient, args.mean) if is_backward else (None, None)
        first = [Launch(sum_runs, blocks, (args.x, *given, parts, sizes), tile, overlap=overlap)]
    found, values = (args.mean, args.inverse_std), tuple[Any, ...]()
    if is_backward:
        values = args.gradient, args.x_gradient, args.weight, found, (args.bias_gradient, args.weight_gradient)
    else:
        running = (args.running_mean, args.running_var), (args.new_mean, args.new_var)
        values = args.out, args.weight, args.bias, *running, found, args.momentum, args.eps
    last = Launch(
        pull_back if is_backward else normalize,
        blocks,
        (args.x, *values, parts, sizes),
        tile | {"RUNS": triton.next_power_of_2(runs) if parts else 1, "TRAINING": training},
        overlap=overlap,
        tiling=Tiling(blocks[0], 1 - outer * inner / (steps * config.block_places), 0),
    )
    return [*first, last]
