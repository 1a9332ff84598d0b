"""What each layer's weight is to be rounded to."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from ...formats import parse, reference
from ...functional import QTensor, quantize
from ..quantized_linear import weight_of
from ..roles import fused_sets


class Aim(NamedTuple):
    format: str
    x_format: str | None = None
    ready: QTensor | None = None  # the user's own result
    tensor_scale: torch.Tensor | None = None  # where it shares one

    def nearest(self, weight: torch.Tensor) -> QTensor:
        return quantize(weight, self.format, tensor_scale=self.tensor_scale)

    @property
    def has_static_scale(self) -> bool:
        """Whether x has one scale for all its rows, which a calibration can fix."""
        form = parse(self.x_format or "fp32")
        return form.rule.has_tensor_scale or (form.quantized and form.per_tensor and not form.asym)

    def static_scale(self, absmax: torch.Tensor) -> torch.Tensor:
        form = parse(str(self.x_format))
        found = reference.quantize(absmax[None], form)
        return found.scales.float().reshape(()) if found.tensor_scale is None else found.tensor_scale


def with_shared_scales(aims: Mapping[str, Aim], layers: Mapping[str, nn.Module]) -> dict[str, Aim]:
    """Those of these layers. A server keeps one second scale for q, k and v, and one for gate and up."""
    found = {name: aims[name] for name in layers}
    for names in fused_sets([name for name, aim in found.items() if parse(aim.format).rule.has_tensor_scale]):
        if len({aims[name].format for name in names}) == 1:
            own = [reference.tensor_scale_of(weight_of(layers[name]), parse(aims[name].format)) for name in names]
            found |= {name: aims[name]._replace(tensor_scale=torch.stack(own).amax()) for name in names}
    return found
