"""An Element: how a code becomes a number, and back."""

import math
from dataclasses import dataclass
from typing import Any

import torch

ELEMENTS: dict[str, "Element"] = {}  # by name; `elements/` fills it


@dataclass(frozen=True, eq=False, repr=False)
class Element:
    """As it stands, a float that torch has a dtype for. Any other overrides `encode`, `decode` and `last_step`."""

    name: str
    dtype: torch.dtype  # of an unpacked code
    bits: int  # codes of fewer than 8 are stored packed
    largest: float = 0.0  # of a symmetric code; 0 if it needs no scale
    aliases: tuple[str, ...] = ()
    usual_blocks: tuple[str, ...] = ("g128",)  # with which a precision study shows it, unasked
    standalone: bool = True  # else it is only a part of a preset, or for ops that name it
    native: bool = False  # quantized, and yet a dtype that tensor cores take
    least_arch: int = 0  # of the GPUs that can convert it
    nan_code: int | None = None  # without one, a block's scale becomes NaN instead

    is_integer = False

    def encode(self, scaled: torch.Tensor, zeros: torch.Tensor | None = None, most: Any = math.inf) -> torch.Tensor:
        """The nearest codes, saturating. Integers may have zero points, and lie at `most` so many steps from them."""
        # Clamped first: whether torch's cast saturates depends on its version.
        return scaled.clamp(-self.largest, self.largest).to(self.dtype)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """In fp32."""
        return codes.float()

    @property
    def last_step(self) -> float:
        """Between its two largest values."""
        return float(2 ** int(math.log2(self.largest)) * torch.finfo(self.dtype).eps)

    def clips(self, scaled: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
        """Where a wider range would have given another code."""
        return scaled.abs() > self.largest + self.last_step / 2

    def every_code(self) -> torch.Tensor:
        """Of its finite values: what the tests go through."""
        codes = torch.arange(2**self.bits).to(torch.uint8).view(self.dtype)
        return codes[self.decode(codes).isfinite()]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered, (self.name,)


def _registered(name: str) -> Element:
    return ELEMENTS[name]
