"""Integers: signed, or unsigned beside a zero point."""

import math
from typing import Any

import torch

from ..element import Element


class _Integer(Element):
    is_integer = True
    last_step = 1.0

    def _range(self, unsigned: bool) -> tuple[int, int]:
        lowest = 0 if unsigned else -(2 ** (self.bits - 1))
        return lowest, lowest + 2**self.bits - 1

    def encode(self, scaled: torch.Tensor, zeros: torch.Tensor | None = None, most: Any = math.inf) -> torch.Tensor:
        steps = scaled.nan_to_num(0).round().clamp(-most, most)
        if zeros is None:
            return steps.clamp(*self._range(False)).to(torch.int8)
        return (steps + zeros).clamp(*self._range(True)).to(torch.uint8)

    def clips(self, scaled: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
        codes, (lowest, highest) = scaled.round() + (0 if zeros is None else zeros), self._range(zeros is not None)
        return (codes < lowest) | (codes > highest)

    def every_code(self) -> torch.Tensor:
        lowest, highest = self._range(False)
        return torch.arange(lowest, highest + 1).to(torch.int8)


INT8 = _Integer("int8", torch.int8, 8, 127, native=True, usual_blocks=("row",))
INT4 = _Integer("int4", torch.int8, 4, 7)
INT3 = _Integer("int3", torch.int8, 3, 3, usual_blocks=())
INT2 = _Integer("int2", torch.int8, 2, 1, usual_blocks=())
