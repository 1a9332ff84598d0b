"""The weight-only kernel for Hopper's tensor cores, from a handful of rows of x to thousands.

It computes the transposed product, so that decoded weights go from registers straight into wgmma, and never return to
shared memory. The rest is the dense Hopper kernel's: a producer thread and a ring of TMA stages, persistent blocks,
and the same epilogue. Weights in groups are scaled and rounded to x's dtype. A scale for the whole row waits for the
epilogue, and in tiles of up to 32 rows of x a wide group's scale meets its sums: there the codes go in exact.

For int4 by 8-bit rows (W4A8), the codes become 8 bits, and every group's scale meets its sums. So no weight is rounded.

block_m, block_n, block_k   the tile
warpgroups                  that share its block_n rows of the weight, 64 or 128 each
cluster_n                   neighbouring blocks load their common tile of x once, by multicast
cluster_k                   splits K across a cluster, which adds up through shared memory
prefetch                    MiB of the weight that are fetched into L2 while the previous kernel ends
"""

import math
from dataclasses import replace
from pathlib import Path

from workbench.core import Config, Launch, Machine, Problem
from workbench.core.kernel import W4A8
from workbench.formats import parse
from workbench.ops.linear import LinearArgs

from ..common.operands import four_axes, matrices, tiling
from ..common.sm90.shell import operand_map, shell_launch, steps
from ..common.sm90.wgmma import register_instruction_header
from ..common.tiles.parts import Geometry, Part, fused_epilogue
from ..common.tma import check_extents
from .mixed_block import batch, checked, plan_block, promoted
from .mixed_model import estimate
from .mixed_space import space
from .operands import (
    WEIGHTS,
    addressed,
    aligned,
    blocks_of,
    code_maps,
    declines_narrow,
    format_macros,
    weight_only_kernel,
)

SOURCE = Path(__file__).with_suffix(".cu")
LONG_STREAM_BYTES = 32 << 20
CHAINED_ROWS = range(5, 33)  # above cuda_decode's, and while the weight is read just once


def _declines(problem: Problem, machine: Machine) -> str:
    if problem.options and (problem.option("normed") or problem.m not in CHAINED_ROWS):
        return f"cuda_mixed norms no x, and takes chained products of {CHAINED_ROWS[0]} to {CHAINED_ROWS[-1]} rows"
    return declines_narrow(problem, machine, takes_w4a8=True)


@weight_only_kernel(
    space,
    formats=("fp16", "bf16", *WEIGHTS, W4A8),
    archs=(90,),
    needs="an sm_90 GPU",
    priority=30,
    takes_options=True,
    declines=_declines,
    estimate=estimate,
)
def cuda_mixed(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    knobs = checked(problem, config)
    block = plan_block(problem, knobs)
    check_extents(args)
    args, before = aligned(four_axes(args))
    (outer, inner, m, k), n = args.x.shape, args.weight.shape[-2]

    geometry = Geometry(knobs.block_n, knobs.block_m, knobs.block_k, knobs.stages, knobs.cluster_n, 1, knobs.cluster_k)
    units, cluster_size = geometry.units(n, m), knobs.cluster_n * knobs.cluster_k
    at_once = min(math.prod(units) * inner * outer, max(1, args.machine.sms * block.per_sm // cluster_size))

    x, line = addressed(args.x), knobs.block_k * parse(problem.weight).bits // 8
    map_x, x_bytes = operand_map(x, True, knobs.block_m, knobs.block_k, knobs.cluster_n)
    # Longer bursts suit DRAM, but delay the first stage.
    streaming = m <= 32 and n * args.weight.shape[-1] * (1 + problem.gated) > LONG_STREAM_BYTES
    map_codes, map_up = code_maps(args, knobs.block_n, line, 256 if streaming else 128)
    code_bytes = knobs.block_n * line * (1 + problem.gated)
    params = {
        "x": map_x,
        "codes": map_codes,
        "up_codes": map_up,
        **blocks_of(problem, args),
        "of_x": {"matrices": matrices(args.x_scales)},
        "x_steps": steps(x),
        "code_steps": steps(map_codes.tensor),
        "warm_terms": (knobs.prefetch << 20) // (at_once * cluster_size * code_bytes) * knobs.block_k,
        "loaded_bytes": x_bytes + code_bytes,
    }
    macros = format_macros(problem, args, fed=not (is_promoted := promoted(problem, knobs)))
    macros |= {"PROMOTED": is_promoted, "BATCH": batch(problem, knobs)}
    macros |= {"READ_ONCE": problem.option("chained"), "WIDTHS": knobs.block_m}
    macros["READER"] = "ByteReader" if problem.w4a8 else "SharedReader"
    product = shell_launch(
        SOURCE,
        "mixed_gemm",
        geometry,
        block,
        Part(params, macros, (register_instruction_header(parse(problem.x).element.name, knobs.block_m),)),
        fused_epilogue(args, block.chunk_cols, transposed=True),
        shape=(outer, inner, n, m, k),
        units=units,
        machine=args.machine,
        tiling=tiling(args, knobs.block_m, knobs.block_n, knobs.cluster_k, (1, knobs.cluster_n)),
    )
    return [*before, replace(product, spread=problem.option("chained"))]
