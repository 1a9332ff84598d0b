"""The fast kernel on Hopper: TMA, wgmma, specialized warps, persistent blocks, clusters.

One producer thread keeps a ring of `stages` tiles loading. One to three consumer warpgroups multiply
them, and hand their output back to TMA, which drains it during the next tile. The same shell serves 16-bit,
FP8 and int8 operands, and gated products. 16-bit operands are read in place whichever axis is contiguous;
the rest, and whatever TMA cannot address, are repacked along K.

block_m, block_n, block_k   the tile
swap                        puts N, not M, on wgmma's axis of 64 rows, so that block_m can be as small as 8
cluster_m, cluster_n        neighbouring blocks load a tile that they share once, by multicast
cluster_k                   splits K across a cluster, which adds up through shared memory
split_k                     splits K through a workspace, for more splits than a cluster can hold
"""

from pathlib import Path

from workbench.core import Config, CudaFunction, Launch, OutOfResources, Problem, Refusal, TensorMap, cdiv, kernel
from workbench.core.problem import PRODUCTS
from workbench.formats import parse
from workbench.formats.names import BYTES
from workbench.ops.linear import LinearArgs

from ..common.hopper_block import plan_block
from ..common.hopper_operands import GROUP_ROWS, addends, operand_map, output_map
from ..common.operands import HEADERS, batch_steps, four_axes, grid, matrices, members, tiling, weight_blocks
from ..common.repack import tma_operands
from ..common.split_k import split_k
from ..common.tma import check_extents
from ..common.wgmma import instruction_header
from .hopper_knobs import checked_tile, declines, scaling
from .hopper_model import estimate
from .hopper_space import space


@kernel(
    PRODUCTS,
    space,
    formats=("fp16", "bf16", *BYTES),
    archs=(90,),
    needs="an sm_90 GPU",
    priority=30,
    declines=declines,
    estimate=estimate,
)
def cuda_hopper(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    tile = checked_tile(problem, config)
    check_extents(args)
    args = four_axes(args)
    outer, inner, _, k = args.x.shape
    width = args.x.element_size()
    operands, repack = tma_operands(args, transposed_too=width == 2 and not problem.gated)
    args, total = split_k(args, config.split_k)

    # From here on there are only the kernel's rows and columns.
    order = -1 if config.swap else 1
    (a, a_k_major), (b, b_k_major) = operands[:2][::order]
    a_form, b_form = (parse(problem.x), parse(problem.weight))[::order]
    a_scaling, b_scaling = (scaling(parse(problem.x)), scaling(weight_blocks(problem, args)))[::order]
    cluster_rows, cluster_cols = (config.cluster_m, config.cluster_n)[::order]
    out = args.out.mT if config.swap else args.out
    rows, cols = out.shape[-2:]

    tile = tile._replace(cols_k_major=b_k_major)
    block = plan_block(tile, config.stages, config.block_k * width)
    if (inbox := tile.inbox_bytes(config.cluster_k)) > config.stages * tile.stage_bytes(config.block_k * width):
        raise OutOfResources(f"the cluster's partial sums need {inbox:,} bytes, more than its stages hold")

    unit_rows, unit_cols = cdiv(rows, tile.rows * cluster_rows), cdiv(cols, tile.out_cols * cluster_cols)
    units = unit_rows * unit_cols * inner * outer * config.split_k
    cluster_size = cluster_rows * cluster_cols * config.cluster_k
    grid(2 * units * cluster_size)  # the kernel counts units in 32 bits, one stride past the last
    # A cluster that splits K reuses its stages for the sum, so it cannot run on into a next unit.
    clusters = units if config.cluster_k > 1 else min(units, args.machine.sms * block.per_sm // cluster_size)
    group = min(unit_rows, cdiv(GROUP_ROWS, tile.rows * cluster_rows))

    map_a, a_bytes = operand_map(a, a_k_major, tile.rows, config.block_k, cluster_cols)
    map_b, b_bytes = operand_map(b, b_k_major, tile.out_cols, config.block_k, cluster_rows)
    map_up = TensorMap(operands[2][0], map_b.box, map_b.swizzle) if problem.gated else None
    if map_up and map_up.tensor.shape != b.shape:
        raise Refusal("gate and up are broadcast along different batch axes")
    map_out, output_macros = output_map(out, block.chunk_cols)
    addend_members, addend_macros = addends(args, bool(config.swap))
    side = *members(*(args.x_scales, args.weight_scales)[::order], args.up_scales), *addend_members, args.out_scale
    macros = {
        "ELEMENT": a_form.element.name,
        "SUM": "int" if a_form.is_integer else "float",
        "PROMOTED": problem.promoted,
        "GATED": problem.gated,
        "A_SCALING": a_scaling,
        "B_SCALING": b_scaling,
        "TILE_ROWS": tile.rows,
        "TILE_COLS": tile.cols,
        "TILE_K": config.block_k,
        "STAGES": config.stages,
        "CLUSTER_ROWS": cluster_rows,
        "CLUSTER_COLS": cluster_cols,
        "CLUSTER_K": config.cluster_k,
        "A_K_MAJOR": a_k_major,
        "B_K_MAJOR": b_k_major,
        "THREADS": block.threads,
        **{name.upper(): value for name, value in block._asdict().items()},
        "ACTIVATION": args.activation or "none",
        **addend_macros,
        **output_macros,
    }
    generated = (instruction_header(a_form.element.name, b_form.element.name, tile.cols),)
    shape = rows, cols, (k - 1) // 128, a_bytes + b_bytes * (1 + problem.gated), *batch_steps(a, b)
    schedule = units, unit_rows, unit_cols, inner, outer, config.split_k, cdiv(k, config.block_k), group
    splits, sharers = config.split_k * config.cluster_k, (config.cluster_m, config.cluster_n)
    product = Launch(
        CudaFunction(Path(__file__).with_suffix(".cu"), "hopper_gemm", (HEADERS,), generated),
        (clusters * cluster_size,),
        (map_a, map_b, map_up, map_out, matrices(out), side, shape, schedule, args.alpha, args.beta),
        macros,
        threads=block.threads,
        shared_bytes=block.shared_bytes,
        overlap=True,
        tiling=tiling(args, config.block_m, config.block_n, splits, sharers),
    )
    return [*repack, product, *total]
