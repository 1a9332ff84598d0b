"""The fast kernel on Hopper: TMA, wgmma, specialized warps, persistent blocks, clusters.

One producer thread keeps a ring of `stages` tiles loading. One to three consumer warpgroups multiply
them, and hand their output back to TMA, which drains it during the next tile. The same loader serves 16-bit,
FP8 and int8 operands, and gated products. 16-bit operands are read in place whichever axis is contiguous;
the rest, and whatever TMA cannot address, are repacked along K.

block_m, block_n, block_k   the tile
swap                        puts N, not M, on wgmma's axis of 64 rows, so that block_m can be as small as 8
cluster_m, cluster_n        neighbouring blocks load a tile that they share once, by multicast
cluster_k                   splits K across a cluster, which adds up through shared memory
split_k                     splits K through a workspace, for more splits than a cluster can hold
"""

from pathlib import Path

from workbench.core import Config, Launch, Problem, kernel
from workbench.core.problem import PRODUCTS
from workbench.formats import parse
from workbench.formats.names import BYTES
from workbench.ops.linear import LinearArgs

from ..common.operands import four_axes, tiling, weight_blocks
from ..common.repack import tma_operands
from ..common.sm90.block import plan_block
from ..common.sm90.direct_loader import Direct, direct_loader
from ..common.sm90.shell import shell_launch
from ..common.split_k import split_k
from ..common.tiles.parts import Geometry, fused_epilogue
from ..common.tma import check_extents
from .hopper_knobs import checked_tile, declines
from .hopper_model import estimate
from .hopper_space import space

SOURCE = Path(__file__).with_suffix(".cu")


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
    width = args.x.element_size()
    views, repack = tma_operands(args, transposed_too=width == 2 and not problem.gated)
    (outer, inner, m, k), n = args.x.shape, args.out.shape[-1]
    args, total = split_k(args, config.split_k)
    x = Direct(*views[0], parse(problem.x), args.x_scales)
    weight = Direct(*views[1], weight_blocks(problem, args), args.weight_scales)
    up = Direct(*views[2], weight.form, args.up_scales) if problem.gated else None

    # From here on there are only the kernel's rows and columns.
    order, sharers = -1 if config.swap else 1, (config.cluster_m, config.cluster_n)
    (a, b), (rows, cols), (cluster_rows, cluster_cols) = (x, weight)[::order], (m, n)[::order], sharers[::order]
    tile = tile._replace(cols_k_major=b.k_major)
    block = plan_block(tile, config.stages, config.block_k * width, config.cluster_k)
    geometry = Geometry(
        tile.rows, tile.out_cols, config.block_k, config.stages, cluster_rows, cluster_cols, config.cluster_k
    )
    product = shell_launch(
        SOURCE,
        "hopper_gemm",
        geometry,
        block,
        direct_loader(geometry, a, b, up, problem.promoted, config.split_k),
        fused_epilogue(args, block.chunk_cols, transposed=bool(config.swap)),
        shape=(outer, inner, rows, cols, k),
        units=geometry.units(rows, cols),
        splits=config.split_k,
        machine=args.machine,
        tiling=tiling(args, config.block_m, config.block_n, config.split_k * config.cluster_k, sharers),
    )
    return [*repack, product, *total]
