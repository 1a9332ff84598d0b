"""Attention's forward pass in Triton, for sm_80 onward.

A block takes `block_m` queries of one head, and walks the keys `block_n` at a time with a running softmax in base 2.
Only the blocks of keys at the diagonal, the ragged end or a window's start pay for a mask. Where tiles are too few to
fill the card, as in decoding, `splits` blocks share a tile's keys, and a second launch joins their states.
"""

import torch
import triton
import triton.language as tl

from workbench.core import Config, Launch, Machine, Problem, Space, kernel, scratch
from workbench.ops.attention import AttentionArgs, window_of

from ..common.operands import grid, require
from ..common.repack import Repacker
from ..common.triton_parts import follow_previous_grid
from . import shared
from .shared import LOG2_E, LOWEST, keys_in_window, keys_seen, load_rows, query_tile, store_rows

SIDES = (16, 32, 64, 128, 256)
MOST_SPLITS = tl.constexpr(32)
FEWEST_KEYS = 256  # of a split that is worth making


@triton.jit
def attend(
    state: tl.tuple, queries: tl.tensor, k: tl.tuple, v: tl.tuple, sequence: tl.tensor, head: tl.tensor,
    begin: tl.tensor, end: tl.tensor, n: tl.tensor, last_seen: tl.tensor, factor: tl.tensor,
    BLOCK_N: tl.constexpr, SIZE: tl.constexpr, first_seen: tl.tensor = None,
) -> tl.tuple:  # fmt: skip
    sums, largest, divisor = state
    for key in range(begin, end, BLOCK_N):
        scores = tl.dot(queries, load_rows(k, sequence, head, key, n, BLOCK_N, SIZE, queries.shape[1]).T)
        if last_seen is None:
            top = tl.maximum(largest, tl.max(scores, 1) * factor)
            weights = tl.exp2(scores * factor - top[:, None])
        else:
            scores = tl.where(key + tl.arange(0, BLOCK_N)[None, :] <= last_seen, scores * factor, float("-inf"))
            if first_seen is not None:
                scores = tl.where(key + tl.arange(0, BLOCK_N)[None, :] >= first_seen, scores, float("-inf"))
            top = tl.maximum(largest, tl.max(scores, 1))
            weights = tl.exp2(scores - top[:, None])
        fade, largest = tl.exp2(largest - top), top
        divisor = divisor * fade + tl.sum(weights, 1)
        values = load_rows(v, sequence, head, key, n, BLOCK_N, SIZE, queries.shape[1])
        sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None])
    return sums, largest, divisor


