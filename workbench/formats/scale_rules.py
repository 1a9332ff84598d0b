"""A ScaleRule: how a block's values give its scale. All arithmetic is fp32."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .element import Element

E8M0, E4M3 = torch.float8_e8m0fnu, torch.float8_e4m3fn


class ScaleOptions(NamedTuple):
    """What a format's name leaves open."""

    scale_dtype: torch.dtype = torch.float32
    floor: float = 2.0**-126  # so that a block of zeros has a scale that can divide
    saturate_infinity: bool = False


class Extremes(NamedTuple):
    """Of each block's finite values and 0."""

    above: torch.Tensor
    below: torch.Tensor  # as a magnitude
    lost: torch.Tensor  # 1 where a value is not finite

    def largest(self) -> torch.Tensor:
        return self.above.maximum(self.below)


Scales = tuple[torch.Tensor, torch.Tensor | None]  # the blocks', and any scale of those


def _divide(values: torch.Tensor, number: float) -> torch.Tensor:
    # On a GPU, torch would multiply by the reciprocal of a Python number.
    return values / values.new_full((), number)


@dataclass(frozen=True)
class ScaleRule:
    """The least scale that brings a block within the element's span; with zero points, within the codes' range."""

    dtype: torch.dtype | None = None  # of the scales, if the format names it
    has_zeros: bool = False
    may_clip: bool = True  # False where rounding must be right on average

    has_tensor_scale = False

    def _spans(self, extremes: Extremes, element: Element) -> tuple[torch.Tensor, float]:
        """The blocks', and the element's."""
        if self.has_zeros:  # halved first, since the range itself can overflow
            return extremes.above / 2 + extremes.below / 2, (2**element.bits - 1) / 2
        return extremes.largest(), element.largest

    def scales(
        self, extremes: Extremes, element: Element, options: ScaleOptions, tensor_scale: torch.Tensor | None = None
    ) -> Scales:
        if self.has_zeros:
            scales = _divide(*self._spans(extremes, element))
        else:
            above, below = element.span(self.may_clip)
            scales = _divide(extremes.above, above).maximum(_divide(extremes.below, below))
            if (whole := element.span(may_clip=False)) != (above, below):  # a value that stands out is not clipped
                lean = extremes.above - extremes.below
                scales = scales.maximum(_divide(lean, whole[0])).maximum(_divide(-lean, whole[1]))
        return scales.clamp(options.floor, torch.finfo(options.scale_dtype).max).to(options.scale_dtype), None


class _PowerOfTwo(ScaleRule):
    """OCP's: floor(log2(largest)) less the element's top exponent, read from the bits."""

    def scales(
        self, extremes: Extremes, element: Element, options: ScaleOptions, tensor_scale: torch.Tensor | None = None
    ) -> Scales:
        spans, largest = self._spans(extremes, element)
        top = math.floor(math.log2(largest / 1.5))  # a binade counts only if the element has half of it
        return ((spans.view(torch.int32) >> 23) - top).clamp(0, 254).to(torch.uint8).view(E8M0), None


class _TwoLevels(ScaleRule):
    """NVIDIA's: e4m3 scales, under one in fp32."""

    has_tensor_scale = True

    def scales(
        self, extremes: Extremes, element: Element, options: ScaleOptions, tensor_scale: torch.Tensor | None = None
    ) -> Scales:
        spans, largest = self._spans(extremes, element)
        if tensor_scale is None:
            tensor_scale = _divide(F.pad(spans.flatten(), (0, 1)).amax(), largest * 448).clamp_min(2.0**-117)
        return (spans / (largest * tensor_scale)).clamp(2.0**-9, 448).to(E4M3), tensor_scale


USUAL = ScaleRule()
RULES = {  # by the name of the scales' type
    "e8m0": _PowerOfTwo(E8M0),
    "e4m3": _TwoLevels(E4M3),
    "fp16": ScaleRule(torch.float16),
    "bf16": ScaleRule(torch.bfloat16),
    "fp32": ScaleRule(torch.float32),
}
