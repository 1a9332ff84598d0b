"""What the quantize kernels share on the host."""

from functools import partial
from typing import Any

import torch

from workbench.core import Problem, Refusal, kernel
from workbench.formats.names import BYTES
from workbench.ops.quantize import ScalingArgs, format_of

from ..common.operands import type_name

EACH = 8  # values in one load of the CUDA kernels

quantizer = partial(kernel, formats=BYTES, archs=range(80, 1000), needs="a GPU of sm_80 or later")


def with_batch_axes(args: ScalingArgs) -> ScalingArgs:
    tensors = {name: value for name, value in args._asdict().items() if isinstance(value, torch.Tensor)}
    wide: dict[str, Any] = {name: tensor[(None,) * (4 - tensor.dim())] for name, tensor in tensors.items()}
    return args._replace(**wide)


def check_nearest(args: ScalingArgs) -> None:
    if args.draws is not None:
        raise Refusal("only triton_any_format rounds stochastically")


def code_macros(problem: Problem, args: ScalingArgs) -> dict[str, Any]:
    """For codes.cuh."""
    check_nearest(args)
    form = format_of(problem)
    return {
        "WIDE": type_name(args.x if problem.op == "quantize" else args.out),
        "CODE": form.element.name,
        "SCALE": type_name(args.scales),
        "INTEGER": form.is_integer,
        "LARGEST": f"{form.largest:.1f}f",
        "GIVEN": args.given is not None,
        "SATURATE": args.options.saturate_infinity,
    }
