"""What the CPU kernels share on the host."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from workbench.core import Refusal
from workbench.core.problem import ACTIVATIONS
from workbench.formats import Format
from workbench.formats.packing import offset
from workbench.ops.linear import LinearArgs
from workbench.ops.moe import CLAMPED

from ..common.operands import matrices

TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # `Type` in numbers.h
BYTE = 3
TYPES |= {torch.float8_e8m0fnu: 4, torch.float8_e4m3fn: 5}  # of scales
ACTIVATION_CODES = (*ACTIVATIONS, CLAMPED)  # `Activation` in epilogue.h


@cache
def header(name: str) -> str:
    """Pasted into the source, so that the text that a user reads is all that is compiled."""
    return (Path(__file__).parent / name).read_text(encoding="utf-8")


def _members(tensor: torch.Tensor | None) -> tuple[Any, ...]:
    if tensor is None:
        return (None,) * 6
    _, *strides = matrices(tensor[(None,) * (4 - tensor.dim())]) or ()
    return tensor, *(stride * tensor.element_size() for stride in strides), TYPES.get(tensor.dtype, BYTE)


def described(*tensors: torch.Tensor | None) -> list[Any]:
    """Each as numbers.h's `Matrices`."""
    return [member for tensor in tensors for member in _members(tensor)]


def weights_of(a: LinearArgs) -> tuple[torch.Tensor | None, ...]:
    """The members of two of epilogue.h's `Weight`."""
    if any(each is not None and each.dtype not in TYPES for each in (a.weight_scales, a.up_scales)):
        raise Refusal("the scales must be in fp32, fp16, bf16, e8m0 or e4m3")
    gate = a.weight, a.weight_scales, a.weight_zeros, a.weight_factors, a.bias
    return *gate, a.up, a.up_scales, a.up_zeros, a.up_factors, a.up_bias


@cache
def levels(form: Format) -> str:
    """The bits of the value of each stored code, or zeros if the format has no table."""
    codes = torch.arange(16, device="cpu") % 2**form.bits - offset(form.bits, form.dtype)
    words = form.element.decode(codes.to(form.dtype)).view(torch.uint32).tolist() if form.by_table else ()
    return f"constexpr u32 LEVELS[16] = {{{', '.join(map(hex, words))}}};\n"


def constants(numbers: Mapping[str, int], types: Mapping[str, int]) -> str:
    lines = [f"constexpr int {name} = {int(value)};\n" for name, value in numbers.items()]
    return "".join(lines + [f"constexpr Type {name} = Type({value});\n" for name, value in types.items()])
