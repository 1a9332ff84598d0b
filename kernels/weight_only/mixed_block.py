"""The mixed kernel's knobs, and how a block of it divides an SM's shared memory and registers."""

import math
from functools import lru_cache
from typing import NamedTuple

from workbench.core import Config, OutOfResources, Problem, Refusal, cdiv
from workbench.formats import parse

from ..common.operands import require
from ..common.sm90.block import AFTER_HANDOVER, RESERVED_BYTES, SM_SHARED_BYTES, SPARE_REGISTERS, Block
from .operands import is_grouped

MAX_CLUSTER = 8


class Knobs(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    stages: int
    warpgroups: int
    cluster_n: int
    cluster_k: int
    prefetch: int

    @classmethod
    def of(cls, config: Config) -> "Knobs":
        return cls(*(config[knob] for knob in cls._fields))


def depths(problem: Problem) -> list[int]:
    """TMA moves lines of 16 to 128 bytes, in steps of 16; and those of x have 128."""
    bits = parse(problem.weight).bits
    return [depth for depth in (64, 128, 256)[problem.w4a8 :] if depth * bits % 128 == 0 and depth * bits <= 1024]


def height_step(problem: Problem, block_m: int) -> int:
    return 16 if parse(problem.x).is_integer and block_m > 32 else 8


def checked(problem: Problem, config: Config) -> Knobs:
    require(config, warpgroups=(1, 2, 3, 4), cluster_n=(1, 2), cluster_k=range(1, MAX_CLUSTER + 1))
    require(config, block_n=[64 * config.warpgroups * strips for strips in ((1,) if problem.gated else (1, 2))])
    require(config, block_m=range(8 * config.cluster_n, 257, 8 * config.cluster_n))
    require(config, block_k=depths(problem), stages=range(2, 33), prefetch=range(65))
    if config.block_m % height_step(problem, config.block_m):
        raise Refusal(f"block_m is {config.block_m}; for int8, more than 32 must be a multiple of 16")
    if config.block_n > 256 or config.cluster_n * config.cluster_k > MAX_CLUSTER:
        raise Refusal(f"block_n can be 256 at most, and a cluster can have {MAX_CLUSTER} blocks")
    return Knobs.of(config)


def strips(problem: Problem, knobs: Knobs) -> int:
    """Of 64 rows of the weight, for each warpgroup."""
    return knobs.block_n * (1 + problem.gated) // (64 * knobs.warpgroups)


def stage_bytes(problem: Problem, knobs: Knobs) -> int:
    weight_bits = knobs.block_n * (1 + problem.gated) * parse(problem.weight).bits
    return knobs.block_k * (knobs.block_m * parse(problem.x).bits + weight_bits) // 8


def batch(problem: Problem, knobs: Knobs) -> int:
    """The terms that are decoded at once. Large tiles have few registers to spare, and hide the waits anyway."""
    if problem.w4a8:
        return math.gcd(parse(problem.weight).block_cols, 64)
    return 32 if knobs.block_k == 64 or (knobs.block_m > 64 and knobs.block_n > 64) else 64


def promoted(problem: Problem, knobs: Knobs) -> bool:
    """Whether to scale each group's sums, not its weights: where a thread has far fewer of those."""
    span = math.gcd(parse(problem.weight).block_cols, knobs.block_k, 128)
    return problem.w4a8 or (is_grouped(problem) and span >= max(batch(problem, knobs), 4 * knobs.block_m))


def at_launch(warps: int) -> int:
    """Each of an SM's four quarters holds 512 registers a lane."""
    return min(248, 512 // cdiv(warps, 4) // 8 * 8)


def consumer_registers(problem: Problem, knobs: Knobs, strips: int) -> int:
    sums, weights = (
        knobs.block_m // 2 * (1 + promoted(problem, knobs)),
        batch(problem, knobs) * parse(problem.x).bits // 32,
    )
    return SPARE_REGISTERS + strips * (sums + weights + 14) - 6


@lru_cache(maxsize=16384)
def plan_block(problem: Problem, knobs: Knobs) -> Block:
    """As many blocks share an SM as can. What the stages leave of shared memory buffers the output."""
    warps, count = 4 * knobs.warpgroups, strips(problem, knobs)
    wanted = consumer_registers(problem, knobs, count)
    row_bytes = knobs.block_m * parse(problem.out).bits // 8
    staged = knobs.stages * stage_bytes(problem, knobs)
    if (inbox := cdiv(warps, knobs.cluster_k) * (knobs.cluster_k - 1) * count * 64 * knobs.block_m) > staged:
        raise OutOfResources(f"the cluster's partial sums need {inbox:,} bytes, more than its stages hold")
    fixed = staged + 16 * knobs.stages + 8
    for per_sm in (4, 3, 2, 1):
        handover, registers = (0, 0), at_launch(per_sm * (warps + 1))
        if per_sm == 1 and wanted + SPARE_REGISTERS > registers and (knobs.warpgroups, 1) in AFTER_HANDOVER:
            handover = AFTER_HANDOVER[knobs.warpgroups, 1]
        # ptxas wants each single wgmma to fit in the registers at launch, whatever is handed over later.
        if wanted > max(registers, handover[1]) or knobs.block_m // 2 + SPARE_REGISTERS > registers:
            continue
        room = SM_SHARED_BYTES // per_sm - RESERVED_BYTES - fixed
        for line in (128, 64, 32, 16, 8):
            if row_bytes % line == 0 and line * knobs.block_m >= 8 * row_bytes and room >= (slot := warps * 16 * line):
                slots = min(room // slot, count * row_bytes // line)
                chunk_cols = line * knobs.block_m // row_bytes
                return Block(knobs.warpgroups, per_sm, *handover, chunk_cols, slots, fixed + slots * slot)
    raise OutOfResources(
        f"{wanted} registers for each thread, or {fixed:,} bytes of stages beside the output's, do not fit on an SM"
    )
