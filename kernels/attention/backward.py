"""Attention's backward pass in Triton, for sm_80 onward.

Two launches each work the weights out again. In the first a block owns `block_m` queries and walks the keys `step_n` at
a time. In the second it owns `block_n` keys and walks the queries of all their heads, `step_m` at a time. That makes
seven products where atomic adds would need five, but every sum has one owner, so the bits repeat.

A *pull* is the output's gradient times a value; a *slope* is the gradient of a score: its weight times how far its pull
lies above the query's mean one.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from workbench.core import Config, Launch, Machine, Problem, Space, cdiv, kernel
from workbench.ops.attention import AttentionArgs, window_of

from ..common.operands import grid, matrices, require
from ..common.repack import Repacker
from ..common.triton_parts import all_registers, follow_previous_grid
from . import shared
from .shared import LOG2_E, keys_in_window, keys_seen, load_rows, queries_seeing, query_tile, store_rows

SIDES = (16, 32, 64, 128)
SIZES = ["m", "n", "heads", "group", "shift", "window"]


@triton.jit(do_not_specialize=["m", "heads", "count"])
def attention_row_facts(
    out: tl.tuple, out_gradient: tl.tuple, log_sums: tl.tensor, facts: tl.tensor, padded: tl.tensor, m: tl.tensor,
    heads: tl.tensor, counters: tl.tensor, count: tl.tensor,
    ROWS: tl.constexpr, SIZE: tl.constexpr, HEAD: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    matrix, first = query_tile(tl.program_id(0), padded, ROWS)
    rows = first + tl.arange(0, ROWS)
    follow_previous_grid(OVERLAP)
    gradient = load_rows(out_gradient, matrix // heads, matrix % heads, first, m, ROWS, SIZE, HEAD)
    outputs = load_rows(out, matrix // heads, matrix % heads, first, m, ROWS, SIZE, HEAD)
    logs = tl.load(log_sums + matrix.to(tl.int64) * m + rows, mask=rows < m, other=0.0)
    target = facts + matrix.to(tl.int64) * 2 * padded + rows
    tl.store(target, logs * LOG2_E)
    tl.store(target + padded, tl.sum(gradient.to(tl.float32) * outputs.to(tl.float32), 1))
    if counters is not None:
        tl.store(counters + tl.program_id(0), 0, mask=tl.program_id(0) < count)


def row_facts(
    problem: Problem,
    out: torch.Tensor,
    gradient: torch.Tensor,
    log_sums: torch.Tensor,
    machine: Machine,
    counters: torch.Tensor | None = None,
) -> tuple[torch.Tensor, Launch]:
    """For each query, its log sum in base 2 and its mean pull. They are padded, so that reading them needs no mask.

    The launch also clears `counters`, at most one for every 32 padded queries.
    """
    padded, rows, overlap = cdiv(problem.m, max(SIDES)) * max(SIDES), 32, machine.arch >= 90
    facts = log_sums.new_empty(*out.shape[:2], 2, padded)
    cleared = (None, None) if counters is None else (counters, counters.numel())
    values = matrices(out), matrices(gradient), log_sums, facts, padded, problem.m, out.shape[1], *cleared
    constants = {"ROWS": rows, "SIZE": problem.k, "HEAD": shared.padded_head(problem), "OVERLAP": overlap}
    return facts, Launch(attention_row_facts, grid(problem.batch * padded // rows), values, constants, overlap=overlap)


@triton.jit
def add_keys(
    sums: tl.tensor, own: tl.tuple, k: tl.tuple, v: tl.tuple, sequence: tl.tensor, head: tl.tensor, begin: tl.tensor,
    end: tl.tensor, n: tl.tensor, last_seen: tl.tensor, factor: tl.tensor,
    STEP: tl.constexpr, SIZE: tl.constexpr, first_seen: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    queries, gradient, logs, means = own
    for key in range(begin, end, STEP):
        keys = load_rows(k, sequence, head, key, n, STEP, SIZE, sums.shape[1])
        values = load_rows(v, sequence, head, key, n, STEP, SIZE, sums.shape[1])
        scores, pulls = tl.dot(queries, keys.T), tl.dot(gradient, values.T)
        slopes = tl.exp2(scores * factor - logs[:, None]) * (pulls - means[:, None])
        if last_seen is not None:
            slopes = tl.where(key + tl.arange(0, STEP)[None, :] <= last_seen, slopes, 0.0)
        if first_seen is not None:
            slopes = tl.where(key + tl.arange(0, STEP)[None, :] >= first_seen, slopes, 0.0)
        sums = tl.dot(slopes.to(keys.dtype), keys, sums)
    return sums


@triton.jit(do_not_specialize=SIZES)
def attention_query_gradient(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out_gradient: tl.tuple, all_facts: tl.tensor, padded: tl.tensor,
    q_gradient: tl.tensor, scale: tl.tensor, m: tl.tensor, n: tl.tensor, heads: tl.tensor,
    group: tl.tensor, shift: tl.tensor, window: tl.tensor,
    BLOCK: tl.constexpr, STEP: tl.constexpr, SIZE: tl.constexpr, HEAD: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    matrix, first = query_tile(tl.program_id(0), m, BLOCK)
    sequence, head, rows = matrix // heads, matrix % heads, first + tl.arange(0, BLOCK)
    whole, end = keys_seen(first, n, shift, BLOCK, STEP)
    last_seen, factor = tl.minimum(rows + shift, n - 1)[:, None], scale * LOG2_E
    follow_previous_grid(OVERLAP)
    gradient = load_rows(out_gradient, sequence, head, first, m, BLOCK, SIZE, HEAD)
    facts = all_facts + matrix.to(tl.int64) * 2 * padded + rows
    logs, means = tl.load(facts), tl.load(facts + padded)

    own = load_rows(q, sequence, head, first, m, BLOCK, SIZE, HEAD), gradient, logs, means
    sums = tl.zeros((BLOCK, HEAD), tl.float32)
    inside = 0
    if window is not None:
        earliest, inside = keys_in_window(first, shift, window, BLOCK, STEP)
        inside, first_seen = min(inside, end), (rows + shift - window + 1)[:, None]
        sums = add_keys(
            sums, own, k, v, sequence, head // group, earliest, inside, n, last_seen, factor, STEP, SIZE, first_seen
        )  # fmt: skip
        whole = max(whole, inside)
    sums = add_keys(sums, own, k, v, sequence, head // group, inside, whole, n, None, factor, STEP, SIZE)
    sums = add_keys(sums, own, k, v, sequence, head // group, whole, end, n, last_seen, factor, STEP, SIZE)
    store_rows(q_gradient, sums * scale, matrix, first, m, SIZE)


@triton.jit
def add_queries(
    sums: tl.tuple, own: tl.tuple, passing: tl.tuple, begin: tl.tensor, end: tl.tensor, first_seeing: tl.tensor,
    factor: tl.tensor,
    STEP: tl.constexpr, SIZE: tl.constexpr, window: tl.tensor = None,
) -> tl.tuple:  # fmt: skip
    """Scores are transposed here, so that the keys are the rows of every product."""
    k_sums, v_sums = sums
    keys, values = own
    q, out_gradient, facts, padded, sequence, head, m = passing
    for step in range(begin, end):
        rows = step * STEP + tl.arange(0, STEP)
        queries = load_rows(q, sequence, head, step * STEP, m, STEP, SIZE, keys.shape[1])
        gradient = load_rows(out_gradient, sequence, head, step * STEP, m, STEP, SIZE, keys.shape[1])
        logs, means = tl.load(facts + rows), tl.load(facts + padded + rows)
        scores, pulls = tl.dot(keys, queries.T), tl.dot(values, gradient.T)
        weights = tl.exp2(scores * factor - logs[None, :])
        if first_seeing is not None:
            weights = tl.where(rows[None, :] >= first_seeing, weights, 0.0)
        if window is not None:
            weights = tl.where(rows[None, :] < first_seeing + window, weights, 0.0)
        slopes = weights * (pulls - means[None, :])
        v_sums = tl.dot(weights.to(keys.dtype), gradient, v_sums)
        k_sums = tl.dot(slopes.to(keys.dtype), queries, k_sums)
    return k_sums, v_sums


@triton.jit(do_not_specialize=SIZES)
def attention_key_gradients(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out_gradient: tl.tuple, all_facts: tl.tensor, padded: tl.tensor,
    k_gradient: tl.tensor, v_gradient: tl.tensor, scale: tl.tensor, m: tl.tensor, n: tl.tensor, heads: tl.tensor,
    group: tl.tensor, shift: tl.tensor, window: tl.tensor,
    BLOCK: tl.constexpr, STEP: tl.constexpr, SIZE: tl.constexpr, HEAD: tl.constexpr, CAUSAL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(n, BLOCK)
    matrix, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK
    sequence, first_head = matrix * group // heads, matrix * group % heads
    begin, whole, steps = queries_seeing(first, m, shift, BLOCK, STEP)
    first_seeing, factor = (first - shift + tl.arange(0, BLOCK))[:, None], scale * LOG2_E
    if window is not None:  # the last steps of queries have left some of the keys behind
        end = min(steps, tl.cdiv(max(first + BLOCK - 1 - shift + window, 0), STEP))
        whole = min(whole, end)
        steps = max(whole, min(max(first - shift + window, 0) // STEP, end))
    follow_previous_grid(OVERLAP)
    keys = load_rows(k, sequence, first_head // group, first, n, BLOCK, SIZE, HEAD)
    own = keys, load_rows(v, sequence, first_head // group, first, n, BLOCK, SIZE, HEAD)

    sums = tl.zeros((BLOCK, HEAD), tl.float32), tl.zeros((BLOCK, HEAD), tl.float32)
    for member in range(group):
        head, facts = first_head + member, all_facts + (matrix * group + member).to(tl.int64) * 2 * padded
        passing = q, out_gradient, facts, padded, sequence, head, m
        if CAUSAL:
            sums = add_queries(sums, own, passing, begin, whole, first_seeing, factor, STEP, SIZE, window)
        sums = add_queries(sums, own, passing, whole if CAUSAL else 0, steps, None, factor, STEP, SIZE)
        if window is not None:
            sums = add_queries(sums, own, passing, steps, end, first_seeing, factor, STEP, SIZE, window)
    store_rows(k_gradient, sums[0] * scale, matrix, first, n, SIZE)
    store_rows(v_gradient, sums[1], matrix, first, n, SIZE)


def _most_sums(machine: Machine) -> int:
    """Of one thread. Without wgmma, the tile's own operands take registers too."""
    return 128 if machine.arch == 90 else 64


