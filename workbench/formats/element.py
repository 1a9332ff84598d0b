"""An Element: how a code becomes a number, and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

ELEMENTS: dict[str, "Element"] = {}  # by name; `elements/` fills it


def constants(numbers: Sequence[float], like: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """On its device, with no wait."""
    if like.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        return torch.stack([like.new_full((), each, dtype=dtype) for each in numbers])  # a graph cannot hold the copy
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(like.device, non_blocking=True)


@dataclass(frozen=True, eq=False, repr=False)
class Element:
    """As it stands, a float that needs no scale. One that is quantized defines `encode` and `decode`."""

    name: str
    dtype: torch.dtype  # of an unpacked code
    bits: int  # codes of fewer than 8 are stored packed
    largest: float = 0.0  # of a symmetric code; 0 if it needs no scale
    aliases: tuple[str, ...] = ()
    usual_blocks: tuple[str, ...] = ("g128",)  # with which a precision study shows it, unasked
    standalone: bool = True  # else it is only for ops that name it
    native: bool = False  # quantized, and yet a dtype that tensor cores take
    least_arch: int = 0  # of the GPUs that can convert it
    nan_code: int | None = None  # without one, a block's scale becomes NaN instead

    is_integer = False

    def span(self, may_clip: bool = True) -> tuple[float, float]:
        """The magnitudes to which a block's greatest value, and its least, may be scaled."""
        return self.largest, self.largest

    def encode(self, scaled: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
        """The nearest codes, saturating. Only integers have zero points."""
        raise NotImplementedError

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """In fp32."""
        raise NotImplementedError

    def rising(self) -> Sequence[float]:
        """Its finite values."""
        return sorted(set(self.decode(self.every_code()).tolist()))

    def neighbours(self, scaled: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Its values at or below these, and at or above. Past its ends, `encode` saturates both."""
        rising = constants(values := self.rising(), scaled)
        within = scaled.nan_to_num(0).clamp(values[0], values[-1]).contiguous()
        return rising[torch.bucketize(within, rising, right=True) - 1], rising[torch.bucketize(within, rising)]

    def clips(self, scaled: torch.Tensor, zeros: torch.Tensor | None = None) -> torch.Tensor:
        """Where a wider range would have given another code."""
        values = self.rising()
        return (scaled < 1.5 * values[0] - values[1] / 2) | (scaled > 1.5 * values[-1] - values[-2] / 2)

    @property
    def label(self) -> str:
        """For people."""
        return self.name

    def every_code(self) -> torch.Tensor:
        """Of its finite values."""
        codes = torch.arange(2**self.bits, device="cpu").to(torch.uint8).view(self.dtype)
        return codes[self.decode(codes).isfinite()]

    def __repr__(self) -> str:
        return self.label

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered, (self.name,)


def _registered(name: str) -> Element:
    return ELEMENTS[name]
