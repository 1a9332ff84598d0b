"""What the quantize kernels share on the host."""

from functools import partial
from typing import Any

import torch

from workbench.core import Machine, Problem, kernel
from workbench.ops.quantize import ScalingArgs, format_of

from ..common.operands import type_name

EACH = 8  # values in one load of the CUDA kernels

quantizer = partial(kernel, formats=("e4m3", "e5m2", "int8"), archs=range(80, 1000), needs="a GPU of sm_80 or later")


def declines(problem: Problem, machine: Machine) -> str:
    if machine.arch < 89 and not format_of(problem).is_integer:
        return f"FP8 needs a GPU of sm_89 or later, and this is sm_{machine.arch}"
    return ""


def with_batch_axes(args: ScalingArgs) -> ScalingArgs:
    tensors = {name: value for name, value in args._asdict().items() if isinstance(value, torch.Tensor)}
    wide: dict[str, Any] = {name: tensor[(None,) * (4 - tensor.dim())] for name, tensor in tensors.items()}
    return args._replace(**wide)


def code_macros(problem: Problem, args: ScalingArgs) -> dict[str, Any]:
    """For codes.cuh."""
    form = format_of(problem)
    return {
        "WIDE": type_name(args.x if problem.op == "quantize" else args.out),
        "CODE": form.element,
        "SCALE": type_name(args.scales),
        "INTEGER": form.is_integer,
        "LARGEST": f"{form.largest:.1f}f",
        "GIVEN": args.given is not None,
        "SATURATE": args.rule.saturate_infinity,
    }
