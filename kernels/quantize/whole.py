"""A CUDA kernel that quantizes a contiguous tensor with one scale.

The first launch leaves each block's largest magnitude in a small scratch, so nothing needs zeroing. Every block of
the second reduces those for itself, and converts its share.
"""

from pathlib import Path

import torch

from workbench.core import Config, CudaFunction, Launch, Machine, Problem, Refusal, Space, cdiv
from workbench.ops.quantize import ScalingArgs, format_of

from ..common.operands import HEADERS, check_chip, require
from .shared import EACH, code_macros, quantizer

FUNCTION = CudaFunction(Path(__file__).with_suffix(".cu"), "convert_whole", HEADERS)
THREADS = 256


def _declines(problem: Problem, machine: Machine) -> str:
    if not format_of(problem).per_tensor or problem.batch * problem.m * problem.k % EACH:
        return "cuda_whole takes one scale in all, for a multiple of eight values"
    return check_chip(problem, machine)


def _space(problem: Problem, machine: Machine) -> Space:
    few = problem.batch * problem.m * problem.k < 4 * EACH * THREADS * machine.sms
    return Space(loads=[1, 2, 4] if few else [4, 2, 8], blocks_per_sm=[4, 3, 8])


@quantizer("quantize", _space, priority=20, declines=_declines)
def cuda_whole(problem: Problem, args: ScalingArgs, config: Config) -> list[Launch]:
    require(config, loads=(1, 2, 4, 8), blocks_per_sm=range(1, 17))
    if not all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in (args.x, args.out)):
        raise Refusal("cuda_whole needs a contiguous tensor that starts on 16 bytes")
    eights = args.x.numel() // EACH
    blocks = min(cdiv(eights, THREADS * config.loads), config.blocks_per_sm * args.machine.sms)
    # A given scale needs no measuring, unless it must show the NaN that an integer cannot.
    parts = blocks * (args.given is None or format_of(problem).is_integer)
    partials = args.x.new_empty(2 * parts, dtype=torch.int32) if parts else None
    values = args.x, args.out, args.scales, args.given, partials, eights, parts, args.options.floor
    macros = code_macros(problem, args) | {"LOADS": config.loads, "THREADS": THREADS}
    return [
        Launch(
            FUNCTION, (blocks,), values, macros | {"MEASURING": first}, threads=THREADS, overlap=args.machine.arch >= 90
        )
        for first in [True] * bool(parts) + [False]
    ]
