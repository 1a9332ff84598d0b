"""What each layer's weight is to be rounded to."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..formats import parse, reference
from ..functional import QTensor, quantize
from .quantized_linear import weight_of
from .recipes import Site
from .roles import fused_sets


class Aim(NamedTuple):
    format: str
    tensor_scale: torch.Tensor | None = None  # where it shares one

    def nearest(self, weight: torch.Tensor) -> QTensor:
        return quantize(weight, self.format, tensor_scale=self.tensor_scale)


def aims_of(formats: Mapping[str, str], sites: Mapping[str, Site]) -> dict[str, Aim]:
    """A server keeps one second scale for q, k and v, and one for gate and up."""
    aims = {name: Aim(format) for name, format in formats.items()}
    for names in fused_sets([name for name, format in formats.items() if parse(format).rule.has_tensor_scale]):
        if len({formats[name] for name in names}) == 1:
            own = [reference.tensor_scale_of(weight_of(sites[name].layer), parse(formats[name])) for name in names]
            aims |= dict.fromkeys(names, Aim(formats[names[0]], torch.stack(own).amax()))
    return aims
