"""Attention's backward pass on Hopper: the two launches of backward.py, as one text.

A tile *owns* 128 rows of two operands, and two others *pass* through a ring. For q's gradient it owns q and the
output's gradient, and k and v pass, `step_n` rows at a time. `BY_KEYS`, they swap, and a step is `step_m`.
"""

from dataclasses import replace

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from workbench.backends.triton.private import mark
from workbench.core import Config, Launch, Machine, Problem, Space, TensorMap, cdiv, kernel
from workbench.ops.attention import AttentionArgs

from ..common.operands import require
from ..common.repack import Repacker
from . import hopper_parts, shared
from .backward import row_facts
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
from .shared import LOG2_E, keys_seen, queries_seeing, query_tile


@gluon.jit
def find_work(lap: gl.tensor, sizes: gl.tuple, STEP: gl.constexpr, BY_KEYS: gl.constexpr) -> gl.tuple:
    """The sequence, the own head and first row, and the steps: the first, where masks end or begin, and their end."""
    _, m, n, heads, group, shift = sizes
    if BY_KEYS:
        tiles = (n + 2 * ROWS - 1) // (2 * ROWS)
        matrix, first, heads = unit_of(lap) // tiles, unit_of(lap) % tiles * 2 * ROWS, heads // group
        begin, edge, end = queries_seeing(first, m, shift, 2 * ROWS, STEP)
    else:
        matrix, first = query_tile(unit_of(lap), m, 2 * ROWS)
        whole, seen = keys_seen(first, n, shift, 2 * ROWS, STEP)
        begin, edge, end = gl.to_tensor(0), whole // STEP, max((seen + STEP - 1) // STEP, 1)
    return matrix // heads, matrix % heads, first, begin, edge, end


@gluon.jit
def produce(maps: gl.tuple, buffers: gl.tuple, rings: gl.tuple, sizes: gl.tuple, BY_KEYS: gl.constexpr) -> None:
    units, _, _, _, group, _ = sizes
    STEP: gl.constexpr = maps[2].block_shape[2]
    BYTES: gl.constexpr = 2 * maps[2].block_type.nbytes + BY_KEYS * 2 * maps[4].block_type.nbytes
    count = gl.to_tensor(0)
    for lap in range(count_laps(units)):
        sequence, own_head, first, begin, _edge, end = find_work(lap, sizes, STEP, BY_KEYS)
        for member in range(group if BY_KEYS else 1):
            head = own_head * group + member if BY_KEYS else own_head // group
            for step in range(begin, end):
                acquired = acquire(rings[1], count, BYTES)
                for side in gl.static_range(2):
                    load(maps[2 + side], buffers[2 + side], acquired, sequence, head, step * STEP)
                    if BY_KEYS:
                        target = buffers[4].index(2 * acquired[0] + side)
                        tma.async_copy_global_to_shared(
                            maps[4], [sequence, head, side, step * STEP], acquired[1], target
                        )
                count += 1
                if member + step == begin:  # not sooner: the last tile still holds these
                    for half in gl.static_range(2):
                        held = acquire(rings[0], 2 * lap + half, 2 * maps[0].block_type.nbytes)
                        for side in gl.static_range(2):
                            load(maps[side], buffers[side], held, sequence, own_head, first + half * ROWS)


@gluon.jit
def by_column(facts: gl.shared_memory_descriptor, place: gl.tensor, like: gl.tensor) -> gl.tensor:
    STEP: gl.constexpr = facts.shape[4]
    flat = facts.index(place)._reinterpret(gl.float32, [STEP], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return flat.load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def consume(
    outs: gl.tuple, facts: gl.tensor, padded: gl.tensor, buffers: gl.tuple, rings: gl.tuple, scale: gl.tensor,
    sizes: gl.tuple,
    HALF: gl.constexpr, BY_KEYS: gl.constexpr,
) -> None:  # fmt: skip
    units, _, n, heads, group, shift = sizes
    STEP: gl.constexpr = buffers[2].shape[3]
    cols = gl.arange(0, STEP, gl.SliceLayout(0, sums_layout(STEP)))[None, :]
    factor, count = scale * LOG2_E, gl.to_tensor(0)
    for lap in range(count_laps(units)):
        sequence, head, first, begin, edge, end = find_work(lap, sizes, STEP, BY_KEYS)
        rows = (first + HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, sums_layout(STEP))))[:, None]
        if not BY_KEYS:
            own_facts = facts + (sequence * heads + head).to(gl.int64) * 2 * padded + rows
            logs, means = gl.load(own_facts), gl.load(own_facts + padded)
        held = take(rings[0], 2 * lap + HALF)
        sums, v_sums = zero_sums(buffers[0].shape[4]), zero_sums(buffers[0].shape[4])
        for _member in range(group if BY_KEYS else 1):
            for step in range(begin, end):
                mark("waiting for loads", "consumer")
                slot = take(rings[1], count)
                mark("multiplying")
                scored, pulling = tile_in(buffers[2], slot), tile_in(buffers[3], slot)
                next_scores = issue_dots(tile_in(buffers[0], held), scored)
                next_pulls = issue_dots(tile_in(buffers[1], held), pulling)
                scores = hopper.warpgroup_mma_wait(1, deps=[next_scores])
                mark("softmax")
                weights = gl.exp2(scores * factor - (by_column(buffers[4], 2 * slot, scores) if BY_KEYS else logs))
                if BY_KEYS:
                    if step < edge:
                        weights = gl.where(cols >= rows - shift - step * STEP, weights, 0.0)
                elif step >= edge:
                    weights = gl.where(cols <= gl.minimum(rows + shift, n - 1) - step * STEP, weights, 0.0)
                keep_order(rings[1], count)
                pulls = hopper.warpgroup_mma_wait(0, deps=[next_pulls])
                slopes = weights * (pulls - (by_column(buffers[4], 2 * slot + 1, pulls) if BY_KEYS else means))
                rounded = as_operand(slopes, scored)
                mark("multiplying")
                if BY_KEYS:
                    next_v_sums = hopper.warpgroup_mma(as_operand(weights, pulling), pulling, v_sums, is_async=True)
                    next_sums = hopper.warpgroup_mma(rounded, scored, sums, is_async=True)
                    sums, v_sums = hopper.warpgroup_mma_wait(0, deps=[next_sums, next_v_sums])
                else:
                    sums = hopper.warpgroup_mma(rounded, scored, sums)
                release(rings[1], count)
                count += 1
        release(rings[0], 2 * lap + HALF)
        store(outs[0], buffers[5].index(HALF), sums * scale, sequence, head, first + HALF * ROWS)
        if BY_KEYS:
            store(outs[1], buffers[5].index(HALF), v_sums, sequence, head, first + HALF * ROWS)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["padded", "units", "m", "n", "heads", "group", "shift"])