def _warps(machine: Machine, block: int, width: int) -> int:
    """One for every 16 rows, or more if each row has so many sums."""
    return min(8, max(block // 16, block * width // (32 * _most_sums(machine)), width // 32 * (width > 256)))


def space(problem: Problem, machine: Machine) -> Space:
    """The two launches are independent, so each one's tiles are tried beside the other's likeliest."""
    by_queries = [(128, 64, 3), (128, 128, 2), (64, 64, 2), (64, 64, 3), (128, 64, 4), (128, 32, 3), (64, 32, 2)]
    by_keys = [(128, 64, 3), (64, 64, 2), (128, 64, 2), (128, 32, 3), (64, 32, 3), (64, 32, 2), (64, 16, 2)]
    if (head := shared.padded_head(problem)) > 128:
        by_queries, by_keys = [(64, 32, 2), (32, 16, 2), (64, 16, 2)], [(64, 16, 2), (32, 16, 2), (64, 32, 2)]

    longest_step = 64 if machine.arch == 90 and not window_of(problem) else 32  # beside the most sums

    def overflows(tile: tuple[int, int, int]) -> bool:
        block, step, stages = tile
        return 4 * head * (block + stages * step) + 4096 > machine.shared_bytes_per_block()

    def unsuited(tile: tuple[int, int, int], sums: int) -> tuple[bool, bool]:
        block, step, _ = tile
        held = block * sums * head // (32 * _warps(machine, block, sums * head))
        is_crowded = held > _most_sums(machine) or held + step > _most_sums(machine) + longest_step
        return overflows(tile), is_crowded

    by_queries.sort(key=lambda tile: unsuited(tile, 1))
    by_keys.sort(key=lambda tile: unsuited(tile, 2))
    pairs = [pair for a, b in zip(by_queries, by_keys, strict=True) for pair in ((a, by_keys[0]), (by_queries[0], b))]
    pairs = [pair for pair in pairs if not any(map(overflows, pair))] or pairs[:1]
    knobs = "block_m", "step_n", "stages_n", "block_n", "step_m", "stages_m"
    return Space.of(dict(zip(knobs, a + b, strict=True)) for a, b in pairs)


@kernel("attention_backward", space, priority=10, **shared.TRAITS)
def triton_attention_backward(problem: Problem, args: AttentionArgs, config: Config) -> list[Launch]:
    require(config, block_m=SIDES[1:], block_n=SIDES[1:], step_m=SIDES, step_n=SIDES)
    require(config, stages_m=range(1, 9), stages_n=range(1, 9))
    repacker, head, overlap = Repacker(args.machine), shared.padded_head(problem), args.machine.arch >= 90
    operands = q, k, _, gradient = [shared.aligned(repacker, t) for t in (args.q, args.k, args.v, args.out_gradient)]
    facts, find_facts = row_facts(problem, args.out, gradient, args.log_sums, args.machine)

    def launch(by_keys: bool, block: int, step: int, stages: int) -> Launch:
        queries, keys = (step, block) if by_keys else (block, step)
        sides = zip(operands, (queries, keys, keys, queries), strict=True)
        sources = [shared.source(tensor, rows, head, args.machine) for tensor, rows in sides]
        own, outs = (k, (args.k_gradient, args.v_gradient)) if by_keys else (q, (args.q_gradient,))
        warps = _warps(args.machine, block, head * (1 + by_keys))
        blocks = own.shape[:2].numel() * cdiv(own.shape[2], block)
        constants = {"BLOCK": block, "STEP": step, "SIZE": problem.k, "HEAD": head, "OVERLAP": overlap}
        constants |= {"num_warps": warps, "num_stages": stages, **all_registers(args.machine, warps)}
        return Launch(
            attention_key_gradients if by_keys else attention_query_gradient,
            grid(blocks),
            (*sources, facts, facts.shape[-1], *outs, args.scale, *shared.sizes_of(problem, args), window_of(problem)),
            constants | {"CAUSAL": problem.option("causal")} if by_keys else constants,
            overlap=overlap,
            tiling=replace(shared.tiling(problem, queries, keys), tiles=blocks) if by_keys else None,
        )

    by_queries = launch(False, config.block_m, config.step_n, config.stages_n)
    return [*repacker.launches(), find_facts, by_queries, launch(True, config.block_n, config.step_m, config.stages_m)]
