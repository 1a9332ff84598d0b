"""The grouped kernel's knobs, and how a block of it divides an SM's shared memory and registers."""

from functools import lru_cache
from typing import NamedTuple

from workbench.core import Config, OutOfResources, Problem
from workbench.formats import parse

from ..common.operands import require
from ..common.sm90.block import RESERVED_BYTES, SM_SHARED_BYTES, SPARE_REGISTERS, Block
from ..weight_only import mixed_block

HEIGHTS = (8, *range(16, 257, 16))
MOST_STAGES = 12
HANDOVERS = {2: ((56, 224), (40, 232)), 3: ((56, 152),)}  # by warpgroups: the producer's registers, a consumer's


class Knobs(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warpgroups: int
    per_sm: int

    @property
    def as_mixed(self) -> mixed_block.Knobs:
        return mixed_block.Knobs(*self[:3], 0, self.warpgroups, 1, 1, 0)


def depths(problem: Problem) -> list[int]:
    bits = parse(problem.weight).bits
    return mixed_block.depths(problem) if problem.weight_only else [1024 // bits, 2048 // bits]


def checked(problem: Problem, gated: bool, config: Config) -> Knobs:
    require(config, block_m=HEIGHTS, block_k=depths(problem), warpgroups=(1, 2, 3), per_sm=range(1, 5))
    require(
        config, block_n=[rows for rows in (64 * config.warpgroups, 128 * config.warpgroups)[: 2 - gated] if rows <= 256]
    )
    return Knobs(*(config[knob] for knob in Knobs._fields))


def unswaps(problem: Problem, gated: bool, knobs: Knobs) -> bool:
    """Whether its widest tiles put x's rows on wgmma's 64-row axis, as plain_weights.cuh explains."""
    x, weight = parse(problem.x), parse(problem.weight)
    in_blocks = x.quantized and weight.block_rows == 128 and x.element == weight.element
    in_vectors = parse(problem.out).bits == 16 and problem.n % 8 == 0 and not problem.bias
    return in_blocks and in_vectors and knobs == (128, 128 if gated else 256, 128, 2, 1)


def widths(block_m: int, unswapped: bool = False) -> list[int]:
    """Those that a main loop is compiled for: closely spaced near the widest, where most tiles are."""
    if unswapped:  # all but the last tile of a group are full
        return [16, 32, 64, 128]
    every = range(step := col_step(block_m), block_m + 1, step)
    return [width for width in every if width >= block_m - 64 or width % 32 == 0]


def col_step(block_m: int, unswapped: bool = False) -> int:
    return block_m if unswapped else 8 if block_m <= 32 else 16


def kept_bytes(problem: Problem, gated: bool, knobs: Knobs, groups: int, in_vectors: bool) -> int:
    """Of shared memory, by the epilogue and the scheduler."""
    return (8192 if unswaps(problem, gated, knobs) else 2048 * in_vectors) * knobs.warpgroups + 8 * (groups + 1) + 64


def promoted(problem: Problem, knobs: Knobs) -> bool:
    return mixed_block.promoted(problem, knobs.as_mixed) if problem.weight_only else problem.promoted


def weight_bytes(problem: Problem, gated: bool, knobs: Knobs) -> int:
    """Of a stage."""
    return knobs.block_n * (1 + gated) * knobs.block_k * parse(problem.weight).bits // 8


def _stage_bytes(problem: Problem, gated: bool, knobs: Knobs) -> int:
    x = parse(problem.x)
    scales = knobs.block_k // 128 * 1024 * x.quantized
    return weight_bytes(problem, gated, knobs) + knobs.block_m * knobs.block_k * x.bits // 8 + scales


def _registers(problem: Problem, gated: bool, knobs: Knobs) -> int:
    """That a consumer wants."""
    strips, sums = knobs.block_n * (1 + gated) // (64 * knobs.warpgroups), knobs.block_m // 2
    if problem.weight_only:
        return mixed_block.consumer_registers(problem, knobs.as_mixed, strips)
    return (
        SPARE_REGISTERS + strips * sums + problem.promoted * (sums + sums // 2 * (not unswaps(problem, gated, knobs)))
    )


@lru_cache(maxsize=4096)
def plan_block(problem: Problem, gated: bool, knobs: Knobs, kept: int) -> tuple[Block, int]:
    """And its stages: as many as fit beside the bytes that are `kept`."""
    wanted, handover = _registers(problem, gated, knobs), (0, 0)
    registers = mixed_block.at_launch(knobs.per_sm * (4 * knobs.warpgroups + 1))
    if knobs.per_sm == 1 and knobs.warpgroups in HANDOVERS:  # and a whole warpgroup gathers
        choices = HANDOVERS[knobs.warpgroups]
        handover = next((each for each in choices if each[1] >= wanted), choices[-1])
    if wanted > (handover[1] or registers) or knobs.block_m // 2 + SPARE_REGISTERS > registers:
        raise OutOfResources(f"{wanted} registers for each thread do not fit on an SM")
    each, room = _stage_bytes(problem, gated, knobs) + 16, SM_SHARED_BYTES // knobs.per_sm - RESERVED_BYTES
    if (stages := min(MOST_STAGES, (room - kept - 8) // each)) < 2:
        raise OutOfResources(f"two stages of {each:,} bytes do not fit in a block's {room:,}")
    return Block(knobs.warpgroups, knobs.per_sm, *handover, 0, 0, stages * each + kept + 8), stages
