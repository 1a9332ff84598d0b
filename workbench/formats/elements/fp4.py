"""OCP's 4-bit float. Its codes are its bit patterns."""

import math
from typing import Any

import torch

from ..element import Element

VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class _Fp4(Element):
    last_step = VALUES[-1] - VALUES[-2]

    def encode(self, scaled: torch.Tensor, zeros: torch.Tensor | None = None, most: Any = math.inf) -> torch.Tensor:
        size, codes = scaled.abs(), scaled.signbit().to(torch.uint8) * 8
        for code in range(1, 8):
            halfway = (VALUES[code - 1] + VALUES[code]) / 2
            codes += (size > halfway) if code % 2 else (size >= halfway)  # a tie goes to the even code
        return codes

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        # By arithmetic: a table's copy to the GPU cannot be captured in a graph.
        index = (codes & 7).float()
        size = index / 2 + (index - 4).relu() / 2 + (index - 6).relu()
        return torch.where(codes >= 8, -size, size)


E2M1 = _Fp4("e2m1", torch.uint8, 4, VALUES[-1], standalone=False)
