"""xᵀ · x on Hopper, for 16-bit x: the dense kernel's loader, over the squares of the lower triangle.

A square of `block_n` belongs to one block, or to a cluster of two that load their columns once, by multicast. Every
chunk of output is stored twice, the second time transposed. Where squares are too few to fill the card, a cluster of
`cluster_k` splits x's rows. Triangular x, and more splits than a cluster can hold, are left to triangle.py.
"""

from pathlib import Path

from workbench.core import Config, Launch, Machine, Problem, Space, cdiv, kernel
from workbench.formats import parse
from workbench.ops.gram import GramArgs

from ..common.cost_model import clusters_at_once, soft_max
from ..common.operands import matrices, require
from ..common.repack import Repacker
from ..common.sm90.block import Tile, plan_block
from ..common.sm90.direct_loader import Direct, direct_loader
from ..common.sm90.shell import shell_launch
from ..common.tiles.parts import Geometry, Part, output_map
from . import shared

SOURCE = Path(__file__).with_suffix(".cu")
DEPTH = 64
ROWS = {256: 128, 192: 192, 128: 128, 64: 64}  # of a block, by the square's side
STAGES = {256: (4, 3), 192: (4, 3), 128: (6, 5, 3), 64: (12, 6)}
SPLITS = {128: (2, 3, 4), 64: (2, 3, 4, 6, 8)}  # by a cluster, and in the most stages


def _tile(config: Config) -> Tile:
    return Tile(config.block_m, config.block_n, config.block_n, out_width=2, promoted=False)


def estimate(problem: Problem, machine: Machine, config: Config) -> float:
    """From clocks fitted on an H100. A step is bound by the tensor cores, by a load's latency, or by all SMs' loads."""
    area, parts, lines = config.block_m * config.block_n, config.cluster_k, 2 * config.block_m
    cluster = config.block_n // config.block_m * parts
    squares = shared.count_tiles(problem, config.block_n, config.block_n)
    waves = cdiv(squares, clusters_at_once(cluster, machine.sms))
    together = min(waves, plan_block(_tile(config), config.stages, 2 * DEPTH).per_sm)
    busy_share = min(1, squares * cluster / waves / machine.sms * (1.5 if cluster > 3 else 1))  # those crowd some GPCs
    step = soft_max(4, area / 32, 1280 / config.stages / together, lines * 1.06, lines * 2.91 * busy_share)
    after = 0.0416 * area / parts + (parts > 1) * (318 + 0.237 * area)
    return 1.82 + waves * (cdiv(problem.m, DEPTH * parts) * step + after / together) / shared.CLOCKS_PER_US


def space(problem: Problem, machine: Machine) -> Space:
    configs = []
    for side, rows in ROWS.items():
        squares = shared.count_tiles(problem, side, side)
        splits = [each for each in SPLITS.get(side, ()) if squares * each <= machine.sms and problem.m >= 128 * each]
        depths = [(stages, 1) for stages in STAGES[side]] + [(STAGES[side][0], each) for each in splits]
        configs += [Config(block_m=rows, block_n=side, stages=stages, cluster_k=parts) for stages, parts in depths]
    return Space.of(sorted(configs, key=lambda config: estimate(problem, machine, config)))


def _declines(problem: Problem, machine: Machine) -> str:
    return shared.declines(problem, machine) or ("it does not skip a triangle of x" if problem.options else "")


@kernel(
    "gram",
    space,
    formats=("bf16", "fp16"),
    archs=(90,),
    needs="an sm_90 GPU",
    priority=10,
    declines=_declines,
    estimate=estimate,
)
def cuda_gram(problem: Problem, args: GramArgs, config: Config) -> list[Launch]:
    require(config, block_n=tuple(ROWS), stages=range(2, 14))
    require(config, block_m=(ROWS[config.block_n],), cluster_k=(1, *SPLITS.get(config.block_n, ())))
    repacker, rows, side = Repacker(args.machine), config.block_m, config.block_n
    view, k_major = shared.tma_view(args.x, repacker)
    tile, squares = _tile(config), cdiv(problem.n, side)
    block = plan_block(tile, config.stages, 2 * DEPTH, config.cluster_k)
    geometry = Geometry(rows, side, DEPTH, config.stages, cluster_rows=side // rows, cluster_k=config.cluster_k)
    x = Direct(view, k_major, parse(problem.x))
    tensor_map, macros = output_map(args.out, block.chunk_cols)
    mirror_map, mirror_macros = output_map(args.out.mT, block.chunk_cols)
    mirror = Part(
        {"map": tensor_map, "mirror_map": mirror_map, "out": matrices(args.out), "mirrored": matrices(args.out.mT)},
        macros | {"MIRROR_TRANSPOSED": mirror_macros["OUT_TRANSPOSED"]},
    )
    product = shell_launch(
        SOURCE,
        "hopper_gram",
        geometry,
        block,
        direct_loader(geometry, x, x),
        mirror,
        shape=(*args.out.shape, problem.m),
        units=(squares - squares // 2, squares // 2 * 2 + 1),
        machine=args.machine,
        tiling=shared.tiling(problem, rows, side, config.cluster_k, geometry.cluster_rows),
    )
    return [*repacker.launches(), product]
