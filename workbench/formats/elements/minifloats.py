"""eXmY: a sign, X bits of exponent and Y of mantissa, in up to 8 bits. Codes are the bit patterns.

As in OCP's MX, the bias is 2^(X-1) - 1, there are subnormals, and every code is finite. The three standard types of 8
bits give up their top codes, to NaN or infinity.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ..element import Element


def _power_of_two(exponents: torch.Tensor) -> torch.Tensor:
    return (exponents + 127 << 23).view(torch.float32)


@dataclass(frozen=True, eq=False, repr=False)
class Minifloat(Element):
    """By arithmetic, and not by a table, whose copy to the GPU could not be captured in a graph."""

    mantissa: int = 0
    least_exponent: int = 0  # of a normal value

    def _exponents(self, scaled: torch.Tensor) -> torch.Tensor:
        return ((scaled.view(torch.int32) >> 23 & 255) - 127).clamp_min(self.least_exponent)

    def encode(self, scaled: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
        scaled = scaled.nan_to_num(0)  # whose sign would differ between machines
        exponents = self._exponents(size := scaled.abs().clamp_max(self.largest))
        steps = (size * _power_of_two(self.mantissa - exponents)).round().int()  # with the hidden bit
        codes = (exponents - self.least_exponent << self.mantissa) + steps
        return (codes + scaled.signbit() * 2 ** (self.bits - 1)).to(torch.uint8)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        unsigned = codes.int() & 2 ** (self.bits - 1) - 1
        binades = ((unsigned >> self.mantissa) - 1).clamp_min(0)
        size = (unsigned - (binades << self.mantissa)) * _power_of_two(binades + (self.least_exponent - self.mantissa))
        if self.nan_code is not None:
            size = size.masked_fill(size > self.largest, math.inf).masked_fill(unsigned > self._infinity, math.nan)
        return torch.where(codes >= 2 ** (self.bits - 1), -size, size)

    @property
    def _infinity(self) -> int:
        return 2 ** (self.bits - 1) - 2**self.mantissa

    def neighbours(self, scaled: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        step = _power_of_two(self._exponents(within := scaled.clamp(-self.largest, self.largest)) - self.mantissa)
        return (within / step).floor() * step, (within / step).ceil() * step


class _Fp8(Minifloat):
    """One that torch has a dtype for."""

    def encode(self, scaled: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
        # Clamped first: whether torch's cast saturates depends on its version.
        return scaled.clamp(-self.largest, self.largest).to(self.dtype)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return codes.float()


def _minifloat(exponent: int, mantissa: int, kind: type[Minifloat] = Minifloat, **traits: Any) -> Element:
    largest = (2 - 2.0**-mantissa) * 2.0 ** (2 ** (exponent - 1))
    usual = {"dtype": torch.uint8, "largest": largest, "usual_blocks": (), "least_exponent": 2 - 2 ** (exponent - 1)}
    return kind(f"e{exponent}m{mantissa}", bits=1 + exponent + mantissa, mantissa=mantissa, **usual | traits)


_FP8: dict[str, Any] = {"kind": _Fp8, "native": True, "least_arch": 89, "nan_code": 0x7F}
_E4M3: dict[str, Any] = {"aliases": ("fp8",), "usual_blocks": ("tensor", "row", "128x128")}

E4M3 = _minifloat(4, 3, dtype=torch.float8_e4m3fn, largest=448, **_FP8, **_E4M3)
E5M2 = _minifloat(5, 2, dtype=torch.float8_e5m2, largest=57344, usual_blocks=("row",), **_FP8)
E3M4 = _minifloat(3, 4, largest=15.5, nan_code=0x7F)
E2M1 = _minifloat(2, 1)
OTHERS = tuple(
    _minifloat(exponent, mantissa)
    for exponent in range(1, 8)
    for mantissa in range(8 - exponent)
    if f"e{exponent}m{mantissa}" not in (each.name for each in (E4M3, E5M2, E3M4, E2M1))
)
