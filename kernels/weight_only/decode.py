"""The kernel for decoding, where x has a few rows and all the time goes into reading the weight.

Each SM owns an equal share of the weight's rows, so no sum ever crosses blocks. The share is cut into tiles, and those
into steps of 512 terms. Each warp takes an equal run of steps, streams it by TMA through a ring of its own, decodes in
registers and multiplies with `mma.sync`. With groups of 128 or more, the codes go in unscaled, and the result is as
exact as fp32 sums are.

block_n    the rows of a tile
warps      of a block
stages     steps that each warp keeps loading
prefetch   MiB of the weight that are fetched into L2 while the previous kernel ends
"""

from pathlib import Path

import triton

from workbench.core import Config, CudaFunction, Launch, Machine, OutOfResources, Problem, Space, Tiling, cdiv
from workbench.formats import parse
from workbench.ops.linear import LinearArgs

from ..common.operands import HEADERS, batch_steps, four_axes, grid, members, require, type_name
from ..common.tma import check_extents
from .operands import aligned, code_maps, declines_narrow_groups, format_macros, group_members, weight_only_kernel

MOST_TOKENS = 4
MOST_ROWS = 512  # of one block, whose partial sums wait in shared memory
STEP = 512


def _declines(problem: Problem, machine: Machine) -> str:
    too_tall = f"cuda_decode takes up to {MOST_TOKENS} rows of x, not {problem.m}" if problem.m > MOST_TOKENS else ""
    return declines_narrow_groups(problem, machine) or too_tall


def _stage_bytes(problem: Problem, config: Config) -> int:
    return config.block_n * (1 + problem.gated) * STEP * parse(problem.weight).bits // 8


def _shared_bytes(problem: Problem, config: Config) -> int:
    partial_rows = (MOST_ROWS + config.warps * config.block_n) * (1 + problem.gated)
    rings = config.warps * config.stages * (_stage_bytes(problem, config) + 8)
    return rings + 4 * partial_rows * triton.next_power_of_2(problem.m)


def _per_sm(problem: Problem, machine: Machine, config: Config) -> int:
    """With room for two, the next kernel's block can set up and prefetch beside this one."""
    return 2 if _shared_bytes(problem, config) <= machine.shared_bytes_per_block(2) and config.warps <= 12 else 1


def space(problem: Problem, machine: Machine) -> Space:
    every = Space(block_n=[16, 32], warps=[8, 4], stages=[2, 3], prefetch=[8], lead=4, spread=1)
    return Space.of(each for each in every if _shared_bytes(problem, each) <= machine.shared_bytes_per_block())


@weight_only_kernel(space, archs=(90,), needs="an sm_90 GPU", priority=40, declines=_declines)
def cuda_decode(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    require(config, block_n=(8, 16, 32) if problem.gated else (16, 32, 64))
    require(config, warps=range(1, 17), stages=range(1, 17), prefetch=range(65))
    check_extents(args)
    if (shared_bytes := _shared_bytes(problem, config)) > (room := args.machine.shared_bytes_per_block()):
        raise OutOfResources(f"it needs {shared_bytes:,} bytes of shared memory, and a block can have {room:,}")
    a, before = aligned(four_axes(args))
    (outer, inner, m, k), n, sms = a.x.shape, a.weight.shape[-2], args.machine.sms
    waves = cdiv(outer * inner * cdiv(n, MOST_ROWS), sms)
    blocks = min(cdiv(n, 8), max(1, waves * sms * max(1, config.spread) // (outer * inner)))
    tiles = cdiv(cdiv(n, blocks), config.block_n)
    if not config.spread:
        blocks = cdiv(n, tiles * config.block_n)
    map_codes, map_up = code_maps(a, config.block_n, 96 if parse(problem.weight).bits == 3 else 128)

    stage_bytes, steps = _stage_bytes(problem, config), cdiv(k, STEP)
    warm_steps = cdiv(config.prefetch << 20, outer * inner * blocks * config.warps * stage_bytes)
    batch = inner, *batch_steps(map_codes.tensor)
    shape = m, n, k, steps, blocks, *divmod(n, blocks), *batch, warm_steps, config.lead
    operands = *members(a.x), *group_members(a), *members(a.bias, a.up_bias, a.residual, a.out), a.out_scale
    macros = format_macros(problem, a) | {
        "STRIPS": config.block_n * (1 + problem.gated) // 16,
        "TOKENS": triton.next_power_of_2(m),
        "MOST_ROWS": MOST_ROWS,
        "WARPS": config.warps,
        "STAGES": config.stages,
        "PER_SM": _per_sm(problem, args.machine, config),
        "SHARED_BYTES": shared_bytes,
        **{name.upper(): type_name(getattr(a, name)) for name in ("bias", "up_bias", "residual", "out")},
    }
    count = outer * inner * blocks
    product = Launch(
        CudaFunction(Path(__file__).with_suffix(".cu"), "decode_gemm", (HEADERS,)),
        grid(count),
        (map_codes, map_up, operands, shape, a.alpha, a.beta),
        macros,
        threads=32 * config.warps,
        shared_bytes=shared_bytes,
        overlap=True,
        tiling=Tiling(count, 1 - n / (blocks * tiles * config.block_n), count * tiles * steps * stage_bytes),
    )
    return [*before, product]
