"""How long this shell takes, from the card's own rates and counts of instructions. Only its stalls are an H100's."""

import itertools
import math
from contextlib import suppress
from functools import lru_cache

from workbench.core import Config, Machine, OutOfResources, Problem, Space, cdiv
from workbench.formats import parse
from workbench.ops.grouped_linear import groups_met

from ..common.cost_model import H100_GBS, bandwidth_share, soft_max
from ..weight_only.operands import decoding_steps
from . import block
from .block import HEIGHTS, Knobs, blocks_per_sm, can_split, depths, is_decoded, promoted, stage_bytes, weight_bytes

MMA_FLOPS = 2560  # of an SM in a clock: the most that mma.sync reaches, on chips whose own instructions reach more
SHARED_BYTES_A_CLOCK, L2_BYTES_A_CLOCK = 128, 32
BARRIER_CLOCKS = 150  # that a block loses in each stage, unless another fills them
DRAM_US, LAUNCH_US = 0.8, 2.5
SHAPES = ((64, 1), (128, 2), (128, 1), (256, 2))  # block_n and warpgroups; the first two can be gated
KEPT = 32  # configurations


def _stage_clocks(problem: Problem, machine: Machine, gated: bool, knobs: Knobs, cols: float) -> float:
    """Of a whole SM, for a tile that has so many columns."""
    chip, x, warps = machine.architecture, parse(problem.x), 4 * knobs.warpgroups
    strips, steps, is_promoted = knobs.strips(gated), knobs.block_k * x.bits / 256, promoted(problem, knobs)
    products = strips * steps * cols / 8  # of one warp
    gain = chip.int8_gain / 2 if x.is_integer else 1
    tensor = warps * products * 4096 / (min(chip.tensor_flops, MMA_FLOPS) * gain)
    decoding = 2 + knobs.block_k / 4 * decoding_steps(problem, 1, not is_promoted) if is_decoded(problem) else steps
    loaded = stage_bytes(problem, gated, knobs)
    instructions = (
        30 + 2 * products + steps * cols / 16 + strips * (decoding + is_promoted * cols) + loaded / 128 / warps
    )
    read = warps * cols * steps * 32 + weight_bytes(problem, gated, knobs) * (1 + is_decoded(problem))
    return soft_max(
        4, tensor, warps * instructions / 4, (read + loaded) / SHARED_BYTES_A_CLOCK, loaded / L2_BYTES_A_CLOCK
    )


def microseconds(problem: Problem, machine: Machine, gated: bool, knobs: Knobs) -> float:
    (m, n, k), matrices, mhz = problem.mnk, problem.batch, machine.clock_mhz or 1700
    cols, across = float(knobs.block_m), cdiv(m, knobs.block_m)
    if problem.op == "grouped_linear":  # a group seldom has more rows than this, and its tiles are as wide as they need
        rows = m / (matrices := groups_met(problem, m))
        across = math.ceil(min(m, rows + 1.5 * math.sqrt(rows)) / knobs.block_m)
        cols = min(cols, max(16, rows / across + 8))
    blocks, steps = matrices * across * cdiv(n, knobs.block_n) * knobs.split_k, cdiv(k, knobs.block_k * knobs.split_k)
    each = cdiv(blocks, machine.sms)
    together = min(each, blocks_per_sm(problem, machine, gated, knobs))
    alone = 1 + (0.3 + 0.2 / knobs.warpgroups) / together  # a block's warps mostly stall together
    stage = _stage_clocks(problem, machine, gated, knobs, cols) * alone + BARRIER_CLOCKS / together
    busy = each * (steps * stage + knobs.block_n * cols / 8) / mhz
    rounds = cdiv(each, together)
    waiting = rounds * steps * DRAM_US / (knobs.stages - 1) / min(across, 3)
    bytes_a_us = 0.9e3 * H100_GBS * bandwidth_share(machine)
    memory = matrices * n * k * (1 + gated) * parse(problem.weight).bits / 8 / bytes_a_us
    summing = (knobs.split_k > 1) * (LAUNCH_US + 4 * knobs.split_k * matrices * m * n / bytes_a_us)
    return LAUNCH_US + soft_max(4, busy, waiting, memory) + rounds * DRAM_US / together + summing


def estimate(problem: Problem, machine: Machine, config: Config) -> float:
    return microseconds(problem, machine, problem.gated, Knobs(**config))


@lru_cache(maxsize=256)
def space(problem: Problem, machine: Machine, gated: bool) -> Space:
    """Each tile comes with its best count of stages, and its two best splits."""
    is_grouped, times = problem.op == "grouped_linear", dict[Knobs, float]()
    enough = next((height for height in HEIGHTS if height >= problem.m), HEIGHTS[-1])
    heights = [height for height in (8, 16, 32, 64, 80, 96, 128) if height < enough and (is_grouped or height >= 32)]
    for block_m, (block_n, warpgroups), block_k in itertools.product(
        (*heights, enough), SHAPES[: 2 if gated else 4], depths(problem)
    ):
        if block.registers(problem, gated, Knobs(block_m, block_n, block_k, 2, warpgroups)) > block.MOST_REGISTERS:
            continue
        best = []
        for split_k in (1, 2, 3, 4, 6, 8, 16) if can_split(problem) else (1,):
            if split_k > 1 and (problem.k < 2 * block_k * split_k or problem.m > 1024):
                break
            found = []
            for stages in (2, 3, 4, 6):
                with suppress(OutOfResources):
                    knobs = Knobs(block_m, block_n, block_k, stages, warpgroups, split_k)
                    found.append((microseconds(problem, machine, gated, knobs), knobs))
            best += sorted(found)[:1]
        times |= {knobs: time for time, knobs in sorted(best)[:2]}
    names = Knobs._fields[: -1 if is_grouped else None]
    return Space.of(dict(zip(names, each, strict=False)) for each in sorted(times, key=times.__getitem__)[:KEPT])
