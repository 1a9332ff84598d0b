"""The Hopper kernel's knobs, and which of their values a problem allows."""

from functools import lru_cache
from typing import NamedTuple

from workbench.core import Config, Machine, Problem, Refusal
from workbench.formats import parse

from ..common.operands import check_whole_sums, require
from ..common.sm90.block import CONSUMERS, Tile
from ..common.split_k import SPLITS
from ..common.tiles.parts import scaling

MAX_CLUSTER = 8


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

    @classmethod
    def of(cls, config: Config) -> "Knobs":
        return cls(*(config[knob] for knob in cls._fields))


def declines(problem: Problem, machine: Machine) -> str:
    x, weight = parse(problem.x), parse(problem.weight)
    if not scaling(x) or not scaling(weight) or (x.is_integer and problem.scaled_along_k):
        return (
            f"cuda_hopper takes scales per tensor and row, and for FP8 g128 and 128x128; not {x.name} by {weight.name}"
        )
    return check_whole_sums(problem)


@lru_cache(maxsize=4096)
def tile_of(problem: Problem, block_m: int, block_n: int, swap: int, to_workspace: bool) -> Tile:
    rows, out_cols = (block_n, block_m) if swap else (block_m, block_n)
    k_major = problem.layout[0] == "n" if swap else problem.layout[1] == "t"
    repacked = problem.gated or parse(problem.x).bits == 8
    out_width = 4 if to_workspace else parse(problem.out).bits // 8
    grouped = scaling(parse(problem.x if swap else problem.weight)) == "group"
    cols = out_cols * (1 + problem.gated)
    return Tile(rows, cols, out_cols, out_width, problem.promoted, k_major or repacked, grouped)


def tile_fault(problem: Problem, tile: Tile, swap: int) -> str:
    """Why the device code cannot take this width; empty if it can."""
    along_cols = parse(problem.x if swap else problem.weight)
    if problem.gated and swap:
        return "a gated product pairs gate and up along the columns, so swap must be 0"
    if tile.cols > 256 or tile.chunk_line_bytes < 16:
        return f"the tile's {tile.cols} columns are more than 256, or its output rows no multiple of 16 bytes"
    if along_cols.is_integer and tile.cols > 32 and tile.cols % 16:
        return f"the tile has {tile.cols} columns; for int8, more than 32 must be a multiple of 16"
    if scaling(along_cols) == "block" and 128 % tile.out_cols and tile.out_cols % 32:
        return f"tiles of {tile.out_cols} columns would cut the blocks of 128 that share a scale into runs under 32"
    return ""


def can_use_workspace(problem: Problem) -> bool:
    """Its partial sums are fp32, one for each output: not exact for int8, and too few for a gate."""
    return not problem.gated and not parse(problem.x).is_integer


def checked_tile(problem: Problem, config: Config) -> Tile:
    line = 1024 // parse(problem.x).bits
    require(config, swap=(0, 1), block_k=(line, 2 * line, 4 * line), stages=range(2, 33))
    require(config, split_k=SPLITS if can_use_workspace(problem) else (1,))
    require(config, cluster_m=(1, 2, 4), cluster_n=(1, 2, 4), cluster_k=range(1, MAX_CLUSTER + 1))
    rows, cols, sharers = ("block_n", "block_m", "cluster_n") if config.swap else ("block_m", "block_n", "cluster_m")
    require(config, **{rows: CONSUMERS, cols: range(8 * config[sharers], 257, 8 * config[sharers])})
    if (size := config.cluster_m * config.cluster_n * config.cluster_k) > MAX_CLUSTER:
        raise Refusal(f"the cluster has {size} blocks, and {MAX_CLUSTER} is the most")
    tile = tile_of(problem, config.block_m, config.block_n, config.swap, config.split_k > 1)
    if fault := tile_fault(problem, tile, config.swap):
        raise Refusal(fault)
    return tile
