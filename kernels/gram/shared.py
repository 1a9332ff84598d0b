"""What the kernels of wb.gram share. Both cut the triangle into squares of `block_n`, and those into tiles."""

import math

import torch

from workbench.core import Config, Machine, Problem, Tiling, cdiv
from workbench.formats import parse

from ..common.repack import Repacker
from ..common.tma import MAX_EXTENT, addressable

CLOCKS_PER_US = 1620
# The largest tile whose sums fit the registers, by the bytes of an element.
HOPPER_AREAS = {2: 192 * 192, 4: 128 * 128, 8: 64 * 128}
OTHER_AREAS = {2: 128 * 128, 4: 64 * 128, 8: 64 * 128}


def declines(problem: Problem, machine: Machine) -> str:
    return f"x may have at most {MAX_EXTENT // 2:,} rows" if problem.m > MAX_EXTENT // 2 else ""


def tma_view(x: torch.Tensor, repacker: Repacker) -> tuple[torch.Tensor, bool]:
    """In place if it can be, and whether it is of xᵀ."""
    if addressable(x) is None and addressable(x.mT) is None:
        x = repacker.copy(x)
    transposed = addressable(x) is None
    view = addressable(x.mT if transposed else x)
    assert view is not None
    return view, transposed


def count_tiles(problem: Problem, block_m: int, block_n: int) -> int:
    squares = cdiv(problem.n, block_n)
    return problem.batch * squares * (squares + 1) // 2 * (block_n // block_m)


def tiling(problem: Problem, block_m: int, block_n: int, splits: int = 1, sharers: int = 1) -> Tiling:
    tiles, width = count_tiles(problem, block_m, block_n), parse(problem.x).bits // 8
    loaded = tiles * (block_m + block_n // sharers) * problem.m * width // (3 if problem.option("triangular") else 1)
    return Tiling(tiles * splits, 1 - problem.batch * math.comb(problem.n + 1, 2) / (tiles * block_m * block_n), loaded)


def microseconds(problem: Problem, machine: Machine, config: Config) -> float:
    """From a rough count of one SM's clocks, enough to order by. Infinite for what cannot fit."""
    width, area = parse(problem.x).bits // 8, config.block_m * config.block_n
    stage = (config.block_m + config.block_n) * config.block_k * width
    largest = (HOPPER_AREAS if machine.arch == 90 else OTHER_AREAS)[width]
    if config.num_stages * stage + 1024 > machine.shared_bytes_per_block() or area > largest:
        return math.inf
    rate = machine.architecture.tensor_flops if width == 2 else machine.architecture.fp32_flops
    step = max(2 * area * config.block_k / rate + stage / 200, stage / 45, 1000 / config.num_stages)
    waves = cdiv(count_tiles(problem, config.block_m, config.block_n) * config.split_k, machine.sms)
    workspace = config.split_k * problem.batch * problem.n**2 / 300 + 4000 if config.split_k > 1 else 0
    steps = cdiv(problem.m, config.block_k * config.split_k) + 4
    return (waves * steps * step + workspace + 3500 + area / 4) / CLOCKS_PER_US