def attention_hopper_backward(
    own: tma.tensor_descriptor, second_own: tma.tensor_descriptor, passing: tma.tensor_descriptor,
    second_passing: tma.tensor_descriptor, passing_facts: tma.tensor_descriptor, out: tma.tensor_descriptor,
    second_out: tma.tensor_descriptor, facts: gl.tensor, padded: gl.tensor, scale: gl.tensor, units: gl.tensor,
    m: gl.tensor, n: gl.tensor, heads: gl.tensor, group: gl.tensor, shift: gl.tensor,
    STAGES: gl.constexpr, BY_KEYS: gl.constexpr,
) -> None:  # fmt: skip
    maps, outs = (own, second_own, passing, second_passing, passing_facts), (out, second_out)
    buffers = (
        make_buffers(own, 2), make_buffers(own, 2), make_buffers(passing, STAGES), make_buffers(passing, STAGES),
        make_buffers(passing_facts, 2 * STAGES), make_buffers(out, 2),
    )  # fmt: skip
    rings, sizes = (make_ring(2, 1), make_ring(STAGES, 2)), (units, m, n, heads, group, shift)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (outs, facts, padded, buffers, rings, scale, sizes, gl.constexpr(0), BY_KEYS)),
            (consume, (outs, facts, padded, buffers, rings, scale, sizes, gl.constexpr(1), BY_KEYS)),
            (produce, (maps, buffers, rings, sizes, BY_KEYS)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, LOADER_REGISTERS],
    )


def estimate(problem: Problem, machine: Machine, config: Config) -> float:
    return shared.backward_us(problem, machine, step_us=3.1, query_us=2.5e-6)


def space(problem: Problem, machine: Machine) -> Space:
    """The two launches are independent, so their steps are tried in pairs."""
    knobs = "step_n", "stages_n", "step_m", "stages_m"
    wide, narrow = (
        [(128, 2, 64, 3), (64, 3, 64, 3), (128, 2, 64, 2), (64, 4, 32, 4)],
        [(128, 3, 128, 3), (128, 3, 64, 4), (64, 4, 64, 4)],
    )
    return Space.of(dict(zip(knobs, values, strict=True)) for values in (wide if problem.k > 64 else narrow))


@kernel("attention_backward", space, priority=20, estimate=estimate, **hopper_parts.TRAITS)
def gluon_attention_backward(problem: Problem, args: AttentionArgs, config: Config) -> list[Launch]:
    require(config, step_m=(32, 64, 128), step_n=(32, 64, 128), stages_m=range(2, 9), stages_n=range(2, 9))
    repacker, rows, head = Repacker(args.machine), ROWS.value, shared.padded_head(problem)
    q, k, v, gradient = (shared.aligned(repacker, each) for each in (args.q, args.k, args.v, args.out_gradient))
    facts, find_facts = row_facts(problem, args.out, gradient, args.log_sums, args.machine)

    def launch(by_keys: bool, step: int, stages: int) -> Launch:
        own, passing = ((q, gradient), (k, v))[:: -1 if by_keys else 1]
        outs = (args.k_gradient, args.v_gradient) if by_keys else (args.q_gradient,) * 2
        sides = (own, rows), (passing, step), ([shared.aligned(repacker, each) for each in outs], rows)
        maps = [hopper_parts.tensor_map(tensor, side, head) for pair, side in sides for tensor in pair]
        maps.insert(4, TensorMap(facts, (1, 1, 1, step)))
        units = own[0].shape[:2].numel() * cdiv(own[0].shape[2], 2 * rows)
        return Launch(
            attention_hopper_backward,
            hopper_parts.persistent_grid(units, args.machine),
            (*maps, facts, facts.shape[-1], args.scale, units, *shared.sizes_of(problem, args)),
            {"STAGES": stages, "BY_KEYS": by_keys, **hopper_parts.OPTIONS},
            tiling=replace(shared.tiling(problem, step, 2 * rows), tiles=units) if by_keys else None,
        )

    both = launch(False, config.step_n, config.stages_n), launch(True, config.step_m, config.stages_m)
    return [*repacker.launches(), find_facts, *both]
