"""Attention's backward pass on Hopper, in five products. backward.py defines pulls and slopes.

A block owns 128 keys, and the queries of all their heads pass through a ring, a step at a time. Each of two warpgroups
sums the gradients of 64 keys and values. They leave their slopes in shared memory, and a step later each makes from
all of them a 64×64 *share* of q's gradient. So neither waits for the other.

TMA adds the shares up in an fp32 workspace. Blocks take turns at each sum, from the last keys to the first, so the bits
repeat. A block waits only for blocks that were launched before it; under a causal mask those are steps ahead anyway.
With few heads or short sequences, the waits and the workspace cost more than hopper_backward.py's two extra products.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from workbench.backends.triton.private import add_by_tma, mark
from workbench.core import Config, Launch, Machine, Problem, Space, TensorMap, cdiv, kernel
from workbench.ops.attention import AttentionArgs

from ..common.operands import grid, require
from ..common.repack import Repacker
from . import hopper_parts, shared
from .backward import row_facts
from .hopper_backward import by_column
from .hopper_parts import (
    CONSUMER_REGISTERS,
    LOADER_REGISTERS,
    ROWS,
    acquire,
    as_operand,
    fill,
    issue_dots,
    keep_order,
    load,
    make_buffers,
    make_ring,
    release,
    reserve,
    store,
    sums_layout,
    take,
    tile_in,
    zero_sums,
)
from .shared import LOG2_E, LONGEST, queries_seeing

NEVER = gl.constexpr(2 * LONGEST)
SHARE_BOX = 1, 1, 128, 32  # any shape of a share's size, whose rows are whole lines


@gluon.jit
def opaque(value: gl.tensor) -> gl.tensor:
    """Whatever is made from it stays here. LLVM would lift that out of loops and roles, into registers that spill."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def find_work(sizes: gl.tuple, STEP: gl.constexpr) -> gl.tuple:
    """The keys' head over all sequences, the first key, and the steps: the first, where masks end, and their end.

    A band of heads is walked together, so that the blocks of one head start far enough apart not to wait.
    """
    band, m, n, _, _, shift = sizes
    tiles = (n + 2 * ROWS - 1) // (2 * ROWS)
    start, within = gl.program_id(0) // (band * tiles) * band, gl.program_id(0) % (band * tiles)
    height = min(band, gl.num_programs(0) // tiles - start)
    first = (tiles - 1 - within // height) * 2 * ROWS
    begin, edge, end = queries_seeing(first, m, shift, 2 * ROWS, STEP)
    edge = end if first + 2 * ROWS > n else edge
    return opaque(start + within % height), opaque(first), opaque(begin), opaque(edge), opaque(end)


@gluon.jit
def produce(maps: gl.tuple, buffers: gl.tuple, rings: gl.tuple, work: gl.tuple, sizes: gl.tuple) -> None:
    _, _, _, heads, group, _ = sizes
    STEP: gl.constexpr = maps[2].block_shape[2]
    matrix, first, begin, _edge, end = work
    sequence, first_head = matrix * group // heads, matrix * group % heads
    held = acquire(rings[0], gl.to_tensor(0), 4 * maps[0].block_type.nbytes)
    for i in gl.static_range(4):
        load(maps[i // 2], buffers[i // 2], (i % 2, held[1]), sequence, first_head // group, first + i % 2 * ROWS)
    count = gl.to_tensor(0)
    for head in range(first_head, first_head + group):
        for step in range(begin, end):
            slot, full = acquire(rings[1], count, 2 * (maps[2].block_type.nbytes + maps[4].block_type.nbytes))
            for side in gl.static_range(2):
                load(maps[2 + side], buffers[2 + side], (slot, full), sequence, head, step * STEP)
                target = buffers[4].index(2 * slot + side)
                tma.async_copy_global_to_shared(maps[4], [sequence, head, side, step * STEP], full, target)
            count += 1
    mark("idle")


@gluon.jit
def held_tile(buffers: gl.shared_memory_descriptor, HALF: gl.constexpr) -> gl.shared_memory_descriptor:
    return tile_in(buffers, opaque(HALF))


@gluon.jit
def square(tile: gl.shared_memory_descriptor, HALF: gl.constexpr) -> gl.shared_memory_descriptor:
    """Half of a tile's columns, or all if it has just 64."""
    return tile.slice(HALF * (tile.shape[1] - ROWS), ROWS, dim=1)


@gluon.jit
def issue_share(buffers: gl.tuple, slot: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    share = zero_sums(ROWS)
    for part in gl.static_range(2):
        slopes, keys = square(buffers[5].index(2 * slot + part), HALF), square(held_tile(buffers[0], part), HALF)
        share = hopper.warpgroup_mma(slopes.permute((1, 0)), keys, share, use_acc=part > 0, is_async=True)
    return share


@gluon.jit
def hand_over(share: gl.tensor, buffers: gl.tuple, rings: gl.tuple, count: gl.tensor, HALF: gl.constexpr) -> None:
    """In the order of the threads' registers, which meets no bank twice. `attention_query_sums` undoes that."""
    release(rings[2], count)
    in_order = share.reshape(4, 2, 8, 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(2 * ROWS, ROWS // 2)
    reserve(rings[3 + HALF], count)
    tile_in(buffers[6], HALF).store(in_order)
    fill(rings[3 + HALF], count)


@gluon.jit
def consume(
    outs: gl.tuple, buffers: gl.tuple, rings: gl.tuple, scale: gl.tensor, work: gl.tuple, sizes: gl.tuple,
    HALF: gl.constexpr,
) -> None:  # fmt: skip
    _, _, n, heads, group, shift = sizes
    STEP: gl.constexpr = buffers[2].shape[3]
    matrix, first, begin, edge, end = work
    cols = gl.arange(0, STEP, gl.SliceLayout(0, sums_layout(STEP)))[None, :]
    rows = (first + HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, sums_layout(STEP))))[:, None]
    first_seeing, factor = gl.where(rows < n, rows - shift, NEVER), scale * LOG2_E
    k_sums, v_sums = zero_sums(buffers[0].shape[4]), zero_sums(buffers[0].shape[4])
    mark("waiting for loads", "consumer")
    take(rings[0], gl.to_tensor(0))
    steps, step = group * (end - begin), begin
    for count in range(steps):
        mark("waiting for loads")
        slot = take(rings[1], count)
        mark("multiplying")
        queries, gradient = tile_in(buffers[2], slot), tile_in(buffers[3], slot)
        next_scores = issue_dots(held_tile(buffers[0], HALF), queries)
        next_pulls = issue_dots(held_tile(buffers[1], HALF), gradient)
        scores = hopper.warpgroup_mma_wait(1, deps=[next_scores])
        mark("softmax")
        weights = gl.exp2(scores * factor - by_column(buffers[4], 2 * slot, scores))
        if step < edge:  # bits 1 and 2 of a column are the lane's, so the left side is constants, not registers
            weights = gl.where(cols & ~6 >= first_seeing - step * STEP - (cols & 6), weights, 0.0)
        keep_order(rings[1], count)
        pulls = hopper.warpgroup_mma_wait(0, deps=[next_pulls])
        slopes = (weights * (pulls - by_column(buffers[4], 2 * slot + 1, pulls))).to(queries.dtype)
        mark("multiplying")
        rounded, slopes_in = as_operand(weights, gradient), as_operand(slopes, queries)
        # The first step's share is of whatever lies there, and is dropped.
        next_share = issue_share(buffers, take(rings[2], count - 1), HALF)
        next_v_sums = hopper.warpgroup_mma(rounded, gradient, v_sums, is_async=True)
        next_k_sums = hopper.warpgroup_mma(slopes_in, queries, k_sums, is_async=True)
        share = hopper.warpgroup_mma_wait(2, deps=[next_share])
        if count > 0:
            hand_over(share, buffers, rings, count - 1, HALF)
        buffers[5].index(2 * reserve(rings[2], count) + HALF).store(slopes)
        fill(rings[2], count)
        k_sums, v_sums = hopper.warpgroup_mma_wait(0, deps=[next_k_sums, next_v_sums])
        release(rings[1], count)
        step = begin if step + 1 == end else step + 1

    sequence, head, staging = matrix * group // heads, matrix % (heads // group), buffers[1].index(HALF)
    store(outs[1], staging, v_sums, sequence, head, first + HALF * ROWS)
    last_share = hopper.warpgroup_mma_wait(0, deps=[issue_share(buffers, take(rings[2], steps - 1), HALF)])
    hand_over(last_share, buffers, rings, steps - 1, HALF)
    store(outs[0], staging, k_sums * scale, sequence, head, first + HALF * ROWS)
    tma.store_wait(0)


@gluon.jit
def order_async_writes() -> None:
    """Waits until TMA's writes have landed, and orders them with this warp's own."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; fence.proxy.async.global;", "=r", [], gl.int32, False, 1)


@gluon.jit
def add_shares(
    sums: tma.tensor_descriptor, turns: gl.tensor, buffers: gl.tuple, rings: gl.tuple, work: gl.tuple, sizes: gl.tuple,
    HALF: gl.constexpr,
) -> None:  # fmt: skip
    """One warp does this for each warpgroup. `turns` counts the shares in each sum."""
    _, _, n, _, group, shift = sizes
    STEP: gl.constexpr = buffers[2].shape[3]
    matrix, first, begin, _edge, end = work
    count = gl.to_tensor(0)
    for head in range(matrix * group, (matrix + 1) * group):
        for step in range(begin, end):
            own_turn = (min((step + 1) * STEP - 1 + shift, n - 1) - first) // (2 * ROWS)
            turn = turns + (gl.to_tensor(head).to(gl.int64) * end + step) * 2 + HALF
            mark("waiting for its turn", "adder")
            while gl.atomic_add(turn, 0, sem="acquire") != own_turn:
                pass
            order_async_writes()
            mark("waiting for a share")
            take(rings[3 + HALF], count)
            mark("adding")
            if own_turn == 0:
                tma.async_copy_shared_to_global(sums, [head, 2 * step + HALF, 0, 0], buffers[6].index(HALF))
            else:
                add_by_tma(sums, [head, 2 * step + HALF, 0, 0], buffers[6].index(HALF))
            tma.store_wait(0)
            release(rings[3 + HALF], count)
            order_async_writes()
            gl.atomic_add(turn, 1, sem="release")  # a relaxed one overtakes the share, even after that wait
            count += 1


@gluon.jit(do_not_specialize=["band", "m", "n", "heads", "group", "shift"])
def attention_hopper_fused(
    k: tma.tensor_descriptor, v: tma.tensor_descriptor, q: tma.tensor_descriptor, out_gradient: tma.tensor_descriptor,
    facts: tma.tensor_descriptor, k_gradient: tma.tensor_descriptor, v_gradient: tma.tensor_descriptor,
    q_sums: tma.tensor_descriptor, turns: gl.tensor, scale: gl.tensor, band: gl.tensor, m: gl.tensor, n: gl.tensor,
    heads: gl.tensor, group: gl.tensor, shift: gl.tensor,
    STAGES: gl.constexpr,
) -> None:  # fmt: skip
    maps, outs, sizes = (k, v, q, out_gradient, facts), (k_gradient, v_gradient), (band, m, n, heads, group, shift)
    slopes = gl.allocate_shared_memory(k.dtype, [4, ROWS, q.block_shape[2]], gl.NVMMASharedLayout(128, 16))
    # k, v, q, the output's gradient, the rows' facts, the slopes and the shares.
    buffers = (
        make_buffers(k, 2), make_buffers(v, 2), make_buffers(q, STAGES), make_buffers(q, STAGES),
        make_buffers(facts, 2 * STAGES), slopes, make_buffers(q_sums, 2),
    )  # fmt: skip
    # Of the keys and values, the queries, the slopes, and each warpgroup's shares.
    rings = make_ring(1, 1), make_ring(STAGES, 2), make_ring(2, 2, 2), make_ring(1, 1), make_ring(1, 1)
    work = find_work(sizes, q.block_shape[2])
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (outs, buffers, rings, scale, work, sizes, gl.constexpr(0))),
            (consume, (outs, buffers, rings, scale, work, sizes, gl.constexpr(1))),
            (produce, (maps, buffers, rings, work, sizes)),
            (add_shares, (q_sums, turns, buffers, rings, work, sizes, gl.constexpr(0))),
            (add_shares, (q_sums, turns, buffers, rings, work, sizes, gl.constexpr(1))),
        ],
        [4, 1, 1, 1],
        [CONSUMER_REGISTERS, LOADER_REGISTERS, LOADER_REGISTERS, LOADER_REGISTERS],
    )


@triton.jit(do_not_specialize=["m"])
def attention_query_sums(
    sums: tl.tensor, turns: tl.tensor, q_gradient: tl.tensor, scale: tl.tensor, m: tl.tensor,
    STEP: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Queries that see no key got no share."""
    place, steps = tl.program_id(0), tl.cdiv(m, STEP)
    matrix, first, half = place // 2 // steps, place // 2 % steps * STEP, place % 2
    total = tl.load(sums + place.to(tl.int64) * ROWS * ROWS + tl.arange(0, ROWS * ROWS))
    total = total.reshape(8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(ROWS, ROWS)
    rows = first + half * (STEP - ROWS) + tl.arange(0, ROWS)[:, None]
    cols = half * (2 * ROWS - STEP) + tl.arange(0, ROWS)[None, :]
    total = tl.where(tl.load(turns + place) > 0, total * scale, 0.0)
    tl.store(q_gradient + (matrix.to(tl.int64) * m + rows) * SIZE + cols, total, mask=(rows < m) & (cols < SIZE))


def _stages(problem: Problem) -> tuple[int, ...]:
    return (3, 2) if problem.k > ROWS.value else (2,)


def estimate(problem: Problem, machine: Machine, config: Config) -> float:
    """The first turns at a sum come one after another."""
    return shared.backward_us(problem, machine, step_us=2.3, query_us=7e-6) + 2.4 * cdiv(problem.n, 2 * ROWS.value)


def space(problem: Problem, machine: Machine) -> Space:
    leads = (0, 2, 4) if problem.option("causal") and 2 * problem.m > problem.n else (2, 4, 1, 0)
    return Space.of({"stages_m": stages, "lead": lead} for stages in _stages(problem) for lead in leads)


@kernel("attention_backward", space, priority=20, estimate=estimate, **hopper_parts.TRAITS)
def gluon_attention_fused_backward(problem: Problem, args: AttentionArgs, config: Config) -> list[Launch]:
    """The blocks of one head start `lead` steps apart, if there are heads enough."""
    require(config, stages_m=_stages(problem), lead=range(65))
    repacker, rows, head = Repacker(args.machine), ROWS.value, max(ROWS.value, shared.padded_head(problem))
    step = 2 * rows * rows // head  # so that it makes two shares
    steps, group = cdiv(problem.m, step), problem.option("group")
    q, k, v, gradient = (shared.aligned(repacker, each) for each in (args.q, args.k, args.v, args.out_gradient))
    sums = args.log_sums.new_empty(problem.batch, 2 * steps, *SHARE_BOX[2:])
    turns = sums.new_empty(sums.shape[:2], dtype=torch.int32)
    facts, find_facts = row_facts(problem, args.out, gradient, args.log_sums, args.machine, turns)
    sides = (k, rows), (v, rows), (q, step), (gradient, step), (args.k_gradient, rows), (args.v_gradient, rows)
    maps = [hopper_parts.tensor_map(shared.aligned(repacker, tensor), side, head) for tensor, side in sides]
    maps.insert(4, TensorMap(facts, (1, 1, 1, step)))
    matrices = problem.batch // group
    blocks = matrices * cdiv(problem.n, 2 * rows)
    band = min(matrices, max(1, round(config.lead * args.machine.sms / (steps * group))))
    products = Launch(
        attention_hopper_fused,
        grid(blocks),
        (*maps, TensorMap(sums, SHARE_BOX), turns, args.scale, band, *shared.sizes_of(problem, args)),
        {"STAGES": config.stages_m, **hopper_parts.OPTIONS},
        tiling=replace(shared.tiling(problem, step, 2 * rows), tiles=blocks),
    )
    values = sums, turns, args.q_gradient, args.scale, problem.m
    total = Launch(attention_query_sums, grid(turns.numel()), values, {"STEP": step, "SIZE": problem.k})
    return [*repacker.launches(), find_facts, products, total]
