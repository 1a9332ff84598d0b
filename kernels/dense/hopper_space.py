"""Which configurations of the Hopper kernel are worth trying, and a model of their time to rank them by."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from workbench.core import Config, Machine, Problem, Space, cdiv
from workbench.formats import DTYPES

from ..common.hopper_block import CONSUMERS, fits_registers, most_stages, plan_block, stage_bytes


class Knobs(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    stages: int
    swap: int
    cluster_m: int
    cluster_n: int
    cluster_k: int
    split_k: int


def _microseconds(problem: Problem, machine: Machine, knobs: Knobs) -> float:
    m, n, k = problem.mnk
    rows, cols = (knobs.block_n, knobs.block_m) if knobs.swap else (knobs.block_m, knobs.block_n)
    splits = knobs.cluster_k * knobs.split_k
    tiles_m = cdiv(m, knobs.block_m * knobs.cluster_m) * knobs.cluster_m
    tiles_n = cdiv(n, knobs.block_n * knobs.cluster_n) * knobs.cluster_n
    tiles = problem.batch * tiles_m * tiles_n * splits
    waves = cdiv(tiles, machine.sms)
    steps = cdiv(cdiv(k, 64), splits)
    loaded = (min(knobs.block_m, m) / knobs.cluster_n + min(knobs.block_n, n) / knobs.cluster_m) * 128
    clocks = max(rows * cols / 32, rows / 64 * (64 + cols) + (rows + cols) * 0.5, loaded / 45) + loaded / 800
    busy = waves * (steps * clocks + rows * cols / 24 + 300) / 1650
    memory = problem.batch * (m * k + n * k + m * n) * 2 / 3.0e6
    extra = (knobs.cluster_k > 1) * (0.3 + rows * cols / 30000) + (knobs.split_k > 1) * (1.5 + m * n * knobs.split_k / 5e5)
    return (busy**6 + memory**6) ** (1 / 6) + 1.5 + extra


def estimate(problem: Problem, machine: Machine, config: Config) -> float:
    return _microseconds(problem, machine, Knobs(*(config[knob] for knob in Knobs._fields)))


def _tiles(m: int, n: int) -> Iterator[tuple[int, int, int]]:
    """block_m, block_n and swap. A width is left out if a smaller one needs no more tiles."""
    for swap, (along_rows, along_cols) in enumerate([(m, n), (n, m)]):
        for rows in CONSUMERS:
            for cols in (8, *range(16, 257, 16)):
                tight = cols <= 16 or cdiv(along_cols, cols) < cdiv(along_cols, cols - 16) or cols in (64, 128, 256)
                if tight and rows - 64 < along_rows and cols < 2 * along_cols + 8 and fits_registers(rows, cols, 1):
                    yield (cols, rows, 1) if swap else (rows, cols, 0)


def _variants(problem: Problem, machine: Machine, block_m: int, block_n: int, swap: int) -> Iterator[Knobs]:
    m, n, k = problem.mnk
    rows, cols = (block_n, block_m) if swap else (block_m, block_n)
    tiles_m, tiles_n = cdiv(m, block_m), cdiv(n, block_n)
    tiles = problem.batch * tiles_m * tiles_n
    splits = {(1, 1)}
    for blocks in (machine.sms, 2 * machine.sms):
        most = min(blocks // tiles, cdiv(k, 256), 256)
        if most > 1:
            splits |= {(min(most, 8), 1), (min(1 << most.bit_length() - 1, 8), 1)}
        if most > 4:
            splits |= {(1, most), (1, 1 << most.bit_length() - 1)}
    clusters = [(1, 1)]
    if cols >= 32:
        clusters += [(2, 1)] * (tiles_m > 1) + [(1, 2)] * (tiles_n > 1)
    for cluster_k, split_k in sorted(splits):
        width = 4 if split_k > 1 else DTYPES[problem.out].itemsize
        deepest = min(most_stages(rows, cols, 64, width, 1), 12)
        depths = {deepest, deepest - (rows * cols >= 128 * 128 and deepest > 3)}
        if fits_registers(rows, cols, 2):
            depths.add(min(most_stages(rows, cols, 64, width, 2), 8))
        for stages in sorted(depths - {0, 1, 2}, reverse=True):
            for cluster_m, cluster_n in clusters:
                if cluster_m * cluster_n * cluster_k <= 8:
                    yield Knobs(block_m, block_n, 64, stages, swap, cluster_m, cluster_n, cluster_k, split_k)


@lru_cache(maxsize=256)
def space(problem: Problem, machine: Machine) -> Space:
    every = [knobs for tile in _tiles(problem.m, problem.n) for knobs in _variants(problem, machine, *tile)]
    every.sort(key=lambda knobs: _microseconds(problem, machine, knobs))
    return Space.of(knobs._asdict() for knobs in every)
