"""xᵀ · x on Hopper, for 16-bit x: the dense kernel's loader, over the squares of the lower triangle.

A square of `block_n` belongs to one block, or to a cluster of two that load their columns once, by multicast. Every
chunk of output is stored twice, the second time transposed. Triangular x and split sums are left to triangle.py.
"""

from pathlib import Path

from workbench.core import Config, Launch, Machine, Problem, Space, cdiv, kernel
from workbench.formats import parse
from workbench.ops.gram import GramArgs

from ..common.operands import matrices, require
from ..common.repack import Repacker
from ..common.sm90.block import Tile, plan_block
from ..common.sm90.direct_loader import Direct, direct_loader
from ..common.sm90.shell import shell_launch
from ..common.tiles.parts import Geometry, Part, output_map
from . import shared

SOURCE = Path(__file__).with_suffix(".cu")
DEPTH = 64
ROWS = {256: 128, 192: 192, 128: 128}  # of a block, by the square's side
OVER_TRITON = 0.9  # its time for the same tile


def estimate(problem: Problem, machine: Machine, config: Config) -> float:
    tile = {"block_m": config.block_m, "block_n": config.block_n, "block_k": DEPTH}
    return OVER_TRITON * shared.microseconds(problem, machine, Config(tile, num_stages=config.stages, split_k=1))


def space(problem: Problem, machine: Machine) -> Space:
    depths = {256: (4, 3), 192: (4, 3), 128: (6, 5, 3)}
    configs = [Config(block_m=ROWS[side], block_n=side, stages=s) for side in ROWS for s in depths[side]]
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
    require(config, block_n=tuple(ROWS), stages=range(2, 9))
    require(config, block_m=(ROWS[config.block_n],))
    repacker, rows, side = Repacker(args.machine), config.block_m, config.block_n
    view, k_major = shared.tma_view(args.x, repacker)
    block = plan_block(Tile(rows, side, side, out_width=2, promoted=False), config.stages, 2 * DEPTH)
    geometry, squares = Geometry(rows, side, DEPTH, config.stages, cluster_rows=side // rows), cdiv(problem.n, side)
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
        tiling=shared.tiling(problem, rows, side, sharers=geometry.cluster_rows),
    )
    return [*repacker.launches(), product]
