"""Which configurations of the mixed kernel are worth trying for a problem."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from workbench.core import Machine, OutOfResources, Problem, Space, cdiv

from ..common.sm90.block import SM_SHARED_BYTES
from .mixed_block import Knobs, depths, height_step, stage_bytes
from .mixed_model import microseconds

LIKELIEST = 48  # beside these, the space keeps the best of every tile, so that a map of tiles has no holes
SHAPES = ((64, 1), (128, 1), (128, 2), (192, 3), (256, 2))  # block_n and warpgroups
GATED_SHAPES = ((64, 1), (128, 2), (192, 3))


def _heights(problem: Problem) -> list[int]:
    """block_m: the least that covers M in so many tiles, for the few counts that make sense, and the powers of two."""
    m = problem.m
    rows = {cdiv(m, cdiv(m, most)) for most in (32, 64, 96, 128, 160, 176, 192, 208, 256)}
    least = {each + -each % height_step(problem, each) for each in rows} | {side for side in (64, 128, 256) if side < m}
    return sorted(height for height in least if height >= min(m, 64) or 2 * height >= m)


def _pipelines(problem: Problem, knobs: Knobs) -> Iterator[Knobs]:
    """For each depth, the most stages that leave room for one to four blocks on an SM."""
    for block_k in (depth for depth in depths(problem) if depth >= 128):
        each = stage_bytes(problem, knobs._replace(block_k=block_k))
        spare = 1024 + 2048 * knobs.warpgroups + 256  # the driver's, the output's and the barriers'
        counts = {min((SM_SHARED_BYTES // per_sm - spare) // each, 1024 // block_k) for per_sm in (1, 2, 3, 4)}
        yield from (knobs._replace(block_k=block_k, stages=stages) for stages in sorted(counts) if stages >= 3)


def _variants(problem: Problem, machine: Machine) -> Iterator[Knobs]:
    shapes = GATED_SHAPES if problem.gated else SHAPES
    for block_m, (block_n, warpgroups) in itertools.product(_heights(problem), shapes):
        tiles = problem.batch * cdiv(problem.m, block_m) * cdiv(problem.n, block_n)
        most = min(problem.k // 256, (6 if block_m <= 32 else 4) * machine.sms // (tiles * warpgroups))
        clusters = [(1, 1), *((1, splits) for splits in (2, 3, 4, 6, 8) if splits <= most)]
        clusters += [(2, 1)] * (block_m >= 128 and block_m % 16 == 0 and problem.n > block_n)
        # Where the tensor cores decide, a prefetch only holds up the first loads.
        prefetch = 4 if problem.m <= 16 else 2 if problem.m <= 64 else 0
        for cluster_n, cluster_k in clusters:
            yield from _pipelines(problem, Knobs(block_m, block_n, 0, 0, warpgroups, cluster_n, cluster_k, prefetch))


@lru_cache(maxsize=256)
def space(problem: Problem, machine: Machine) -> Space:
    times = {}
    for knobs in _variants(problem, machine):
        with suppress(OutOfResources):
            times[knobs] = microseconds(problem, machine, knobs)
    every = sorted(times, key=times.__getitem__)
    best_of_tile = {knobs[:2]: knobs for knobs in reversed(every)}
    kept = (knobs for place, knobs in enumerate(every) if place < LIKELIEST or best_of_tile[knobs[:2]] is knobs)
    return Space.of(knobs._asdict() for knobs in kept)
