"""Which configurations of the Hopper kernel are worth trying for a problem."""

import itertools
from collections.abc import Iterator
from functools import cache, lru_cache

from workbench.core import Machine, Problem, Space, cdiv
from workbench.formats import parse

from ..common.cost_model import clusters_at_once
from ..common.sm90.block import CONSUMERS, Tile
from .hopper_knobs import MAX_CLUSTER, Knobs, can_use_workspace, tile_fault, tile_of
from .hopper_model import microseconds

LIKELIEST = 64  # beside these, the space keeps the best of every tile, so that a map of tiles has no holes


def _tiles(problem: Problem) -> Iterator[tuple[int, int, int]]:
    """block_m, block_n and swap. A width is left out if a smaller one needs no more tiles."""
    fine = 8 if problem.gated else 16
    for swap, (along_rows, along_cols) in enumerate([(problem.m, problem.n), (problem.n, problem.m)]):
        for rows, cols in itertools.product(CONSUMERS, sorted({8, 24, 40, *range(fine, 257, fine)})):
            narrower = cols - (8 if cols <= 48 else fine)
            tight = (
                not narrower or cdiv(along_cols, cols) < cdiv(along_cols, narrower) or cols in (16, 32, 64, 128, 256)
            )
            sensible = min(along_cols, 32) <= 2 * cols and cols < 2 * along_cols + 15 and rows - 64 < along_rows
            block_m, block_n = (cols, rows) if swap else (rows, cols)
            if tight and sensible:
                tile = tile_of(problem, block_m, block_n, swap, False)
                if tile.fits_registers(1) and not tile_fault(problem, tile, swap):
                    yield block_m, block_n, swap


def _splits(tiles: int, k_bytes: int, sms: int) -> list[tuple[int, int]]:
    """cluster_k and split_k that about fill the card, with one block or two on each SM."""
    most = min(cdiv(k_bytes, 512), 256)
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
def _pipelines(tile: Tile, cluster_k: int) -> list[tuple[int, int]]:
    """Bytes of K a stage, and stages: the deepest, one less to buffer more output, and the deepest for two blocks."""
    found = []
    for depth in (depth for depth in (128, 256, 512) if depth == 128 or depth * (tile.rows + tile.cols) <= 48 * 1024):
        deepest = min(tile.most_stages(depth, 1), 2048 // depth)
        counts = {deepest, deepest - (tile.rows * tile.cols >= 128 * 128)}
        if tile.fits_registers(2):
            counts.add(min(tile.most_stages(depth, 2), 1536 // depth))
        fewest = max(3, cdiv(tile.inbox_bytes(cluster_k), tile.stage_bytes(depth)))
        found += [(depth, stages) for stages in sorted(counts, reverse=True) if stages >= fewest]
    return found


def _variants(problem: Problem, machine: Machine, block_m: int, block_n: int, swap: int) -> Iterator[Knobs]:
    width, cols = parse(problem.x).bits // 8, block_m if swap else block_n
    tiles_m, tiles_n = cdiv(problem.m, block_m), cdiv(problem.n, block_n)
    clusters = [(1, 1)]
    if cols % 16 == 0:
        clusters += [(2, 1)] * (tiles_m > 1) + [(1, 2)] * (tiles_n > 1 and problem.m >= 32)
    for cluster_k, split_k in _splits(problem.batch * tiles_m * tiles_n, problem.k * width, machine.sms):
        if split_k > 1 and not can_use_workspace(problem):
            continue
        for depth, stages in _pipelines(tile_of(problem, block_m, block_n, swap, split_k > 1), cluster_k):
            for cluster_m, cluster_n in clusters if cluster_k == 1 else clusters[:1]:
                yield Knobs(block_m, block_n, depth // width, stages, swap, cluster_m, cluster_n, cluster_k, split_k)


@lru_cache(maxsize=256)
def space(problem: Problem, machine: Machine) -> Space:
    every = [knobs for tile in _tiles(problem) for knobs in _variants(problem, machine, *tile)]
    every.sort(key=lambda knobs: microseconds(problem, machine, knobs))
    best_of_tile = {knobs[:2]: knobs for knobs in reversed(every)}
    kept = (knobs for place, knobs in enumerate(every) if place < LIKELIEST or best_of_tile[knobs[:2]] is knobs)
    return Space.of(knobs._asdict() for knobs in kept)
