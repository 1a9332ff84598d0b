"""A short CUDA kernel for any card from sm_75 on, and the one to read first.

A block copies a tile of each operand to shared memory, and each thread sums a small tile of the output
in registers. It uses no tensor cores and no asynchronous copies, and takes any strides and any dtype.
"""

from pathlib import Path

from workbench.core import Config, CudaFunction, Launch, OutOfResources, Problem, Space, kernel
from workbench.ops.linear import LinearArgs

from ..common.operands import HEADERS, four_axes, grid, matrices, require, tiling, type_name

FUNCTION = CudaFunction(Path(__file__).with_suffix(".cu"), "tiled_gemm", HEADERS)
STATIC_SHARED_BYTES = 48 * 1024
SPACE = Space(block_m=[64, 128, 16], block_n=[64, 128], block_k=[16, 32])


@kernel("linear", SPACE, archs=range(75, 1000), needs="a GPU of sm_75 or later")
def cuda_tiled(problem: Problem, args: LinearArgs, config: Config) -> list[Launch]:
    require(config, block_m=range(16, 257, 16), block_n=range(16, 257, 16), block_k=range(8, 129, 8))
    if (needed := 4 * config.block_k * (config.block_m + config.block_n + 2)) > STATIC_SHARED_BYTES:
        raise OutOfResources(f"it needs {needed:,} bytes of shared memory, and can declare {STATIC_SHARED_BYTES:,}")
    args = four_axes(args)
    _, inner, m, n = args.out.shape
    tiles = tiling(args, config.block_m, config.block_n)
    macros = {
        "ELEMENT": type_name(args.x),
        "OUT": type_name(args.out),
        "BIAS": type_name(args.bias),
        "RESIDUAL": type_name(args.residual),
        "ACTIVATION": args.activation or "none",
        **{knob.upper(): config[knob] for knob in SPACE.knobs},
    }
    operands = map(matrices, (args.x, args.weight, args.out, args.bias, args.residual))
    values = (*operands, m, n, args.x.shape[-1], inner, args.alpha, args.beta)
    return [Launch(FUNCTION, grid(tiles.tiles), values, macros, threads=256, tiling=tiles)]
