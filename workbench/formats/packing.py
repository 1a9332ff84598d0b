"""How codes of fewer than 8 bits are packed along the last axis: 32 codes in `bits` words, with no padding between.

Two layouts say where each code's bits go. `lanes` is what a QTensor holds: byte b of every word belongs to the
codes 4j + b, so one shift and one mask decode four neighbours at once. `stream` is GPTQ's: a little-endian bit stream.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .names import Format

UNIT = 32


class Field(NamedTuple):
    """`width` bits of a code, from its bit `place` up, lie in a word or byte from bit `start` up."""

    holder: int
    start: int
    width: int
    place: int


Layout = Callable[[int], list[list[Field]]]  # from the bits to each code's fields, by byte


def fields(bits: int) -> list[list[Field]]:
    """The lanes layout, by word, for each j."""
    per_byte = 8 // bits
    whole = [[Field(j // per_byte, j % per_byte * bits, bits, 0)] for j in range(per_byte * bits)]
    # Each code that is left starts in the spare bits of one word, and ends in single bits of the words after those.
    used, left = per_byte * bits, 8 - len(whole)
    singles = iter([(word, start) for word in range(left, bits) for start in range(used, 8)])
    return whole + [
        [Field(word, used, 8 - used, 0), *(Field(*next(singles), 1, place) for place in range(8 - used, bits))]
        for word in range(left)
    ]


def lanes(bits: int) -> list[list[Field]]:
    by_word = fields(bits)
    return [[Field(4 * f[0] + code % 4, *f[1:]) for f in by_word[code // 4]] for code in range(UNIT)]


def stream(bits: int) -> list[list[Field]]:
    found = []
    for code in range(UNIT):
        byte, start = divmod(code * bits, 8)
        width = min(bits, 8 - start)
        found.append([Field(byte, start, width, 0), *[Field(byte + 1, 0, bits - width, width)] * (width < bits)])
    return found


def row_bytes(length: int, bits: int) -> int:
    return (length + UNIT - 1) // UNIT * 4 * bits


def offset(bits: int, dtype: torch.dtype) -> int:
    """What signed codes are raised by, to be stored."""
    return 2 ** (bits - 1) if dtype == torch.int8 else 0


def pack(codes: torch.Tensor, bits: int, layout: Layout = lanes) -> torch.Tensor:
    length = codes.shape[-1]
    raised = codes.view(torch.uint8) + offset(bits, codes.dtype)
    units = F.pad(raised, (0, -length % UNIT)).unflatten(-1, ((length + UNIT - 1) // UNIT, UNIT))
    packed = units.new_zeros((*units.shape[:-1], 4 * bits))
    for code, pieces in enumerate(layout(bits)):
        for byte, start, width, place in pieces:
            packed[..., byte] |= (units[..., code] >> place & 2**width - 1) << start
    return packed.flatten(-2)


def unpack(packed: torch.Tensor, bits: int, length: int, dtype: torch.dtype, layout: Layout = lanes) -> torch.Tensor:
    units = packed.unflatten(-1, (packed.shape[-1] // (4 * bits), 4 * bits))
    codes = units.new_zeros((*units.shape[:-1], UNIT))
    for code, pieces in enumerate(layout(bits)):
        for byte, start, width, place in pieces:
            codes[..., code] |= (units[..., byte] >> start & 2**width - 1) << place
    return (codes.flatten(-2)[..., :length] - offset(bits, dtype)).view(dtype)


def stored(codes: torch.Tensor, form: Format) -> torch.Tensor:
    """As a QTensor holds them, and kernels take them."""
    return pack(codes, form.bits) if form.bits < 8 else codes


def restored(held: torch.Tensor, form: Format, length: int) -> torch.Tensor:
    return unpack(held, form.bits, length, form.dtype) if form.bits < 8 else held


def empty(shape: tuple[int, ...], form: Format, device: torch.device | str) -> torch.Tensor:
    """Room for the stored codes of a tensor of this shape."""
    if form.bits < 8:
        return torch.empty((*shape[:-1], row_bytes(shape[-1], form.bits)), dtype=torch.uint8, device=device)
    return torch.empty(shape, dtype=form.dtype, device=device)
