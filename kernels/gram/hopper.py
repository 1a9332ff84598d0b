"""xᵀ · x on Hopper, for 16-bit x: the dense kernel's pipeline, over the squares of the lower triangle.

A square of `block_n` belongs to one block, or to a cluster of two that load their columns once, by multicast. Every
chunk of output is stored twice, the second time transposed. Triangular x and split sums are left to triangle.py.
"""

from pathlib import Path

from workbench.core import Config, CudaFunction, Launch, Machine, Problem, Space, cdiv, kernel
from workbench.ops.gram import GramArgs

from ..common.hopper_block import Tile, plan_block
from ..common.hopper_operands import GROUP_ROWS, operand_map, output_map
from ..common.operands import HEADERS, batch_steps, grid, matrices, require
from ..common.repack import Repacker
from ..common.wgmma import instruction_header
from . import shared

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
    return shared.declines(problem, machine) or "it does not skip a triangle of x" * bool(problem.options)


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
    cluster, squares = side // rows, cdiv(problem.n, side)
    down, across = squares - squares // 2, squares // 2 * 2 + 1
    units = problem.batch * down * across
    grid(2 * units * cluster)  # the kernel counts units in 32 bits, one stride past the last

    map_a, a_bytes = operand_map(view, k_major, rows, DEPTH, 1)
    map_b, b_bytes = operand_map(view, k_major, side, DEPTH, cluster)
    map_out, output_macros = output_map(args.out, block.chunk_cols)
    map_mirror, mirror_macros = output_map(args.out.mT, block.chunk_cols)
    macros = {
        "ELEMENT": problem.x,
        "SIDE": side,
        "CLUSTER": cluster,
        "TILE_K": DEPTH,
        "STAGES": config.stages,
        "K_MAJOR": k_major,
        "THREADS": block.threads,
        "MIRROR_TRANSPOSED": mirror_macros["OUT_TRANSPOSED"],
        **{name.upper(): value for name, value in block._asdict().items()},
        **output_macros,
    }
    outer, inner = args.x.shape[:2]
    shape = problem.n, a_bytes + b_bytes, *batch_steps(view)
    schedule = units, down, across, inner, outer, 1, cdiv(problem.m, DEPTH), min(down, GROUP_ROWS // side)
    generated = (instruction_header(problem.x, problem.x, side),)
    product = Launch(
        CudaFunction(Path(__file__).with_suffix(".cu"), "hopper_gram", (HEADERS,), generated),
        (min(units, args.machine.sms * block.per_sm // cluster) * cluster,),
        (map_a, map_b, map_out, map_mirror, matrices(args.out), matrices(args.out.mT), shape, schedule),
        macros,
        threads=block.threads,
        shared_bytes=block.shared_bytes,
        overlap=True,
        tiling=shared.tiling(problem, rows, side, sharers=cluster),
    )
    return [*repacker.launches(), product]