@triton.jit(do_not_specialize=["splits", "m", "n", "heads", "group", "lag", "window"])
def attention_forward(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tensor, log_sums: tl.tensor, scale: tl.tensor, splits: tl.tensor,
    m: tl.tensor, n: tl.tensor, heads: tl.tensor, group: tl.tensor, lag: tl.tensor, window: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SIZE: tl.constexpr, HEAD: tl.constexpr, SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """If SPLIT, `out` takes each split's sums, and `log_sums` its largest scores and its divisors."""
    matrix, first = query_tile(tl.program_id(0) // splits, m, BLOCK_M)
    sequence, head, rows = matrix // heads, matrix % heads, first + tl.arange(0, BLOCK_M)
    split, span, shift = tl.program_id(0) % splits, tl.cdiv(n, splits * BLOCK_N) * BLOCK_N, n - lag
    whole, end = keys_seen(first, n, shift, BLOCK_M, BLOCK_N)
    if window is None:
        begin, end = split * span, min(end, (split + 1) * span)
    else:
        earliest, inside = keys_in_window(first, shift, window, BLOCK_M, BLOCK_N)
        span = tl.cdiv(max(end - earliest, 0), splits * BLOCK_N) * BLOCK_N
        begin, end = earliest + split * span, min(end, earliest + (split + 1) * span)
    whole = max(begin, min(whole, end))
    last_seen, factor = tl.minimum(rows + shift, n - 1)[:, None], scale * LOG2_E
    follow_previous_grid(OVERLAP)
    queries = load_rows(q, sequence, head, first, m, BLOCK_M, SIZE, HEAD)

    state = (
        tl.zeros((BLOCK_M, HEAD), tl.float32),
        tl.full((BLOCK_M,), LOWEST, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
    )
    if window is not None:
        inside, first_seen = max(begin, min(inside, end)), (rows + shift - window + 1)[:, None]
        own = head // group
        state = attend(
            state, queries, k, v, sequence, own, begin, inside, n, last_seen, factor, BLOCK_N, SIZE, first_seen
        )
        begin, whole = inside, max(whole, inside)
    state = attend(state, queries, k, v, sequence, head // group, begin, whole, n, None, factor, BLOCK_N, SIZE)
    state = attend(state, queries, k, v, sequence, head // group, whole, end, n, last_seen, factor, BLOCK_N, SIZE)
    sums, largest, divisor = state
    if SPLIT:
        store_rows(out, sums, matrix * splits + split, first, m, SIZE)
        facts = log_sums + 2 * ((matrix * splits + split).to(tl.int64) * m + rows)
        tl.store(facts, largest, mask=rows < m)
        tl.store(facts + 1, divisor, mask=rows < m)
    else:
        store_rows(out, tl.where(last_seen < 0, 0.0, sums * (1 / divisor)[:, None]), matrix, first, m, SIZE)
        logs = tl.where(rows + shift < 0, 0.0, (largest + tl.log2(divisor)) / LOG2_E)
        tl.store(log_sums + matrix.to(tl.int64) * m + rows, logs, mask=rows < m)


@triton.jit(do_not_specialize=["splits", "m", "n", "lag"])
def attention_join(
    all_sums: tl.tensor, facts: tl.tensor, out: tl.tensor, log_sums: tl.tensor, splits: tl.tensor, m: tl.tensor,
    n: tl.tensor, lag: tl.tensor,
    SIZE: tl.constexpr, HEAD: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    query, each, cols = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_SPLITS), tl.arange(0, HEAD)
    places, there, blind = (query // m * splits + each) * m + query % m, each < splits, query % m + n < lag
    follow_previous_grid(OVERLAP)
    largest = tl.load(facts + 2 * places, mask=there, other=LOWEST)
    divisors = tl.load(facts + 2 * places + 1, mask=there, other=0.0)
    sums = tl.load(all_sums + places[:, None] * SIZE + cols, mask=there[:, None] & (cols < SIZE), other=0.0)
    top = tl.max(largest)
    fades = tl.exp2(largest - top)
    divisor = tl.sum(divisors * fades)
    tl.store(out + query * SIZE + cols, tl.where(blind, 0.0, tl.sum(sums * fades[:, None], 0) / divisor), cols < SIZE)
    tl.store(log_sums + query, tl.where(blind, 0.0, (top + tl.log2(divisor)) / LOG2_E))


def estimate(problem: Problem, machine: Machine, config: Config) -> float:
    return shared.forward_us(problem, machine, config.block_m, config.block_n, config.splits, step_us=2.1)


def space(problem: Problem, machine: Machine) -> Space:
    tiles = [(128, 128, 8), (64, 64, 4), (128, 64, 8), (64, 128, 4), (128, 64, 4), (64, 32, 4), (16, 64, 4)]
    head, configs = shared.padded_head(problem), []
    tiles += [(32, 32, 4)] * (head > 128)

    def rank(config: Config) -> tuple[bool, bool, float]:
        stored = 2 * head * (config.block_m + 2 * config.num_stages * config.block_n)
        crowded = machine.arch != 90 and config.block_n * config.block_m * head > 1024 * 64 * config.num_warps
        return stored + 1024 > machine.shared_bytes_per_block(), crowded, estimate(problem, machine, config)

    for m, n, warps in tiles:
        keys = window_of(problem) or problem.n
        filling = min(machine.sms // shared.tiling(problem, m, n).tiles, keys // FEWEST_KEYS, MOST_SPLITS.value)
        tile = {"block_m": m, "block_n": n, "num_warps": warps}
        configs += [Config(tile, num_stages=s, splits=each) for each in {1, filling or 1} for s in (3, 2, 4)]
    return Space.of(sorted(configs, key=rank))


@kernel("attention", space, priority=10, estimate=estimate, **shared.TRAITS)
def triton_attention(problem: Problem, args: AttentionArgs, config: Config) -> list[Launch]:
    require(config, block_m=SIDES, block_n=SIDES, num_warps=(1, 2, 4, 8), num_stages=range(1, 9))
    require(config, splits=range(1, MOST_SPLITS.value + 1))
    repacker, head, overlap = Repacker(args.machine), shared.padded_head(problem), args.machine.arch >= 90
    sides = (args.q, config.block_m), (args.k, config.block_n), (args.v, config.block_n)
    operands = [shared.source(shared.aligned(repacker, tensor), rows, head, args.machine) for tensor, rows in sides]
    splits, outs = config.splits, (args.out, args.log_sums)
    m, n, heads, group, shift = shared.sizes_of(problem, args)
    lag = n - shift
    if args.open_keys:
        # A tensor map holds its tensor's length and strides, so these go by pointer.
        n, *strides = args.open_keys
        operands[1:] = [(each, *own, each.stride(2), 1) for each, own in zip((args.k, args.v), strides, strict=True)]
    tiles = shared.tiling(problem, config.block_m, config.block_n, splits)
    constants, parts, join = {"SIZE": problem.k, "HEAD": head, "OVERLAP": overlap}, outs, []
    if splits > 1:
        rows = problem.batch * problem.m
        parts = scratch((splits * rows, problem.k), torch.float32), scratch((splits * rows, 2), torch.float32)
        values = *parts, *outs, splits, m, n, lag
        join.append(Launch(attention_join, grid(rows), values, constants, overlap=overlap))
    forward = Launch(
        attention_forward,
        grid(tiles.tiles),
        (*operands, *parts, args.scale, splits, m, n, heads, group, lag, window_of(problem)),
        {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "SPLIT": splits > 1, **constants}
        | {"num_warps": config.num_warps, "num_stages": config.num_stages},
        overlap=overlap,
        tiling=tiles,
    )
    return [*repacker.launches(), forward, *join]
