"""What the CPU kernels share on the host."""

from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..common.operands import matrices

TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # `Type` in numbers.h
BYTE = 3


@cache
def header(name: str) -> str:
    """Pasted into the source, so that the text that a user reads is all that is compiled."""
    return (Path(__file__).parent / name).read_text(encoding="utf-8")


def described(tensor: torch.Tensor | None) -> tuple[Any, ...]:
    """A tensor of four axes as numbers.h's `Matrices`."""
    if tensor is None:
        return (None,) * 6
    _, *strides = matrices(tensor) or ()
    return tensor, *(stride * tensor.element_size() for stride in strides), TYPES.get(tensor.dtype, BYTE)
