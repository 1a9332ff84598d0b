"""wb.quantize."""

import math
from typing import Any

import torch

from ..formats import reference
from .checks import check_tensor
from .qtensor import QTensor, block_values, quantized_format, stored_scales
from .scaling import quantize_bytes


class _NoGradient(torch.autograd.Function):
    """Ties a result to the graph, so that a backward pass fails instead of skipping the tensor."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError("quantized tensors and their products have no gradient; detach, or use torch.no_grad()")


def tied(result: torch.Tensor, *sources: torch.Tensor | None) -> torch.Tensor:
    needing = [source for source in sources if source is not None and source.requires_grad]
    return _NoGradient.apply(result, *needing) if needing and torch.is_grad_enabled() else result


def check_scale(argument: str, scale: object) -> None:
    """A tensor's values are not read, since that would wait for the GPU."""
    if isinstance(scale, (int, float)) and not 0 < scale < math.inf:
        raise ValueError(f"{argument} is {scale}; it must be positive and finite")


def quantize(tensor: torch.Tensor, format: str, scale: torch.Tensor | float | None = None) -> QTensor:
    """Rounds to the nearest code, saturating. Blocks run along the last axis, or the last two.

    Each block's scale comes from its largest magnitude, unless `scale` gives one for all, or one for each.
    """
    check_tensor("tensor", tensor)
    form = quantized_format(format)
    check_scale("scale", scale)
    given = None if scale is None else stored_scales(block_values("scale", scale, form, tensor), form)
    values, scales = tensor.detach(), None if given is None else given.detach()
    if form.is_plain_byte:
        parts = reference.Quantized(*quantize_bytes(values, form, scales, reference.PLAIN))
    else:
        # As in checkpoints, narrow codes have scales of the tensor's own dtype.
        number = torch.finfo(tensor.dtype)
        rule = reference.Rule(tensor.dtype, max(number.tiny * number.eps, reference.PLAIN.floor))
        parts = reference.quantize(values, form, scales, rule if form.bits < 8 else reference.PLAIN)
    return QTensor(parts._replace(scales=tied(parts.scales, tensor, given)), form, tensor.dtype)
