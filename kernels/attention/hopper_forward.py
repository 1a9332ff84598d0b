"""Attention's forward pass on Hopper.

A tile is 128 queries, and the keys pass `block_n` at a time through rings of `stages`. A warpgroup issues the next
scores and the last weights' product together, and works out the softmax under them. With `take_turns`, the two
warpgroups issue in strict alternation, so that one's softmax falls under the other's products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from workbench.backends.triton.private import mark
from workbench.core import Config, Launch, Machine, Problem, Space, kernel
from workbench.ops.attention import AttentionArgs

from ..common.operands import require
from ..common.repack import Repacker
from . import hopper_parts, shared
from .hopper_parts import (
    CONSUMER_REGISTERS,
    LOADER_REGISTERS,
    ROWS,
    acquire,
    as_operand,
    count_laps,
    issue_dots,
    keep_order,
    load,
    make_barriers,
    make_buffers,
    make_ring,
    release,
    store,
    sums_layout,
    take,
    tile_in,
    unit_of,
    zero_sums,
)
from .shared import LOG2_E, LOWEST, keys_seen, query_tile

LEAST_FACTOR = gl.constexpr(1e-30)  # in place of 0, which would turn a mask's -inf into NaN


@gluon.jit
def find_work(lap: gl.tensor, sizes: gl.tuple, BLOCK_N: gl.constexpr) -> gl.tuple:
    """The head over all sequences, the first query, the blocks of keys that need no mask, and all of them."""
    _, m, n, _, _, shift = sizes
    matrix, first = query_tile(unit_of(lap), m, 2 * ROWS)
    whole, end = keys_seen(first, n, shift, 2 * ROWS, BLOCK_N)
    return matrix, first, whole // BLOCK_N, max((end + BLOCK_N - 1) // BLOCK_N, 1)


@gluon.jit
def produce(maps: gl.tuple, buffers: gl.tuple, rings: gl.tuple, sizes: gl.tuple) -> None:
    q, k, v = maps
    units, _, _, heads, group, _ = sizes
    BLOCK_N: gl.constexpr = k.block_shape[2]
    count = gl.to_tensor(0)
    for lap in range(count_laps(units)):
        matrix, first, _whole, blocks = find_work(lap, sizes, BLOCK_N)
        sequence, head = matrix // heads, matrix % heads
        for block in range(blocks):
            load(k, buffers[1], acquire(rings[1], count, k.block_type.nbytes), sequence, head // group, block * BLOCK_N)
            if block == 0:
                for half in gl.static_range(2):
                    acquired = acquire(rings[0], 2 * lap + half, q.block_type.nbytes)
                    load(q, buffers[0], acquired, sequence, head, first + half * ROWS)
            load(v, buffers[2], acquire(rings[2], count, v.block_type.nbytes), sequence, head // group, block * BLOCK_N)
            count += 1


@gluon.jit
def softmax(
    scores: gl.tensor, largest: gl.tensor, divisor: gl.tensor, factor: gl.tensor, last_seen: gl.tensor,
    block: gl.tensor, whole: gl.tensor,
) -> gl.tuple:  # fmt: skip
    if block >= whole:
        cols = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(cols[None, :] <= (last_seen - block * scores.shape[1])[:, None], scores, float("-inf"))
    top = gl.maximum(largest, gl.max(scores, 1) * factor)
    weights, fade = gl.exp2(scores * factor - top[:, None]), gl.exp2(largest - top)
    return weights, fade, top, divisor * fade + gl.sum(weights, 1)


@gluon.jit
def by_row(values: gl.tensor, sums: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def consume(
    out: tma.tensor_descriptor, log_sums: gl.tensor, buffers: gl.tuple, rings: gl.tuple,
    turns: gl.shared_memory_descriptor, scale: gl.tensor, sizes: gl.tuple,
    HALF: gl.constexpr, TAKE_TURNS: gl.constexpr,
) -> None:  # fmt: skip
    units, m, n, heads, _, shift = sizes
    q_tiles, k_tiles, v_tiles, staging = buffers
    q_ring, k_ring, v_ring = rings
    BLOCK_N: gl.constexpr = k_tiles.shape[3]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, sums_layout(BLOCK_N))
    factor, count = gl.maximum(scale * LOG2_E, LEAST_FACTOR), gl.to_tensor(0)
    for lap in range(count_laps(units)):
        matrix, first, whole, blocks = find_work(lap, sizes, BLOCK_N)
        rows = first + HALF * ROWS + gl.arange(0, ROWS, BY_ROW)
        last_seen = gl.minimum(rows + shift, n - 1)
        mark("waiting for loads", "consumer")
        queries = tile_in(q_tiles, take(q_ring, 2 * lap + HALF))
        mark("multiplying")
        scores = hopper.warpgroup_mma_wait(0, deps=[issue_dots(queries, tile_in(k_tiles, take(k_ring, count)))])
        release(k_ring, count)
        mark("softmax")
        largest, divisor = gl.full([ROWS], LOWEST, gl.float32, BY_ROW), gl.zeros([ROWS], gl.float32, BY_ROW)
        weights, fade, largest, divisor = softmax(scores, largest, divisor, factor, last_seen, 0, whole)
        sums = zero_sums(k_tiles.shape[4])
        for block in range(1, blocks):
            # Nothing is in flight: this wait only keeps the arithmetic out of the turn.
            rounded, sums = hopper.warpgroup_mma_wait(0, deps=[as_operand(weights, queries), sums * by_row(fade, sums)])
            mark("waiting for loads")
            keys = tile_in(k_tiles, take(k_ring, count + 1))
            mark("multiplying")
            if TAKE_TURNS:
                mbarrier.wait(turns.index(HALF), (count + lap + 1 + HALF) & 1)  # a tile's first block takes no turn
            next_scores = issue_dots(queries, keys)
            values = tile_in(v_tiles, take(v_ring, count))
            next_sums = hopper.warpgroup_mma(rounded, values, sums, is_async=True)
            if TAKE_TURNS:
                mbarrier.arrive(turns.index(1 - HALF))
            scores = hopper.warpgroup_mma_wait(1, deps=[next_scores])
            release(k_ring, count + 1)
            mark("softmax")
            weights, fade, largest, divisor = softmax(scores, largest, divisor, factor, last_seen, block, whole)
            keep_order(v_ring, count)
            sums = hopper.warpgroup_mma_wait(0, deps=[next_sums])
            release(v_ring, count)
            count += 1
        release(q_ring, 2 * lap + HALF)
        mark("multiplying")

        values = tile_in(v_tiles, take(v_ring, count))
        last_sums = hopper.warpgroup_mma(as_operand(weights, queries), values, sums * by_row(fade, sums), is_async=True)
        logs = gl.where(last_seen < 0, 0.0, (largest + gl.log2(divisor)) / LOG2_E)
        gl.store(log_sums + matrix.to(gl.int64) * m + rows, logs, mask=rows < m)
        sums = hopper.warpgroup_mma_wait(0, deps=[last_sums])
        release(v_ring, count)
        count += 1
        sums = gl.where(by_row(last_seen, sums) < 0, 0.0, sums * by_row(1 / divisor, sums))
        store(out, staging.index(HALF), sums, matrix // heads, matrix % heads, first + HALF * ROWS)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["units", "m", "n", "heads", "group", "shift"])
def attention_hopper_forward(
    q: tma.tensor_descriptor, k: tma.tensor_descriptor, v: tma.tensor_descriptor, out: tma.tensor_descriptor,
    log_sums: gl.tensor, scale: gl.tensor, units: gl.tensor, m: gl.tensor, n: gl.tensor, heads: gl.tensor,
    group: gl.tensor, shift: gl.tensor,
    STAGES: gl.constexpr, TAKE_TURNS: gl.constexpr,
) -> None:  # fmt: skip
    buffers = make_buffers(q, 2), make_buffers(k, STAGES), make_buffers(v, STAGES), make_buffers(out, 2)
    rings, turns = (make_ring(2, 1), make_ring(STAGES, 2), make_ring(STAGES, 2)), make_barriers(2, 1)
    sizes = units, m, n, heads, group, shift
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (out, log_sums, buffers, rings, turns, scale, sizes, gl.constexpr(0), TAKE_TURNS)),
            (consume, (out, log_sums, buffers, rings, turns, scale, sizes, gl.constexpr(1), TAKE_TURNS)),
            (produce, ((q, k, v), buffers, rings, sizes)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, LOADER_REGISTERS],
    )


def estimate(problem: Problem, machine: Machine, config: Config) -> float:
    return shared.forward_us(problem, machine, 2 * ROWS.value, config.block_n, 1, step_us=1.6)


def space(problem: Problem, machine: Machine) -> Space:
    depths = [(128, 2), (64, 4)] if problem.k > 64 else [(128, 3), (128, 2), (64, 4)]
    return Space.of({"block_n": n, "stages": stages, "take_turns": turns} for n, stages in depths for turns in (1, 0))


@kernel("attention", space, priority=10, estimate=estimate, **hopper_parts.TRAITS)
def gluon_attention(problem: Problem, args: AttentionArgs, config: Config) -> list[Launch]:
    require(config, block_n=(32, 64, 128), stages=range(2, 9), take_turns=(0, 1))
    repacker, rows, head = Repacker(args.machine), ROWS.value, shared.padded_head(problem)
    sides = (args.q, rows), (args.k, config.block_n), (args.v, config.block_n), (args.out, rows)
    maps = [hopper_parts.tensor_map(shared.aligned(repacker, tensor), side, head) for tensor, side in sides]
    tiles = shared.tiling(problem, 2 * rows, config.block_n)
    values = *maps, args.log_sums, args.scale, tiles.tiles, *shared.sizes_of(problem, args)
    constants = {"STAGES": config.stages, "TAKE_TURNS": config.take_turns, **hopper_parts.OPTIONS}
    blocks = hopper_parts.persistent_grid(tiles.tiles, args.machine)
    return [*repacker.launches(), Launch(attention_hopper_forward, blocks, values, constants, tiling=tiles)]
