"""The kernel for decoding, where x has a few rows and all the time goes into reading the weight.

A block owns some rows of the weight, and its warps share out K, so no sum ever crosses blocks. Each warp streams its
steps of 512 terms through a ring of its own, decodes them in registers and multiplies with `mma.sync`. With groups of
128 or more, the codes go in unscaled, and the result is as exact as fp32 sums are.

block_n    the rows of the weight that a block owns
warps      that share out K
stages     steps that each warp keeps loading
prefetch   MiB of the weight that are fetched into L2 while the previous kernel ends (sm_90 onward)
"""

from pathlib import Path

import triton

from workbench.core import Config, CudaFunction, Launch, Machine, OutOfResources, Problem, Space, Tiling, cdiv
from workbench.formats import parse
from workbench.ops.linear import LinearArgs

from ..common.operands import HEADERS, four_axes, grid, members, require, type_name
from ..common.tma import check_extents
from .operands import aligned, declines_narrow_groups, format_macros, weight_only_kernel

MOST_ROWS = 8
STEP = 512


def _declines(problem: Problem, machine: Machine) -> str:
    too_tall = f"cuda_decode takes up to {MOST_ROWS} rows of x, not {problem.m}" if problem.m > MOST_ROWS else ""
    return declines_narrow_groups(problem, machine) or too_tall


def _shared_bytes(problem: Problem, config: Config) -> int:
    bits = parse(problem.weight).bits
    pitch = STEP * bits // 8 + (16 if bits in (3, 8) else 16 * bits)
    stage = config.block_n * (1 + problem.gated) * pitch + triton.next_power_of_2(problem.m) * (STEP // 32 * 80 + 64)
    return config.warps * config.stages * stage


def _per_sm(problem: Problem, machine: Machine, config: Config) -> int:
    by_memory = machine.architecture.shared_kib * 1024 // (_shared_bytes(problem, config) + 1024)
    return min(by_memory, max(1, (20 if config.block_n * (1 + problem.gated) <= 32 else 16) // config.warps))


def space(problem: Problem, machine: Machine) -> Space:
    every = Space(block_n=[16, 32], warps=[4, 2, 8], stages=[2, 1, 3], prefetch=[8, 0], lead=8)
    return Space.of(config for config in every if _per_sm(problem, machine, config))


@weight_only_kernel(space, priority=40, declines=_declines)
def cuda_decode(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    require(config, block_n=(8, 16, 32) if problem.gated else (16, 32, 64))
    require(config, warps=range(1, 17), stages=range(1, 9), prefetch=range(65))
    check_extents(args)
    shared_bytes, per_sm = _shared_bytes(problem, config), _per_sm(problem, args.machine, config)
    if not per_sm:
        raise OutOfResources(f"its stages need {shared_bytes:,} bytes of shared memory, more than a block can have")
    a, before = aligned(four_axes(args))
    (outer, inner, m, k), (n, row_bytes) = a.x.shape, a.weight.shape[-2:]
    tiles, rows = cdiv(n, config.block_n), config.block_n * (1 + problem.gated)
    blocks = outer * inner * tiles
    warm_blocks = min(blocks, per_sm * args.machine.sms) if config.prefetch else 0
    warm_bytes = min(cdiv(row_bytes, 16) * 16, cdiv(config.prefetch << 20, 128 * rows * max(1, warm_blocks)) * 128)
    weights = a.weight, a.weight_scales, a.weight_zeros, a.up, a.up_scales, a.up_zeros
    operands = *members(a.x, *weights, a.bias, a.up_bias, a.residual, a.out), a.out_scale
    shape = m, n, k, row_bytes, tiles, inner, warm_blocks, warm_bytes, config.lead
    macros = format_macros(problem, a) | {
        "STRIPS": rows // 16,
        "TOKENS": triton.next_power_of_2(m),
        "WARPS": config.warps,
        "STAGES": config.stages,
        "PER_SM": per_sm,
        "SHARED_BYTES": shared_bytes,
        **{name.upper(): type_name(getattr(a, name)) for name in ("bias", "up_bias", "residual", "out")},
    }
    product = Launch(
        CudaFunction(Path(__file__).with_suffix(".cu"), "decode_gemm", (HEADERS,)),
        grid(blocks),
        (operands, shape, a.alpha, a.beta),
        macros,
        threads=32 * config.warps,
        shared_bytes=shared_bytes,
        overlap=args.machine.arch >= 90,
        tiling=Tiling(
            blocks, 1 - m * n / (MOST_ROWS * tiles * config.block_n), blocks * (rows * row_bytes + 2 * m * k)
        ),
    )
    return [*before, product]
