"""Which configurations of the Hopper kernel are worth trying for a problem."""

import itertools
from collections.abc import Iterator
from functools import cache, lru_cache

from workbench.core import Machine, Problem, Space, cdiv
from workbench.formats import DTYPES

from ..common.hopper_block import CONSUMERS, fits_registers, inbox_bytes, most_stages, stage_bytes
from .hopper_model import Knobs, clusters_at_once, microseconds

LIKELIEST = 64  # beside these, the space keeps the best of every tile, so that a map of tiles has no holes
MAX_CLUSTER = 8


def _tiles(m: int, n: int) -> Iterator[tuple[int, int, int]]:
    """block_m, block_n and swap. A width is left out if a smaller one needs no more tiles."""
    for swap, (along_rows, along_cols) in enumerate([(m, n), (n, m)]):
        for rows, cols in itertools.product(CONSUMERS, (8, 24, 40, *range(16, 257, 16))):
            narrower = cols - (8 if cols <= 48 else 16)
            tight = not narrower or cdiv(along_cols, cols) < cdiv(along_cols, narrower) or cols in (64, 128, 256)
            sensible = min(along_cols, 32) <= 2 * cols and cols < 2 * along_cols + 8 and rows - 64 < along_rows
            if tight and sensible and fits_registers(rows, cols, 1):
                yield (cols, rows, 1) if swap else (rows, cols, 0)


def _splits(tiles: int, k: int, sms: int) -> list[tuple[int, int]]:
    """cluster_k and split_k that about fill the card, with one block or two on each SM."""
    most = min(cdiv(k, 256), 256)
    splits = {(1, 1)}
    for per_sm in (1, 2):
        fitting = [
            size for size in range(2, min(most, MAX_CLUSTER) + 1) if tiles <= per_sm * clusters_at_once(size, sms)
        ]
        splits |= {(size, 1) for size in fitting if size in (2, 4, fitting[-1])}
    if (fill := min(sms // tiles, most)) > 2:
        splits |= {(1, fill), (1, 1 << fill.bit_length() - 1)}
    return sorted(splits)


@cache
def _pipelines(rows: int, cols: int, cols_k_major: bool, out_width: int, cluster_k: int) -> list[tuple[int, int]]:
    """block_k and stages: the deepest, one less for more room to buffer output, and the deepest of two blocks."""
    found = []
    for block_k in (depth for depth in (64, 128, 256) if depth == 64 or depth * (rows + cols) <= 128 * 192):
        stage = stage_bytes(rows, cols, block_k, cols_k_major)
        deepest = min(most_stages(rows, cols, stage, out_width, 1), 1024 // block_k)
        depths = {deepest, deepest - (rows * cols >= 128 * 128)}
        if fits_registers(rows, cols, 2):
            depths.add(min(most_stages(rows, cols, stage, out_width, 2), 768 // block_k))
        fewest = max(3, cdiv(inbox_bytes(rows, cols, cluster_k), stage))
        found += [(block_k, stages) for stages in sorted(depths, reverse=True) if stages >= fewest]
    return found


def _variants(problem: Problem, machine: Machine, block_m: int, block_n: int, swap: int) -> Iterator[Knobs]:
    rows, cols = (block_n, block_m) if swap else (block_m, block_n)
    cols_k_major = problem.layout[0] == "n" if swap else problem.layout[1] == "t"
    tiles_m, tiles_n = cdiv(problem.m, block_m), cdiv(problem.n, block_n)
    clusters = [(1, 1)]
    if cols % 16 == 0:
        clusters += [(2, 1)] * (tiles_m > 1) + [(1, 2)] * (tiles_n > 1 and problem.m >= 32)
    for cluster_k, split_k in _splits(problem.batch * tiles_m * tiles_n, problem.k, machine.sms):
        out_width = 4 if split_k > 1 else DTYPES[problem.out].itemsize
        for block_k, stages in _pipelines(rows, cols, cols_k_major, out_width, cluster_k):
            for cluster_m, cluster_n in clusters if cluster_k == 1 else clusters[:1]:
                yield Knobs(block_m, block_n, block_k, stages, swap, cluster_m, cluster_n, cluster_k, split_k)


@lru_cache(maxsize=256)
def space(problem: Problem, machine: Machine) -> Space:
    every = [knobs for tile in _tiles(problem.m, problem.n) for knobs in _variants(problem, machine, *tile)]
    every.sort(key=lambda knobs: microseconds(problem, machine, knobs))
    best_of_tile = {knobs[:2]: knobs for knobs in reversed(every)}
    kept = (knobs for place, knobs in enumerate(every) if place < LIKELIEST or best_of_tile[knobs[:2]] is knobs)
    return Space.of(knobs._asdict() for knobs in kept)
