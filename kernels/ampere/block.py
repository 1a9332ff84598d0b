"""This shell's knobs, and how a block of it divides an SM's shared memory and registers."""

import math
from functools import lru_cache
from typing import NamedTuple

from workbench.core import Config, Machine, OutOfResources, Problem
from workbench.core.machine import REGISTERS_PER_SM
from workbench.formats import parse

from ..common.operands import require
from ..common.split_k import SPLITS
from ..weight_only import mixed_block
from ..weight_only.operands import is_grouped, is_looked_up

HEIGHTS = (8, *range(16, 129, 16))
MOST_REGISTERS = 255


class Knobs(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    stages: int
    warpgroups: int
    split_k: int = 1

    def strips(self, gated: bool) -> int:
        """Of 16 rows of the weight, for each warp."""
        return self.block_n * (1 + gated) // (64 * self.warpgroups)


def is_decoded(problem: Problem) -> bool:
    return problem.weight_only or problem.w4a8


def depths(problem: Problem) -> list[int]:
    return mixed_block.depths(problem) if is_decoded(problem) else [1024 // parse(problem.weight).bits]


def can_split(problem: Problem) -> bool:
    """Partial sums are fp32, one for each output: not exact for int8, and too few for a gate."""
    return problem.op == "linear" and (problem.w4a8 or not parse(problem.x).is_integer)


def checked(problem: Problem, gated: bool, config: Config) -> Knobs:
    require(config, block_m=HEIGHTS, block_k=depths(problem), stages=range(2, 13), warpgroups=(1, 2))
    require(config, block_n=(64 * config.warpgroups, 128 * config.warpgroups)[: 2 - gated])
    if "split_k" in config:
        require(config, split_k=SPLITS if can_split(problem) else (1,))
    return Knobs(**config)


def _span(problem: Problem, knobs: Knobs) -> int:
    """Terms of a stage that share a scale."""
    return math.gcd(parse(problem.weight).block_cols, knobs.block_k, 128)


def promoted(problem: Problem, knobs: Knobs) -> bool:
    """Whether to scale each group's sums, not its weights: where a thread has far fewer of those."""
    if not problem.weight_only:
        return problem.w4a8 or problem.promoted
    return is_grouped(problem) and _span(problem, knobs) >= 4 * knobs.block_m


def batch(problem: Problem, knobs: Knobs) -> int:
    """The terms that are decoded at once."""
    return _span(problem, knobs) if promoted(problem, knobs) else 32


def widths(block_m: int) -> list[int]:
    """Those that a grouped product's main loop is compiled for."""
    return [width for width in (16, 32, 64, 96) if width < block_m] + [block_m]


def weight_bytes(problem: Problem, gated: bool, knobs: Knobs) -> int:
    """Of a stage."""
    return knobs.block_n * (1 + gated) * knobs.block_k * parse(problem.weight).bits // 8


def stage_bytes(problem: Problem, gated: bool, knobs: Knobs) -> int:
    return weight_bytes(problem, gated, knobs) + knobs.block_m * knobs.block_k * parse(problem.x).bits // 8


def shared_bytes(problem: Problem, gated: bool, knobs: Knobs) -> int:
    """A grouped product's scheduler has room for one group more than there are, whether it needs that or not."""
    return knobs.stages * stage_bytes(problem, gated, knobs) + (8 * problem.batch + 80) * (
        problem.op == "grouped_linear"
    )


def registers(problem: Problem, gated: bool, knobs: Knobs) -> int:
    """That a thread needs so as not to spill."""
    weight = parse(problem.weight)
    for_decoding = 48 if weight.bits == 8 or is_looked_up(weight) else 36
    for_strip = knobs.block_m // 2 + (for_decoding if is_decoded(problem) else 20)
    for_strip += promoted(problem, knobs) * (24 + 8 * (problem.w4a8 and knobs.block_k > 128))
    return 64 + 24 * (problem.op == "grouped_linear") + knobs.strips(gated) * for_strip


@lru_cache(maxsize=16384)
def blocks_per_sm(problem: Problem, machine: Machine, gated: bool, knobs: Knobs) -> int:
    needed, room = shared_bytes(problem, gated, knobs), machine.shared_bytes_per_block()
    if needed > room:
        raise OutOfResources(f"it needs {needed:,} bytes of shared memory, and a block can have {room:,}")
    most = REGISTERS_PER_SM // (128 * knobs.warpgroups * min(registers(problem, gated, knobs) + 8, MOST_REGISTERS))
    return max(count for count in range(1, most + 1) if needed <= machine.shared_bytes_per_block(count))
