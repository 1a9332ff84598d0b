"""What both quantize kernels ask of a problem."""

from typing import Any

import torch

from workbench.core import Machine, Problem
from workbench.ops.quantize import ScalingArgs, format_of

CODES = ("e4m3", "e5m2", "int8")


def declines(problem: Problem, machine: Machine) -> str:
    if machine.arch < 89 and not format_of(problem).is_integer:
        return f"FP8 needs a GPU of sm_89 or later, and this is sm_{machine.arch}"
    return ""


def with_batch_axes(args: ScalingArgs) -> ScalingArgs:
    tensors = {name: value for name, value in args._asdict().items() if isinstance(value, torch.Tensor)}
    wide: dict[str, Any] = {name: tensor[(None,) * (4 - tensor.dim())] for name, tensor in tensors.items()}
    return args._replace(**wide)
