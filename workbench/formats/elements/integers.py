"""Integers: signed, or unsigned beside a zero point."""

import torch

from ..element import Element


class _Integer(Element):
    is_integer = True

    def _range(self, unsigned: bool) -> tuple[int, int]:
        lowest = 0 if unsigned else -(2 ** (self.bits - 1))
        return lowest, lowest + 2**self.bits - 1

    def span(self, may_clip: bool = True) -> tuple[float, float]:
        """With its lowest code too, but for int8, whose kernels expect ±127. Two bits gain by clipping one step."""
        clipped = may_clip and self.bits == 2
        return self.largest + clipped, self.largest + clipped + (self.bits < 8)

    def encode(self, scaled: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
        steps = scaled.nan_to_num(0).round()
        if zeros is None:
            return steps.clamp(*self._range(False)).to(torch.int8)
        return (steps + zeros).clamp(*self._range(True)).to(torch.uint8)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return codes.float()

    def neighbours(self, scaled: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return scaled.floor(), scaled.ceil()

    def clips(self, scaled: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
        codes, (lowest, highest) = scaled.round() + (0 if zeros is None else zeros), self._range(zeros is not None)
        return (codes < lowest) | (codes > highest)

    def every_code(self) -> torch.Tensor:
        lowest, highest = self._range(False)
        return torch.arange(lowest, highest + 1, device="cpu").to(torch.int8)


INT8 = _Integer("int8", torch.int8, 8, 127, native=True, usual_blocks=("row",))
INT4 = _Integer("int4", torch.int8, 4, 7)
OTHERS = tuple(
    _Integer(f"int{bits}", torch.int8, bits, 2 ** (bits - 1) - 1, usual_blocks=()) for bits in (7, 6, 5, 3, 2)
)
