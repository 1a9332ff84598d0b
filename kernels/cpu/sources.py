"""What the CPU kernels share on the host."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from workbench.core.problem import ACTIVATIONS
from workbench.ops.moe import CLAMPED

from ..common.operands import matrices

TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # `Type` in numbers.h
BYTE = 3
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


def constants(numbers: Mapping[str, int], types: Mapping[str, int]) -> str:
    lines = [f"constexpr int {name} = {int(value)};\n" for name, value in numbers.items()]
    return "".join(lines + [f"constexpr Type {name} = Type({value});\n" for name, value in types.items()])
