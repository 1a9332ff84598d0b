"""The weight-only kernel for Hopper's tensor cores, from a handful of rows of x to thousands.

It computes the transposed product, so that decoded weights go from registers straight into wgmma, and never return to
shared memory. The rest is the dense Hopper kernel's: a producer thread and a ring of TMA stages, persistent blocks,
and the same epilogue. Weights in groups are scaled and rounded to x's dtype. A scale for the whole row waits for the
epilogue, and in tiles of up to 32 rows of x a wide group's scale meets its sums: there the codes go in exact.

block_m, block_n, block_k   the tile
warpgroups                  that share its block_n rows of the weight, 64 or 128 each
cluster_n                   neighbouring blocks load their common tile of x once, by multicast
cluster_k                   splits K across a cluster, which adds up through shared memory
prefetch                    MiB of the weight that are fetched into L2 while the previous kernel ends
"""

from pathlib import Path

from workbench.core import Config, CudaFunction, Launch, Problem, cdiv
from workbench.formats import parse
from workbench.ops.linear import LinearArgs

from ..common.hopper_operands import GROUP_ROWS, addends, operand_map, output_map
from ..common.operands import HEADERS, batch_steps, four_axes, grid, matrices, tiling
from ..common.tma import check_extents
from ..common.wgmma import register_instruction_header
from .mixed_block import batch, checked, plan_block, promoted, strips
from .mixed_model import estimate
from .mixed_space import space
from .operands import (
    addressed,
    aligned,
    code_maps,
    declines_narrow_groups,
    format_macros,
    group_members,
    weight_only_kernel,
)

LONG_STREAM_BYTES = 32 << 20


@weight_only_kernel(
    space, archs=(90,), needs="an sm_90 GPU", priority=30, declines=declines_narrow_groups, estimate=estimate
)
def cuda_mixed(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    knobs = checked(problem, config)
    block = plan_block(problem, knobs)
    check_extents(args)
    args, before = aligned(four_axes(args))
    (outer, inner, m, k), n = args.x.shape, args.weight.shape[-2]

    unit_rows, unit_cols = cdiv(n, knobs.block_n * knobs.cluster_n), cdiv(m, knobs.block_m)
    units, cluster_size = unit_rows * unit_cols * inner * outer, knobs.cluster_n * knobs.cluster_k
    grid(2 * units * cluster_size)  # the kernel counts units in 32 bits, one stride past the last
    at_once = min(units, max(1, args.machine.sms * block.per_sm // cluster_size))
    # A cluster that splits K reuses its stages for the sum, so it cannot run on into a next unit.
    clusters = units if knobs.cluster_k > 1 else at_once
    group = min(unit_rows, cdiv(GROUP_ROWS, knobs.block_n * knobs.cluster_n))

    x, line = addressed(args.x), knobs.block_k * parse(problem.weight).bits // 8
    map_x, x_bytes = operand_map(x, True, knobs.block_m, knobs.block_k, knobs.cluster_n)
    # Longer bursts suit DRAM, but delay the first stage.
    streaming = m <= 32 and n * args.weight.shape[-1] * (1 + problem.gated) > LONG_STREAM_BYTES
    map_codes, map_up = code_maps(args, knobs.block_n, line, 256 if streaming else 128)
    map_out, output_macros = output_map(args.out.mT, block.chunk_cols)
    addend_members, addend_macros = addends(args, transposed=True)

    code_bytes = knobs.block_n * line * (1 + problem.gated)
    warm_terms = (knobs.prefetch << 20) // (at_once * cluster_size * code_bytes) * knobs.block_k
    shape = n, m, k, x_bytes + code_bytes, *batch_steps(map_codes.tensor, x), warm_terms
    schedule = units, unit_rows, unit_cols, inner, outer, 1, cdiv(k, knobs.block_k), group
    macros = {
        **format_macros(problem, args),
        "TOKENS": knobs.block_m,
        "STRIPS": strips(problem, knobs),
        "TILE_K": knobs.block_k,
        "PROMOTED": promoted(problem, knobs),
        "BATCH": batch(knobs),
        "STAGES": knobs.stages,
        "SHARERS": knobs.cluster_n,
        "CLUSTER_K": knobs.cluster_k,
        "THREADS": block.threads,
        **{name.upper(): value for name, value in block._asdict().items()},
        **addend_macros,
        **output_macros,
    }
    generated = (register_instruction_header(problem.x, knobs.block_m),)
    side = *group_members(args), *addend_members, args.out_scale
    product = Launch(
        CudaFunction(Path(__file__).with_suffix(".cu"), "mixed_gemm", (HEADERS,), generated),
        (clusters * cluster_size,),
        (map_x, map_codes, map_up, map_out, matrices(args.out.mT), side, shape, schedule, args.alpha, args.beta),
        macros,
        threads=block.threads,
        shared_bytes=block.shared_bytes,
        overlap=True,
        tiling=tiling(args, knobs.block_m, knobs.block_n, knobs.cluster_k, (1, knobs.cluster_n)),
    )
    return [*before, product]
