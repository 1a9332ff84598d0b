"""The fast kernel for fp16 and bf16 on Hopper: TMA, wgmma, specialized warps, persistent blocks, clusters.

One producer thread keeps a ring of `stages` tiles loading. One to three consumer warpgroups multiply
them, and hand their output back to TMA, which drains it during the next tile. Operands are read in
place whichever axis is contiguous, and repacked only if TMA cannot address them.

block_m, block_n, block_k   the tile
swap                        puts N, not M, on wgmma's axis of 64 rows, so that block_m can be as small as 8
cluster_m, cluster_n        neighbouring blocks load a tile that they share once, by multicast
cluster_k                   splits K across a cluster, which adds up through shared memory
split_k                     splits K through a workspace, for more splits than a cluster can hold
"""

from pathlib import Path
from typing import Any

import torch

from workbench.core import Config, CudaFunction, Launch, OutOfResources, Problem, Refusal, TensorMap, cdiv, kernel
from workbench.ops.linear import LinearArgs

from ..common.hopper_block import CONSUMERS, Block, inbox_bytes, plan_block, stage_bytes
from ..common.operands import HEADERS, batch_steps, four_axes, grid, matrices, require, tiling, type_name
from ..common.repack import tma_operands
from ..common.split_k import SPLITS, split_k
from ..common.tma import addressable, check_extents, storable
from ..common.wgmma import instruction_header
from .hopper_model import estimate
from .hopper_space import space

MAX_CLUSTER = 8
GROUP_ROWS = 2048  # of tiles walked together: a wave of the largest tiles is then about square


def _check(config: Config) -> None:
    require(config, swap=(0, 1), block_k=(64, 128, 256), stages=range(2, 33), split_k=SPLITS)
    require(config, cluster_m=(1, 2, 4), cluster_n=(1, 2, 4), cluster_k=range(1, MAX_CLUSTER + 1))
    rows, cols, sharers = ("block_n", "block_m", "cluster_n") if config.swap else ("block_m", "block_n", "cluster_m")
    require(config, **{rows: CONSUMERS, cols: range(8 * config[sharers], 257, 8 * config[sharers])})
    if (size := config.cluster_m * config.cluster_n * config.cluster_k) > MAX_CLUSTER:
        raise Refusal(f"the cluster has {size} blocks, and {MAX_CLUSTER} is the most")


