"""The knobs that both Triton kernels have, and the order in which to try them."""

import math
from collections.abc import Iterable
from typing import Any

import triton

from workbench.core import Config, Machine, Problem, Space, cdiv
from workbench.formats import parse
from workbench.ops.linear import LinearArgs

from ..common.operands import require
from ..common.split_k import SPLITS
from ..common.triton_parts import all_registers

SIDES = (16, 32, 64, 128, 256)


def check(config: Config) -> None:
    require(config, block_m=SIDES, block_n=SIDES, block_k=SIDES)
    require(config, num_warps=(1, 2, 4, 8, 16), num_stages=range(1, 17), split_k=SPLITS)


def deepest_step(problem: Problem) -> int:
    """The most terms that 8-bit codes may sum before a scale changes, or FP8 must move into fp32."""
    return math.gcd(128, parse(problem.x).block_cols, parse(problem.weight).block_cols)


def constants(problem: Problem, args: LinearArgs, config: Config) -> dict[str, Any]:
    return {
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "PRECISION": "tf32" if problem.x == "tf32" else "ieee",  # Triton's own default is TF32
        "ACTIVATION": args.activation,
        "OVERLAP": args.machine.arch >= 90,
        **all_registers(args.machine, config.num_warps),
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }


def _cost(problem: Problem, machine: Machine, config: Config) -> tuple[bool, float]:
    """A rough count of one SM's clocks, enough to order by. What cannot fit goes last."""
    width, area = parse(problem.x).bits // 8, config.block_m * config.block_n * (1 + problem.gated)
    stage = (config.block_m + config.block_n * (1 + problem.gated)) * config.block_k * width
    too_big = config.num_stages * stage + area * 2 * (machine.arch == 90) > machine.shared_bytes_per_block()
    too_big |= area * (1 + problem.promoted) > (128 * 256 if machine.arch == 90 and problem.x != "fp32" else 128 * 128)
    tiles = problem.batch * cdiv(problem.m, config.block_m) * cdiv(problem.n, config.block_n) * config.split_k
    rate = machine.architecture.fp32_flops if problem.x == "fp32" else machine.architecture.tensor_flops * 2 / width
    step = max(2 * area * config.block_k / rate + stage / 200, stage / 32, 1000 / config.num_stages)
    steps = cdiv(problem.k, config.block_k * config.split_k) + 2
    return too_big, cdiv(tiles, machine.sms) * steps * step + 4000 * (config.split_k > 1)


def _sides(size: int) -> Iterable[int]:
    """The four largest sides that are not mostly padding."""
    return [side for side in SIDES if side <= max(16, triton.next_power_of_2(size))][-4:]


def _depth(problem: Problem, machine: Machine) -> int:
    """Without wgmma, operands pass through registers. A deep step then spills, if gated or if K is unaligned."""
    if parse(problem.x).quantized:
        is_crowded = machine.arch != 90 and problem.gated and not problem.promoted
        return min(deepest_step(problem), 64 if is_crowded else 128)
    is_roomy = machine.architecture.shared_kib > 128 and (machine.arch == 90 or problem.k % 16 == 0)
    return {"fp32": 16, "tf32": 32}.get(problem.x, 64 if is_roomy else 32)


def space(problem: Problem, machine: Machine) -> Space:
    depth, configs = _depth(problem, machine), list[Config]()
    for block_m in _sides(problem.m):
        for block_n in _sides(problem.n):
            area = block_m * block_n
            tiles = problem.batch * cdiv(problem.m, block_m) * cdiv(problem.n, block_n)
            fill = min(machine.sms // tiles, problem.k // (4 * depth), max(SPLITS))
            sums = area * (1 + problem.gated) * (1 + (problem.promoted and machine.arch != 90))
            configs += Space(
                block_m=block_m,
                block_n=block_n,
                block_k=[depth, 2 * depth] if area <= 64 * 64 and not problem.promoted else depth,
                num_warps=8 if sums >= 128 * 128 else 4,
                num_stages=[3, 5] if area < 128 * 256 else [3, 4],
                split_k=1 if problem.gated else [1, max(fill, 1)],
            )
    return Space.of(sorted(configs, key=lambda config: _cost(problem, machine, config)))
