"""GPTQ's plain layout: unsigned codes as a little-endian bit stream in int32 words, with no padding between codes.

`qweight` [K · bits / 32, N] runs along axis 0, and `qzeros` [groups, N · bits / 32] along axis 1.
"""

import torch
import torch.nn.functional as F

from .core import cdiv
from .core.problem import check_one_of
from .formats import packing, parse
from .functional import codes as packers
from .functional.checks import check_tensor
from .functional.qtensor import integers

__all__ = ["pack", "unpack"]

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _last(argument: str, tensor: torch.Tensor, bits: int, axis: int, dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
    check_tensor(argument, tensor, dtypes)
    check_one_of("bits", bits, (2, 3, 4, 8))
    check_one_of("axis", axis, range(-tensor.dim(), tensor.dim()))
    return tensor.movedim(axis, -1)


def pack(codes: torch.Tensor, bits: int, axis: int = 0) -> torch.Tensor:
    """`codes` from 0 to 2^bits - 1 as int32 words, along `axis`. A last word is filled with zeros."""
    rows = _last("codes", codes, bits, axis, _INTEGERS)
    packed = packers.pack(integers("codes", rows, parse(f"int{bits}/asym")), int(bits), packing.stream)
    words = packed.flatten().view(torch.int32).view(*packed.shape[:-1], packed.shape[-1] // 4)
    return words[..., : cdiv(rows.shape[-1] * int(bits), 32)].movedim(-1, axis).contiguous()


def unpack(words: torch.Tensor, bits: int, axis: int = 0, length: int | None = None) -> torch.Tensor:
    """The first `length` codes of so many `bits` along `axis`, as uint8: by default, all that the words hold."""
    rows = _last("words", words, bits, axis, (torch.int32,))
    bits = int(bits)
    held = rows.shape[-1] * 32 // bits
    if length is not None and not (isinstance(length, int) and 0 <= length <= held):
        raise ValueError(f"length is {length!r}; {rows.shape[-1]} words hold from 0 to {held} codes of {bits} bits")
    whole_units = F.pad(rows, (0, -rows.shape[-1] % bits)).contiguous()
    packed = whole_units.flatten().view(torch.uint8).view(*rows.shape[:-1], 4 * whole_units.shape[-1])
    codes = packers.unpack(packed, bits, held if length is None else length, torch.uint8, packing.stream)
    return codes.movedim(-1, axis)