def _access(addend: torch.Tensor | None) -> str:
    """The cheapest `Access` that reads this bias or residual rightly."""
    if addend is None:
        return "absent"
    _, outer, inner, row, col = matrices(addend) or ()
    if outer == inner == 0 and 0 in (row, col):
        return "per_col" if row == 0 else "per_row"
    even = (addend.data_ptr() // addend.element_size(), outer, inner, row, addend.shape[-1])
    return "pairs" if col == 1 and not any(count % 2 for count in even) else "any"


def _operand_map(view: torch.Tensor, k_major: bool, extent: int, depth: int, sharers: int) -> tuple[TensorMap, int]:
    """The map, and the bytes that it brings into a stage."""
    if not k_major:
        return TensorMap(view, (1, 1, depth // sharers, 64), swizzle=128), cdiv(extent, 64) * 128 * depth
    if sharers == 1:
        # TMA is slow to fill missing rows with zeros. Stale rows will do: they reach only outputs never stored.
        extent = min(extent, view.shape[-2])
    return TensorMap(view, (1, 1, extent // sharers, 64), swizzle=128), extent * 2 * depth


def _output(out: torch.Tensor, block: Block) -> tuple[TensorMap | None, dict[str, Any]]:
    """How chunks reach `out`: along which axis, and by TMA if it can."""
    *_, row_stride, col_stride = out.stride()
    view = storable(out)
    transposed = view is None and (addressable(out.mT) is not None or row_stride < col_stride)
    if transposed:
        view = storable(out.mT)
    box = (block.chunk_cols, 16) if transposed else (16, block.chunk_cols)
    line_bytes = box[1] * out.element_size()
    tensor_map = None if view is None else TensorMap(view, (1, 1, *box), swizzle=line_bytes * (line_bytes > 16))
    return tensor_map, {"OUT": type_name(out), "OUT_TRANSPOSED": transposed, "OUT_BY_TMA": view is not None}


@kernel("linear", space, formats=("fp16", "bf16"), archs=(90,), needs="an sm_90 GPU", priority=30, estimate=estimate)
def cuda_hopper(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    _check(config)
    check_extents(args)
    args = four_axes(args)
    outer, inner, _, k = args.x.shape
    operands, repack = tma_operands(args, transposed_too=True)
    args, total = split_k(args, config.split_k)

    # From here on there are only the kernel's rows and columns.
    order = -1 if config.swap else 1
    (a, a_k_major), (b, b_k_major) = operands[::order]
    tile_rows, tile_cols = (config.block_m, config.block_n)[::order]
    cluster_rows, cluster_cols = (config.cluster_m, config.cluster_n)[::order]
    out, bias, residual = (t.mT if t is not None and config.swap else t for t in (args.out, args.bias, args.residual))
    assert out is not None
    rows, cols = out.shape[-2:]

    stage = stage_bytes(tile_rows, tile_cols, config.block_k, b_k_major)
    block = plan_block(tile_rows, tile_cols, config.stages, stage, out.element_size())
    if (inbox := inbox_bytes(tile_rows, tile_cols, config.cluster_k)) > config.stages * stage:
        raise OutOfResources(f"the cluster's partial sums need {inbox:,} bytes, more than its stages hold")

    unit_rows, unit_cols = cdiv(rows, tile_rows * cluster_rows), cdiv(cols, tile_cols * cluster_cols)
    units = unit_rows * unit_cols * inner * outer * config.split_k
    cluster_size = cluster_rows * cluster_cols * config.cluster_k
    grid(2 * units * cluster_size)  # the kernel counts units in 32 bits, one stride past the last
    # A cluster that splits K reuses its stages for the sum, so it cannot run on into a next unit.
    clusters = units if config.cluster_k > 1 else min(units, args.machine.sms * block.per_sm // cluster_size)
    group = min(unit_rows, cdiv(GROUP_ROWS, tile_rows * cluster_rows))

    map_a, a_bytes = _operand_map(a, a_k_major, tile_rows, config.block_k, cluster_cols)
    map_b, b_bytes = _operand_map(b, b_k_major, tile_cols, config.block_k, cluster_rows)
    map_out, output_macros = _output(out, block)
    macros = {
        "ELEMENT": problem.x,
        "TILE_ROWS": tile_rows,
        "TILE_COLS": tile_cols,
        "TILE_K": config.block_k,
        "STAGES": config.stages,
        "CLUSTER_ROWS": cluster_rows,
        "CLUSTER_COLS": cluster_cols,
        "CLUSTER_K": config.cluster_k,
        "A_K_MAJOR": a_k_major,
        "B_K_MAJOR": b_k_major,
        "CONSUMERS": block.consumers,
        "THREADS": block.threads,
        "BLOCKS_PER_SM": block.per_sm,
        "PRODUCER_REGISTERS": block.producer_registers,
        "CONSUMER_REGISTERS": block.consumer_registers,
        "CHUNK_COLS": block.chunk_cols,
        "CHUNK_SLOTS": block.chunk_slots,
        "SHARED_BYTES": block.shared_bytes,
        "BIAS": type_name(bias),
        "BIAS_ACCESS": _access(bias),
        "RESIDUAL": type_name(residual),
        "RESIDUAL_ACCESS": _access(residual),
        "ACTIVATION": args.activation or "none",
        **output_macros,
    }
    generated = (instruction_header(problem.x, tile_cols),)
    product = Launch(
        CudaFunction(Path(__file__).with_suffix(".cu"), "hopper_gemm", (HEADERS,), generated),
        (clusters * cluster_size,),
        (
            map_a,
            map_b,
            map_out,
            *map(matrices, (out, bias, residual)),
            (rows, cols, a_bytes + b_bytes, *batch_steps(a, b)),
            (units, unit_rows, unit_cols, inner, outer, config.split_k, cdiv(k, config.block_k), group),
            args.alpha,
            args.beta,
        ),
        macros,
        threads=block.threads,
        shared_bytes=block.shared_bytes,
        overlap=True,
        tiling=tiling(
            args,
            config.block_m,
            config.block_n,
            config.split_k * config.cluster_k,
            (config.cluster_m, config.cluster_n),
        ),
    )
    return [*repack, product, *total]
