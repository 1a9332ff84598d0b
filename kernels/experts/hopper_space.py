"""Which configurations of the grouped kernel are worth trying. The order comes from sweeps on an H100."""

import itertools
import math
from contextlib import suppress
from functools import lru_cache

from workbench.core import OutOfResources, Problem, Space
from workbench.formats import parse
from workbench.ops.grouped_linear import usual_rows

from .hopper_block import HEIGHTS, Knobs, depths, kept_bytes, plan_block

GATED_SHAPES = ((64, 1), (128, 2), (192, 3))  # block_n and warpgroups
SHAPES = (*GATED_SHAPES, (128, 1), (256, 2))
BOUND_BY_MEMORY = 96  # rows of a group, up to which an unquantized product only waits for its weights


def _most_rows(mean: float) -> float:
    """That a group seldom exceeds. One that does reads its weight twice, from L2."""
    return mean + 2 * math.sqrt(mean)


def _favourite(problem: Problem, gated: bool, rows: float) -> tuple[int, int, int, int]:
    """block_n, the bytes of each row in a stage, warpgroups and per_sm. DRAM likes few streams, in long bursts."""
    widest = 128 if gated else 256
    if not problem.weight_only:
        is_narrow = rows <= BOUND_BY_MEMORY // (2 - gated)
        return (64, 256, 1, 1) if is_narrow else (128, 256, 2, 1) if rows <= BOUND_BY_MEMORY else (widest, 128, 2, 1)
    if rows <= 16 and problem.k <= 2048:  # another block fills the pause between two short tiles
        return 64, 128, 1, 2 if gated else 3
    if rows <= 16:  # floats take longer to decode than to load, and need a second block to keep the SM busy
        per_sm = 1 if parse(problem.weight).is_integer else 2
        return (64, 128, 1, per_sm) if gated else (128, 128, 2, per_sm)
    line = 128 if rows <= 48 else 16 * parse(problem.weight).bits
    return (192, line, 3, 1) if rows > 768 and not gated else (widest, line, 2, 1)


def _fitted(problem: Problem, gated: bool, knobs: Knobs, rows: float) -> Knobs | None:
    """With the least block_m that holds so many rows, or else the most that leaves enough stages."""
    found, fewest = None, 4 if knobs.warpgroups == 2 and rows > BOUND_BY_MEMORY else 3
    for each in (knobs._replace(block_m=block_m) for block_m in HEIGHTS):
        with suppress(OutOfResources):
            if plan_block(problem, gated, each, kept_bytes(problem, gated, each, problem.batch + 1, True))[1] >= fewest:
                found = each
        if found is not each or each.block_m >= rows:
            break
    return found if found and found.block_m >= min(rows, BOUND_BY_MEMORY) else None


@lru_cache(maxsize=256)
def space(problem: Problem, gated: bool) -> Space:
    """A call cannot know its skew, so the default is for none."""
    ranks: dict[Knobs, tuple[float, ...]] = {}
    for place, mean in enumerate((problem.m / problem.batch, usual_rows(problem) - 1)):
        favourite = _favourite(problem, gated, rows := min(problem.m, _most_rows(mean)))
        shapes = GATED_SHAPES if gated else SHAPES
        for (block_n, warpgroups), block_k, per_sm in itertools.product(shapes, depths(problem), range(1, 5)):
            if knobs := _fitted(problem, gated, Knobs(0, block_n, block_k, warpgroups, per_sm), rows):
                own = block_n, block_k * parse(problem.weight).bits // 8, warpgroups, per_sm
                distance = sum(abs(math.log2(a / b)) for a, b in zip(own, favourite, strict=True))
                ranks.setdefault(knobs, (distance, place))
    return Space.of(knobs._asdict() for knobs in sorted(ranks, key=lambda knobs: sum(ranks[knobs])))
