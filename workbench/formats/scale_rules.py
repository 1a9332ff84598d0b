"""A ScaleRule: how a block's values give its scale. All arithmetic is fp32."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from .element import Element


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


class ScaleRule:
    """As it stands, it maps a block's largest magnitude to the element's."""

    has_zeros = False
    has_tensor_scale = False
    dtype: torch.dtype | None = None  # of the scales, if the rule fixes it

    def scales(self, extremes: Extremes, element: Element, options: ScaleOptions) -> Scales:
        return _divide(extremes.largest(), element.largest).clamp_min(options.floor).to(options.scale_dtype), None


class _MinMax(ScaleRule):
    has_zeros = True

    def scales(self, extremes: Extremes, element: Element, options: ScaleOptions) -> Scales:
        # Halved first, since the range itself can overflow.
        half_range = extremes.above / 2 + extremes.below / 2
        return _divide(half_range, (2**element.bits - 1) / 2).clamp_min(options.floor).to(options.scale_dtype), None


class _PowerOfTwo(ScaleRule):
    """OCP's: floor(log2(largest)) less the element's top exponent, read from the bits."""

    dtype = torch.float8_e8m0fnu

    def scales(self, extremes: Extremes, element: Element, options: ScaleOptions) -> Scales:
        exponents = (extremes.largest().view(torch.int32) >> 23) - int(math.log2(element.largest))
        return exponents.clamp(0, 254).to(torch.uint8).view(torch.float8_e8m0fnu), None


class _TwoLevels(ScaleRule):
    """NVIDIA's: e4m3 scales, under one in fp32."""

    has_tensor_scale = True
    dtype = torch.float8_e4m3fn

    def scales(self, extremes: Extremes, element: Element, options: ScaleOptions) -> Scales:
        largest = extremes.largest()
        overall = _divide(F.pad(largest.flatten(), (0, 1)).amax(), element.largest * 448).clamp_min(2.0**-117)
        return (largest / (element.largest * overall)).clamp(2.0**-9, 448).to(torch.float8_e4m3fn), overall


ABS_MAX, MIN_MAX, POWER_OF_TWO, TWO_LEVELS = ScaleRule(), _MinMax(), _PowerOfTwo(), _TwoLevels()
# Formats with names of their own: the element, the group's length, and the rule.
PRESETS = {"mxfp8": ("e4m3", 32, POWER_OF_TWO), "mxfp4": ("e2m1", 32, POWER_OF_TWO), "nvfp4": ("e2m1", 16, TWO_LEVELS)}
