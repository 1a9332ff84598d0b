"""A CUDA kernel that quantizes or dequantizes rows, or groups along rows, reading each value once.

A team of threads holds a whole group in registers, `loads` vectors of eight each, and finds its largest magnitude
with shuffles. Small teams share a block. It takes matrices whose rows are contiguous and aligned; the Triton kernel
beside it takes the rest.
"""

from pathlib import Path

import triton

from workbench.core import Config, CudaFunction, Launch, Machine, Problem, Refusal, Space, cdiv
from workbench.ops.quantize import ScalingArgs, format_of

from ..common.operands import HEADERS, check_chip, grid, matrices, require
from .shared import EACH, code_macros, quantizer, with_batch_axes

FUNCTION = CudaFunction(Path(__file__).with_suffix(".cu"), "convert_groups", HEADERS)
LOADS = (1, 2, 4, 8)
MOST_THREADS = 1024


def _width(problem: Problem) -> int:
    return min(format_of(problem).block_cols or problem.k, problem.k)


def _declines(problem: Problem, machine: Machine) -> str:
    width = _width(problem)
    if format_of(problem).block_rows != 1 or problem.batch > 1:
        return "cuda_groups takes one matrix, with a scale for each row or each group along a row"
    if width % EACH or problem.k % EACH or width > 4 * EACH * MOST_THREADS or problem.m * problem.k >= 2**34:
        return f"K is {problem.k} and the group {width}; cuda_groups takes multiples of 8, in groups up to 32,768"
    return check_chip(problem, machine)


def _space(problem: Problem, machine: Machine) -> Space:
    """Few values are spread over many threads, for latency; many are loaded four at a time, for bandwidth."""
    few = problem.m * problem.k < 4096 * machine.sms * 2
    loads = [each for each in (LOADS if few else (4, 2, 8, 1)) if _width(problem) <= each * EACH * MOST_THREADS]
    return Space(loads=loads, threads=[128, 256, 64])


@quantizer(("quantize", "dequantize"), _space, priority=20, declines=_declines)
def cuda_groups(problem: Problem, args: ScalingArgs, config: Config) -> list[Launch]:
    require(config, loads=LOADS, threads=(32, 64, 128, 256, 512, 1024))
    args, width = with_batch_axes(args), _width(problem)
    rows, k = args.x.shape[-2:]
    for tensor in (args.x, args.out):
        if tensor.stride(-1) != 1 or tensor.data_ptr() % 16 or (rows > 1 and tensor.stride(-2) % EACH):
            raise Refusal("cuda_groups needs rows that are contiguous, and start on multiples of eight elements")
    team = triton.next_power_of_2(cdiv(width, config.loads * EACH))
    if team > MOST_THREADS or k >= 2**30:
        raise Refusal(f"a group of {width} would need {team} threads; give more loads")
    threads, per_row = team if team > 32 else config.threads, cdiv(k, width)
    macros = code_macros(problem, args) | {
        "QUANTIZE": problem.op == "quantize",
        "TEAM": team,
        "LOADS": cdiv(width, team * EACH),
        "THREADS": threads,
    }
    values = (*map(matrices, (args.x, args.out, args.scales, args.given)), rows, k, width, per_row, args.options.floor)
    blocks = grid(cdiv(rows * per_row * team, threads))
    return [Launch(FUNCTION, blocks, values, macros, threads=threads, overlap=args.machine.arch >= 90)]
