"""Native packing and unpacking of narrow codes, written from the tables in formats/packing.py.

With no compiler, that module does the work.
"""

from functools import cache

import torch

from workbench.backends.cpp.caller import call
from workbench.backends.cpp.compiler import lack
from workbench.core import CppFunction, Launch
from workbench.core.machine import machine_of
from workbench.formats import packing
from workbench.formats.packing import Layout

from .isa import widest
from .sources import header


def unit_functions(bits: int, layout: Layout) -> str:
    """`pack_unit` and `unpack_unit`, for 32 unsigned codes."""
    into_bytes: list[list[str]] = [[] for _ in range(4 * bits)]
    into_codes: list[list[str]] = [[] for _ in range(packing.UNIT)]
    for code, pieces in enumerate(layout(bits)):
        for byte, start, width, place in pieces:
            into_bytes[byte].append(f"(from[{code}] >> {place} & {2**width - 1}) << {start}")
            into_codes[code].append(f"(from[{byte}] >> {start} & {2**width - 1}) << {place}")
    lines = [f"constexpr int BITS = {bits};"]
    for name, targets in (("pack_unit", into_bytes), ("unpack_unit", into_codes)):
        lines.append(f"INLINE void {name}(const u8* __restrict from, u8* __restrict to) {{")
        lines += [*(f"  to[{index}] = {' | '.join(terms)};" for index, terms in enumerate(targets)), "}"]
    return "\n".join([*lines, header("rows.h")])


@cache
def _function(bits: int, layout: Layout) -> CppFunction:
    source = "\n".join([header("numbers.h"), unit_functions(bits, layout), header("codes.h")])
    return CppFunction("convert", source, widest(machine_of("cpu")).flags)


def _convert(codes: torch.Tensor, packed: torch.Tensor, bits: int, layout: Layout, unpacking: bool) -> None:
    args = codes, packed, codes.shape[:-1].numel(), codes.shape[-1], packing.offset(bits, codes.dtype), unpacking
    call(Launch(_function(bits, layout), (), args))


def pack(codes: torch.Tensor, bits: int, layout: Layout) -> torch.Tensor:
    if lack():
        return packing.pack(codes, bits, layout)
    packed = codes.new_empty((*codes.shape[:-1], packing.row_bytes(codes.shape[-1], bits)), dtype=torch.uint8)
    _convert(codes.contiguous(), packed, bits, layout, False)
    return packed


def unpack(packed: torch.Tensor, bits: int, length: int, dtype: torch.dtype, layout: Layout) -> torch.Tensor:
    if lack():
        return packing.unpack(packed, bits, length, dtype, layout)
    codes = packed.new_empty((*packed.shape[:-1], length), dtype=dtype)
    _convert(codes, packed[..., : packing.row_bytes(length, bits)].contiguous(), bits, layout, True)
    return codes
