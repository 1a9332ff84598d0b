"""Attention's forward pass in Triton, for sm_80 onward.

A block takes `block_m` queries of one head, and walks the keys `block_n` at a time with a running softmax in base 2.
Only the last blocks of keys, at the diagonal or the ragged end, pay for a mask.
"""

import triton
import triton.language as tl

from workbench.core import Config, Launch, Machine, Problem, Space, kernel
from workbench.ops.attention import AttentionArgs

from ..common.operands import grid, require
from ..common.repack import Repacker
from ..common.triton_parts import follow_previous_grid
from . import shared
from .shared import LOG2_E, LOWEST, keys_seen, load_rows, query_tile, store_rows

SIDES = (16, 32, 64, 128, 256)


@triton.jit
def attend(
    state: tl.tuple, queries: tl.tensor, k: tl.tuple, v: tl.tuple, sequence: tl.tensor, head: tl.tensor,
    begin: tl.tensor, end: tl.tensor, n: tl.tensor, last_seen: tl.tensor, factor: tl.tensor,
    BLOCK_N: tl.constexpr, SIZE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    sums, largest, divisor = state
    for key in range(begin, end, BLOCK_N):
        scores = tl.dot(queries, load_rows(k, sequence, head, key, n, BLOCK_N, SIZE, queries.shape[1]).T)
        if last_seen is None:
            top = tl.maximum(largest, tl.max(scores, 1) * factor)
            weights = tl.exp2(scores * factor - top[:, None])
        else:
            scores = tl.where(key + tl.arange(0, BLOCK_N)[None, :] <= last_seen, scores * factor, float("-inf"))
            top = tl.maximum(largest, tl.max(scores, 1))
            weights = tl.exp2(scores - top[:, None])
        fade, largest = tl.exp2(largest - top), top
        divisor = divisor * fade + tl.sum(weights, 1)
        values = load_rows(v, sequence, head, key, n, BLOCK_N, SIZE, queries.shape[1])
        sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None])
    return sums, largest, divisor


@triton.jit(do_not_specialize=["m", "n", "heads", "group", "shift"])
def attention_forward(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tensor, log_sums: tl.tensor, scale: tl.tensor, m: tl.tensor,
    n: tl.tensor, heads: tl.tensor, group: tl.tensor, shift: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SIZE: tl.constexpr, HEAD: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    matrix, first = query_tile(tl.program_id(0), m, BLOCK_M)
    sequence, head, rows = matrix // heads, matrix % heads, first + tl.arange(0, BLOCK_M)
    whole, end = keys_seen(first, n, shift, BLOCK_M, BLOCK_N)
    last_seen, factor = tl.minimum(rows + shift, n - 1)[:, None], scale * LOG2_E
    follow_previous_grid(OVERLAP)
    queries = load_rows(q, sequence, head, first, m, BLOCK_M, SIZE, HEAD)

    state = (
        tl.zeros((BLOCK_M, HEAD), tl.float32),
        tl.full((BLOCK_M,), LOWEST, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
    )
    state = attend(state, queries, k, v, sequence, head // group, 0, whole, n, None, factor, BLOCK_N, SIZE)
    state = attend(state, queries, k, v, sequence, head // group, whole, end, n, last_seen, factor, BLOCK_N, SIZE)
    sums, largest, divisor = state
    store_rows(out, tl.where(last_seen < 0, 0.0, sums * (1 / divisor)[:, None]), matrix, first, m, SIZE)
    logs = tl.where(rows + shift < 0, 0.0, (largest + tl.log2(divisor)) / LOG2_E)
    tl.store(log_sums + matrix.to(tl.int64) * m + rows, logs, mask=rows < m)


def space(problem: Problem, machine: Machine) -> Space:
    tiles = [(128, 128, 8), (64, 64, 4), (128, 64, 8), (64, 128, 4), (128, 64, 4), (64, 32, 4), (16, 64, 4)]
    head = shared.padded_head(problem)

    def unsuited(config: Config) -> tuple[bool, bool, bool]:
        stored = 2 * head * (config.block_m + 2 * config.num_stages * config.block_n)
        crowded = machine.arch != 90 and config.block_n * config.block_m * head > 1024 * 64 * config.num_warps
        return stored + 1024 > machine.shared_bytes_per_block(), crowded, config.block_m >= 2 * max(problem.m, 64)

    configs = [Config(block_m=m, block_n=n, num_warps=w, num_stages=s) for m, n, w in tiles for s in (3, 2, 4)]
    return Space.of(sorted(configs, key=unsuited))


@kernel("attention", space, priority=10, **shared.TRAITS)
def triton_attention(problem: Problem, args: AttentionArgs, config: Config) -> list[Launch]:
    require(config, block_m=SIDES, block_n=SIDES, num_warps=(1, 2, 4, 8), num_stages=range(1, 9))
    repacker, head, overlap = Repacker(args.machine), shared.padded_head(problem), args.machine.arch >= 90
    sides = (args.q, config.block_m), (args.k, config.block_n), (args.v, config.block_n)
    operands = [shared.source(shared.aligned(repacker, tensor), rows, head, args.machine) for tensor, rows in sides]
    tiles = shared.tiling(problem, config.block_m, config.block_n)
    values = *operands, args.out, args.log_sums, args.scale, *shared.sizes_of(problem, args)
    constants = {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "SIZE": problem.k, "HEAD": head}
    constants |= {"OVERLAP": overlap, "num_warps": config.num_warps, "num_stages": config.num_stages}
    forward = Launch(attention_forward, grid(tiles.tiles), values, constants, overlap=overlap, tiling=tiles)
    return [*repacker.launches(), forward]
